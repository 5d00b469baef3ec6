//! Head sizes, grouped heads, causality, masks and the weighted last key.

use heterovdiff_reference::Rng;
use heterovdiff_reference::attention::{Case, Problem, Shape};
use quickcheck::{Arbitrary, Gen};

use super::{BOUND, attend, attend_as, check, check_on, heads, least_vtcm, worst_error};
use crate::fixture::{Fixture, scale};

/// Small values, with a quarter of the keys hidden and every seventh query blind.
pub(super) fn random_mask(shape: Shape, seed: u64) -> Vec<f32> {
    let mut rng = Rng::new(seed);
    let mut mask = rng.half_gaussians(shape.queries * shape.keys, 0.0, 2.0);
    for (at, value) in mask.iter_mut().enumerate() {
        if rng.below(4) == 0 || at / shape.keys % 7 == 6 {
            *value = f32::NEG_INFINITY;
        }
    }
    mask
}

#[test]
fn any_form_keeps_the_bound() {
    let source = &mut Gen::from_size_and_seed(100, 1);
    let count = std::env::var("QUICKCHECK_TESTS").map_or(60, |count| count.parse().unwrap());
    for _ in 0..count {
        let mut rng = Rng::new(u64::arbitrary(source) ^ u64::from(u32::arbitrary(source)));
        let kv_heads = 1 + rng.below(2);
        let most_keys = [40, 150, 150, 1300][rng.below(4)];
        let case = Case::ALL[rng.below(Case::ALL.len())];
        let shape = Shape {
            queries: 1 + rng.below(70),
            keys: 1 + rng.below(most_keys),
            heads: kv_heads * (1 + rng.below(3)),
            kv_heads,
            head_dim: [32, 64, 96, 128, 256][rng.below(5)],
        };
        let (causal, masked) = (rng.below(2) == 0, rng.below(2) == 0);
        let last_key_count = [1, 1, 2, 500][rng.below(4)];
        let fixture = Fixture::each_rounding().nth(rng.below(3)).unwrap();
        let seed = rng.bits();
        let mut problem = case.problem(shape, seed);
        (problem.causal, problem.last_key_count) = (causal, last_key_count);
        problem.mask = masked.then(|| random_mask(shape, seed));
        println!("{case:?}, seed {seed}");
        check_on(&fixture, &problem);
    }
}

#[test]
fn every_head_size_runs_in_the_vtcm_it_asks_for() {
    for head_dim in [64, 128, 256, 384, 512] {
        let mut problem = Problem::gaussian(Shape::new(33, 1030, 1, head_dim), 1);
        for mask in [None, Some(random_mask(problem.shape, 2))] {
            problem.mask = mask;
            assert!(least_vtcm(&problem).vtcm <= 4 << 20);
            check_on(&least_vtcm(&problem), &problem);
        }
    }
}

#[test]
fn causal_attention_crosses_chunks_and_batches() {
    for (queries, keys) in [(1100, 1100), (90, 2090), (200, 70)] {
        let mut problem = Problem::gaussian(Shape::new(queries, keys, 1, 32), 3);
        problem.causal = true;
        check_on(&least_vtcm(&problem), &problem);
    }
}

#[test]
fn a_hidden_key_has_no_influence() {
    let mut problem = Problem::gaussian(Shape::new(40, 40, 1, 64), 4);
    problem.causal = true;
    let mut row = [0.0; 40];
    row[5] = f32::NEG_INFINITY;
    problem.mask = Some(row.repeat(40));
    let before = attend(&Fixture::default(), &problem).unwrap();
    for key in [5, 39] {
        problem.k[key * 64..][..64].fill(3.0);
        problem.v[key * 64..][..64].fill(60_000.0);
    }
    let after = attend(&Fixture::default(), &problem).unwrap();
    assert!(before[..39 * 64] == after[..39 * 64]);
    assert!(before[39 * 64..] != after[39 * 64..]);
}

#[test]
fn common_masks_keep_the_bound() {
    let mut problem = Problem::gaussian(Shape::new(40, 2100, 1, 64), 5);
    let masks: [fn(usize, usize) -> f32; 4] = [
        |query, key| {
            if key.abs_diff(50 * query) < 30 {
                0.0
            } else {
                f32::NEG_INFINITY
            }
        },
        |_, key| if key >= 1500 { 0.0 } else { -65_504.0 },
        |query, key| if key < 50 * query { 0.0 } else { -10_000.0 },
        |query, key| key.abs_diff(50 * query).min(2048) as f32 / -4.0,
    ];
    for mask in masks {
        let terms = (0..40 * 2100).map(|at| mask(at / 2100, at % 2100));
        problem.mask = Some(terms.collect());
        check(&problem);
    }
}

#[test]
fn the_last_key_stands_for_its_copies() {
    for keys in [1, 2, 31, 32, 33, 1024, 1025] {
        let mut problem = Problem::gaussian(Shape::new(5, keys, 2, 32), 6);
        problem.last_key_count = 487;
        check(&problem);
    }
}

#[test]
fn a_scale_replaces_the_default() {
    let mut problem = Problem::gaussian(Shape::new(5, 50, 1, 64), 7);
    problem.mask = Some(random_mask(problem.shape, 8));
    let scaled = heads(&problem).with_scale(0.5);
    let found = attend_as(&Fixture::default(), &scaled, &problem).unwrap();
    scale(&mut problem.q, 4.0);
    assert!(worst_error(&found, &problem) <= BOUND);
}
