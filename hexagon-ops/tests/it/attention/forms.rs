//! Head sizes, grouped heads, causality, masks and the weighted last key.

use heterovdiff_reference::Rng;
use heterovdiff_reference::attention::{Case, Problem, Shape};
use hexagon_ops::attention::vtcm_bytes;
use quickcheck::{Arbitrary, Gen, QuickCheck};

use super::{BOUND, attend, attend_as, check, heads, worst_error};
use crate::rig::Rig;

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

#[derive(Clone, Debug)]
struct Form {
    case: Case,
    shape: Shape,
    causal: bool,
    masked: bool,
    last_key_count: u32,
    rounding: usize,
    seed: u64,
}

impl Arbitrary for Form {
    fn arbitrary(random: &mut Gen) -> Self {
        let mut rng = Rng::new(u64::arbitrary(random) ^ u64::from(u32::arbitrary(random)));
        let kv_heads = 1 + rng.below(2);
        let most_keys = [40, 150, 150, 1300][rng.below(4)];
        Self {
            case: Case::ALL[rng.below(Case::ALL.len())],
            shape: Shape {
                queries: 1 + rng.below(70),
                keys: 1 + rng.below(most_keys),
                heads: kv_heads * (1 + rng.below(3)),
                kv_heads,
                head_dim: [32, 64, 96, 128, 256][rng.below(5)],
            },
            causal: rng.below(2) == 0,
            masked: rng.below(2) == 0,
            last_key_count: [1, 1, 2, 500][rng.below(4)],
            rounding: rng.below(3),
            seed: rng.bits(),
        }
    }
}

#[test]
fn any_form_keeps_the_bound() {
    fn holds(form: Form) -> bool {
        let mut problem = form.case.problem(form.shape, form.seed);
        (problem.causal, problem.last_key_count) = (form.causal, form.last_key_count);
        problem.mask = form.masked.then(|| random_mask(form.shape, form.seed));
        let rig = Rig::each_rounding().nth(form.rounding).unwrap();
        worst_error(&attend(&rig, &problem).unwrap(), &problem) <= BOUND
    }
    let mut checks = QuickCheck::new()
        .rng(Gen::from_size_and_seed(100, 1))
        .tests(60);
    checks.quickcheck(holds as fn(Form) -> bool);
}

#[test]
fn every_head_size_runs_in_the_vtcm_it_asks_for() {
    for head_dim in [64, 128, 256, 384, 512] {
        let mut problem = Problem::gaussian(Shape::new(33, 1030, 1, head_dim), 1);
        for mask in [None, Some(random_mask(problem.shape, 2))] {
            let least = vtcm_bytes(&heads(&problem), mask.is_some()).unwrap();
            assert!(least <= 4 << 20);
            problem.mask = mask;
            let found = attend(&Rig::with_vtcm(least), &problem).unwrap();
            assert!(worst_error(&found, &problem) <= BOUND, "{head_dim}");
        }
    }
}

#[test]
fn causal_attention_crosses_chunks_and_batches() {
    for (queries, keys) in [(1100, 1100), (90, 2090), (200, 70)] {
        let mut problem = Problem::gaussian(Shape::new(queries, keys, 1, 32), 3);
        problem.causal = true;
        let least = vtcm_bytes(&heads(&problem), false).unwrap();
        let found = attend(&Rig::with_vtcm(least), &problem).unwrap();
        assert!(
            worst_error(&found, &problem) <= BOUND,
            "{queries} by {keys}"
        );
    }
}

#[test]
fn a_hidden_key_has_no_influence() {
    let mut problem = Problem::gaussian(Shape::new(40, 40, 1, 64), 4);
    problem.causal = true;
    problem.mask = Some(
        (0..40 * 40)
            .map(|at| [0.0, f32::NEG_INFINITY][usize::from(at % 40 == 5)])
            .collect(),
    );
    let before = attend(&Rig::default(), &problem).unwrap();
    for key in [5, 39] {
        problem.k[key * 64..][..64].fill(3.0);
        problem.v[key * 64..][..64].fill(60_000.0);
    }
    let after = attend(&Rig::default(), &problem).unwrap();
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
        problem.mask = Some(
            (0..40 * 2100)
                .map(|at| mask(at / 2100, at % 2100))
                .collect(),
        );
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
    let found = attend_as(&Rig::default(), &heads(&problem).with_scale(0.5), &problem).unwrap();
    problem.q.iter_mut().for_each(|q| *q *= 4.0);
    assert!(worst_error(&found, &problem) <= BOUND);
}
