//! Attention on what INT8 serves badly, and on what a query must not see.

use adreno_kernels::{Kernels, Mixing, Profile};
use half::f16;
use heterovdiff_reference::attention::{Case, Problem, Shape};
use heterovdiff_reference::metrics::relative_l1;
use heterovdiff_reference::{Rng, bounds};

use crate::attention::{attend, describe, error, tensors};
use crate::support::launcher;

/// Heads of 64 have a causal program in other tests, and heads of 128 a plain and a masked one.
fn gaussian(causal: bool, seed: u64) -> Problem {
    let head_dim = if causal { 64 } else { 128 };
    Problem {
        causal,
        ..Problem::gaussian(Shape::new(70, 200, 1, head_dim), seed)
    }
}

fn change_channel(tensor: &mut [f32], width: usize, change: impl Fn(f32) -> f32) {
    for value in tensor[5..].iter_mut().step_by(width) {
        *value = f16::from_f32(change(*value)).to_f32();
    }
}

/// The share of the queries whose outputs are those of FP32.
pub fn share_redone(problem: &Problem) -> f64 {
    let [mixed, float] = [Mixing::Int8, Mixing::Float].map(|it| attend(problem, it).unwrap());
    let width = problem.shape.head_dim;
    let rows = mixed.chunks(width).zip(float.chunks(width));
    rows.clone().filter(|(a, b)| a == b).count() as f64 / rows.len() as f64
}

#[test]
fn masked_keys_change_no_bit() {
    // The second and third are how models mask, and hide a key only by making it unlikely.
    for hidden in [f32::NEG_INFINITY, f32::MIN, -65_504.0] {
        let mut problem = gaussian(false, 1);
        // A whole block, and parts of two others. The last query sees them all.
        let is_stale = |key: usize| (60..130).contains(&key) || key.is_multiple_of(7);
        let row = (0..200).map(|key| if is_stale(key) { hidden } else { 0.0 });
        problem.mask = Some(row.cycle().take(69 * 200).chain([0.0; 200]).collect());
        for mixing in [Mixing::Int8, Mixing::Float] {
            let outputs = [1.0, 0.0, 1000.0].map(|gain| {
                let mut problem = problem.clone();
                for tensor in [&mut problem.k, &mut problem.v] {
                    let rows = tensor.chunks_mut(128).enumerate();
                    let stale = rows.filter(|(key, _)| is_stale(*key)).flat_map(|it| it.1);
                    stale.for_each(|value| *value *= gain);
                }
                attend(&problem, mixing).unwrap()
            });
            let [plain, others @ ..] = outputs.each_ref().map(|it| it.split_at(69 * 128));
            for other in others {
                assert!(
                    plain.0 == other.0 && plain.1 != other.1,
                    "{hidden}, {mixing:?}"
                );
            }
        }
    }
}

#[test]
fn later_tokens_change_no_bit() {
    let mut whole = Problem::gaussian(Shape::new(150, 150, 1, 64), 2);
    whole.causal = true;
    let mut start = Problem::gaussian(Shape::new(40, 40, 1, 64), 0);
    start.causal = true;
    let pairs = [
        (&mut start.q, &mut whole.q),
        (&mut start.k, &mut whole.k),
        (&mut start.v, &mut whole.v),
    ];
    for (start, whole) in pairs {
        let (earlier, later) = whole.split_at_mut(start.len());
        start.copy_from_slice(earlier);
        later.iter_mut().for_each(|value| *value *= 1000.0);
    }
    for mixing in [Mixing::Int8, Mixing::Float] {
        let [start, whole] = [&start, &whole].map(|it| attend(it, mixing).unwrap());
        assert!(whole.starts_with(&start), "{mixing:?}");
    }
}

#[test]
fn ordinary_data_is_not_redone() {
    for causal in [false, true] {
        assert_eq!(share_redone(&gaussian(causal, 3)), 0.0);
    }
}

#[test]
fn a_huge_channel_spoils_no_other() {
    type Plant = fn(&mut Problem, usize);
    let plants: [(&str, Plant); 5] = [
        ("offset keys", |it, width| {
            change_channel(&mut it.k, width, |k| k + 1000.0)
        }),
        ("large keys", |it, width| {
            change_channel(&mut it.k, width, |k| k * 1000.0);
            change_channel(&mut it.q, width, |q| q / 1000.0);
        }),
        ("large queries", |it, width| {
            change_channel(&mut it.q, width, |q| q * 1000.0);
            change_channel(&mut it.k, width, |_| 0.0);
        }),
        ("offset values", |it, width| {
            change_channel(&mut it.v, width, |_| 1000.0)
        }),
        ("large values", |it, width| {
            change_channel(&mut it.v, width, |v| v * 1000.0)
        }),
    ];
    for (name, plant) in plants {
        for causal in [false, true] {
            let mut problem = gaussian(causal, 4);
            let width = problem.shape.head_dim;
            plant(&mut problem, width);
            let mut found = attend(&problem, Mixing::Int8).unwrap();
            let mut expected = Vec::from_iter(problem.expected().iter().map(|&x| x as f32));
            for tensor in [&mut found, &mut expected] {
                change_channel(tensor, width, |_| 0.0);
            }
            let error = relative_l1(&found, &expected);
            assert!(error <= bounds::ATTENTION, "{name}, {causal}: {error}");
            // Without a mask it costs nothing.
            assert!(causal || share_redone(&problem) == 0.0, "{name}");
        }
    }
}

#[test]
fn a_huge_key_that_no_query_attends_to_spoils_no_other() {
    for causal in [false, true] {
        let mut problem = gaussian(causal, 5);
        let width = problem.shape.head_dim;
        problem.q.iter_mut().for_each(|q| *q += 1.0);
        problem.k[..width].fill(-4.0);
        problem.v[..width].fill(1000.0);
        assert!(error(&problem, Mixing::Int8) <= bounds::ATTENTION);
    }
}

#[test]
fn a_few_huge_values_of_one_key_spoil_no_other() {
    for (size, is_attended) in [(1000.0, true), (1000.0, false), (60_000.0, false)] {
        for causal in [false, true] {
            let mut problem = gaussian(causal, 8);
            if !is_attended {
                problem.q.iter_mut().for_each(|q| *q += 1.0);
                problem.k[..problem.shape.head_dim].fill(-4.0);
            }
            problem.v[5..9].fill(size);
            let error = error(&problem, Mixing::Int8);
            assert!(error <= bounds::ATTENTION, "{size}, {causal}: {error}");
        }
    }
}

#[test]
fn values_that_round_alike_beside_a_large_channel_meet_the_bound() {
    let common = Rng::new(8).half_gaussians(64, 0.0, 1.0);
    for large in [10.0, 14.0, 20.0, 50.0, 100.0, 150.0] {
        let mut problem = gaussian(true, 8);
        for (v, common) in problem.v.iter_mut().zip(common.iter().cycle()) {
            *v = f16::from_f32(common + 0.02 * *v).to_f32();
        }
        change_channel(&mut problem.v, 64, |_| large);
        let error = error(&problem, Mixing::Int8);
        assert!(error <= bounds::ATTENTION, "{large}: {error}");
    }
}

#[test]
fn a_sink_with_tiny_values_leaves_the_others_their_range() {
    let mut problem = gaussian(true, 6);
    // It takes nine tenths of the probability, wherever it is.
    problem.q.iter_mut().step_by(64).for_each(|q| *q = 8.0);
    problem.k.iter_mut().step_by(64).for_each(|k| *k = 0.0);
    problem.k[9 * 64..][..64].fill(0.0);
    problem.k[9 * 64] = 8.0;
    problem.v[9 * 64..][..64].fill(0.001);
    assert!(error(&problem, Mixing::Int8) <= bounds::ATTENTION);
    assert!(share_redone(&problem) < 0.1);
}

#[test]
fn every_hard_case_meets_the_bound_in_short_and_causal_sequences() {
    for &case in Case::ALL {
        for keys in [100, 300, 700, 1100, 1500, 2500] {
            for (causal, head_dim) in [(false, 128), (true, 64)] {
                let mut problem = case.problem(Shape::new(32, keys, 1, head_dim), keys as u64);
                problem.causal = causal;
                let error = error(&problem, Mixing::Int8);
                assert!(
                    error <= bounds::ATTENTION,
                    "{case:?}, {keys}, {causal}: {error}"
                );
            }
        }
    }
}

#[test]
fn heads_taken_in_turns_give_the_same_bits() {
    // Too many keys for the Adreno profile to take three heads at once.
    let (keys, mut rng) = (44_000, Rng::new(7));
    let mut problem = Problem::gaussian(Shape::new(17, 11, 6, 128), 7);
    (problem.shape.keys, problem.shape.kv_heads) = (keys, 3);
    // One query of the last head is redone.
    problem.q[5 * 128..][..128]
        .iter_mut()
        .for_each(|q| *q *= 30.0);
    for tensor in [&mut problem.k, &mut problem.v] {
        *tensor = rng
            .half_gaussians(10_007, 0.0, 1.0)
            .repeat(keys * 3 * 128 / 10_000);
    }
    let mut launcher = launcher();
    let [in_turns, at_once] = [Profile::Adreno, Profile::Desktop].map(|profile| {
        let mut kernels: Kernels = launcher.likely_kernels();
        kernels.profile = profile;
        let attention = describe(&problem);
        let dispatches = attention.plan(&kernels).unwrap().dispatches().len();
        let output = launcher.attend(&kernels, &attention, tensors(&problem));
        (dispatches, output.unwrap())
    });
    assert!(in_turns.0 > at_once.0 && in_turns.1 == at_once.1);
}
