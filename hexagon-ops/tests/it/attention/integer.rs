//! Scores from 8-bit queries and keys.

use heterovdiff_layout::program::Precision;
use heterovdiff_reference::Rng;
use heterovdiff_reference::attention::{Case, Problem, Shape};
use heterovdiff_reference::{bounds, metrics::relative_l1};

use super::{attend, attend_counting, heads, least_vtcm, worst_error};
use crate::fixture::{Fixture, scale};

fn int8() -> Fixture {
    Fixture::default().at(Precision::Int8)
}

/// The result, which integer scores alone have made.
#[track_caller]
fn in_integers(fixture: &Fixture, problem: &Problem) -> Vec<f32> {
    let (found, counts) = attend_counting(fixture, &heads(problem), problem).unwrap();
    assert!(
        counts.made > 0 && counts.integer == counts.made,
        "{counts:?}"
    );
    found
}

/// Holds even the worst query to the bound.
#[track_caller]
fn check(problem: &Problem) {
    let error = worst_error(&in_integers(&int8(), problem), problem);
    assert!(error <= bounds::ATTENTION, "{error}: {:?}", heads(problem));
}

fn hold_every_case(shape: Shape) {
    for &case in Case::ALL {
        let problem = case.problem(shape, 1);
        let expected = problem.expected();
        for fixture in Fixture::each_rounding() {
            let found = in_integers(&fixture.at(Precision::Int8), &problem);
            let error = relative_l1(&found, &expected);
            println!("{case:?} {error:.5} {:?}", fixture.settings);
            assert!(error <= case.gpu_bound(), "{case:?} {fixture:?}: {error}");
        }
    }
}

#[test]
fn every_case_keeps_the_gpus_bound_under_each_rounding() {
    hold_every_case(Shape::new(290, 1100, 1, 128));
}

#[test]
#[ignore = "takes a minute"]
fn every_case_keeps_the_gpus_bound_at_20280_keys() {
    hold_every_case(Shape::new(1024, 20_280, 1, 128));
}

#[test]
fn every_tail_length_around_two_tiles_and_a_chunk() {
    for length in 64..=129 {
        check(&Problem::gaussian(
            Shape::new(length, 193 - length, 1, 32),
            2,
        ));
    }
    for keys in [1023, 1024, 1025, 1026, 1057, 1089] {
        check(&Problem::gaussian(Shape::new(280, keys, 1, 32), 3));
    }
}

#[test]
fn every_head_size_runs_in_the_vtcm_it_asks_for() {
    for (head_dim, keys) in [(64, 70), (96, 70), (256, 1030), (512, 520)] {
        let problem = Problem::gaussian(Shape::new(keys / 4 + 64, keys, 1, head_dim), 4);
        let fixture = least_vtcm(&problem).at(Precision::Int8);
        assert!(fixture.vtcm <= 4 << 20);
        let error = worst_error(&in_integers(&fixture, &problem), &problem);
        assert!(error <= bounds::ATTENTION, "{head_dim}: {error}");
    }
}

/// Every byte is at an end of its range, and each query is one key's twin and another's opposite.
#[test]
fn the_largest_sums_do_not_wrap() {
    for head_dim in [32, 128, 512] {
        let mut problem = Problem::gaussian(Shape::new(64, 128, 1, head_dim), 5);
        problem.q.iter_mut().for_each(|q| *q = q.signum());
        problem.q[..head_dim].fill(1.0);
        problem.k = [1.0, -1.0]
            .into_iter()
            .flat_map(|sign| problem.q.iter().map(move |q| sign * q))
            .collect();
        for size in [1.0 / 8.0, 1.0, 16.0] {
            let mut problem = problem.clone();
            scale(&mut problem.q, size);
            check(&problem);
        }
    }
}

#[test]
fn queries_keys_and_channels_may_have_any_size() {
    let problem = Problem::gaussian(Shape::new(64, 100, 1, 64), 6);
    let factors: [fn(usize) -> [f32; 2]; 6] = [
        |_| [1.0 / 1024.0, 1024.0],
        |_| [1024.0, 1.0 / 1024.0],
        |_| [0.0, 1.0],
        |channel| [[4096.0, 1.0 / 4096.0], [1.0; 2]][channel.min(1)],
        |channel| [[1.0 / 1024.0, 1024.0], [1.0; 2]][channel.min(1)],
        |channel| [[10_000.0, 0.0], [1.0; 2]][channel.min(1)],
    ];
    for factors in factors {
        let mut problem = problem.clone();
        for (side, values) in [&mut problem.q, &mut problem.k].into_iter().enumerate() {
            for (at, value) in values.iter_mut().enumerate() {
                *value = half::f16::from_f32(*value * factors(at % 64)[side]).to_f32();
            }
        }
        check(&problem);
    }
}

/// Seeded queries and keys after `change`, which gets each row's index and each value's channel.
fn changed(change: impl Fn([usize; 2], [f32; 2]) -> [f32; 2]) -> Problem {
    let mut problem = Problem::gaussian(Shape::new(200, 200, 1, 128), 12);
    for (at, (q, k)) in problem.q.iter_mut().zip(&mut problem.k).enumerate() {
        let values = change([at / 128, at % 128], [*q, *k]);
        [*q, *k] = values.map(|value| half::f16::from_f32(value).to_f32());
    }
    problem
}

#[test]
fn keys_keep_their_last_bits_beside_a_large_offset() {
    for offset in [100.0, -1000.0] {
        let problem = changed(|_, [q, k]| [q, k + offset]);
        let expected = problem.expected();
        for fixture in Fixture::each_rounding() {
            let found = in_integers(&fixture.at(Precision::Int8), &problem);
            let error = relative_l1(&found, &expected);
            assert!(error <= bounds::ATTENTION, "{offset} {fixture:?}: {error}");
        }
    }
}

/// In each of these, the radii of all channels together look ordinary.
#[test]
fn a_head_with_a_channel_that_bytes_cannot_serve_keeps_fp16() {
    let lone_value = changed(|place, [q, k]| match place {
        [7, 5] => [-q.abs(), 150.0],
        [_, 5] => [-q.abs(), k],
        _ => [q, k],
    });
    let behind_a_wide_channel = changed(|place, [q, k]| match place {
        [_, 0] => [q / 256.0, k * 256.0],
        [7, _] => [q + 0.3, -64.0],
        _ => [q + 0.3, k],
    });
    let uneven = changed(|[_, channel], [q, k]| {
        let factor = [2048.0, 1.0 / 2048.0][channel % 2];
        [q / factor, k * factor]
    });
    for problem in [lone_value, behind_a_wide_channel, uneven] {
        assert!(attend(&int8(), &problem) == attend(&Fixture::default(), &problem));
    }

    let subnormal_queries = changed(|_, [q, k]| [q * 1e-7, k * 3000.0]);
    let heads = heads(&subnormal_queries).with_scale(256.0);
    let (_, counts) = attend_counting(&int8(), &heads, &subnormal_queries).unwrap();
    assert_eq!(counts.integer, 0);
}

/// As in trained models, a few channels are large in both, and many small ones matter too.
#[test]
fn channels_that_are_large_in_keys_leave_the_queries_their_levels() {
    let mut problem = Problem::gaussian(Shape::new(64, 100, 1, 128), 12);
    for values in [&mut problem.q, &mut problem.k] {
        values
            .iter_mut()
            .step_by(64)
            .for_each(|value| *value *= 4.0);
    }
    // Multiplying the queries by the keys' own radii would cost nearly twice as much.
    let error = relative_l1(&in_integers(&int8(), &problem), &problem.expected());
    assert!(error <= 0.016, "{error}");
}

/// One channel moves every score by a step from one chunk to the next.
#[test]
fn a_peak_may_rise_and_fall_between_chunks() {
    for step in [0.5, -0.5, 3.0, -3.0] {
        let mut problem = Problem::gaussian(Shape::new(530, 2100, 1, 32), 7);
        problem.q.iter_mut().step_by(32).for_each(|q| *q = 6.0);
        for (key, k) in problem.k.iter_mut().step_by(32).enumerate() {
            *k = step * (key / 1024) as f32;
        }
        let error = relative_l1(&in_integers(&int8(), &problem), &problem.expected());
        assert!(error <= bounds::ATTENTION, "{step}: {error}");
    }
}

/// 20 key heads, which is two batches of ranges. Those in `spoilt` have one outlier each.
fn with_outliers(spoilt: &[usize]) -> Problem {
    let shape = Shape {
        kv_heads: 20,
        ..Shape::new(70, 100, 40, 32)
    };
    let (mut problem, mut rng) = (Problem::gaussian(shape, 8), Rng::new(9));
    for (at, &head) in spoilt.iter().enumerate() {
        let key = &mut problem.k[(rng.below(100) * 20 + head) * 32..];
        // One value of a key, or all of them.
        match at % 2 {
            0 => key[5] = 1000.0,
            _ => scale(&mut key[..32], 64.0),
        }
    }
    problem
}

#[test]
fn a_head_with_an_outlying_key_keeps_fp16() {
    let spoilt = [0, 3, 4, 15, 16, 19];
    let problem = with_outliers(&spoilt);
    let (found, counts) = attend_counting(&int8(), &heads(&problem), &problem).unwrap();
    assert_eq!((counts.made, counts.integer), (20 * 6, 14 * 6));
    let in_halves = attend(&Fixture::default(), &problem).unwrap();
    let expected = problem.expected();
    for head in 0..20 {
        // Its two query heads, of each token.
        let is_own = |at: &usize| at / 64 % 20 == head;
        let own = || (0..found.len()).filter(is_own);
        assert_eq!(
            own().all(|at| found[at] == in_halves[at]),
            spoilt.contains(&head)
        );
        let (found, expected): (Vec<_>, Vec<_>) = own().map(|at| (found[at], expected[at])).unzip();
        assert!(
            relative_l1(&found, &expected) <= bounds::ATTENTION,
            "{head}"
        );
    }
}

#[test]
fn hidden_keys_and_few_queries_keep_fp16() {
    let plain = Problem::gaussian(Shape::new(70, 70, 1, 32), 10);
    let mut problems = [plain.clone(), plain.clone(), plain];
    problems[0].causal = true;
    problems[1].mask = Some(vec![0.0; 70 * 70]);
    problems[2].last_key_count = 2;
    let few = Problem::gaussian(Shape::new(70, 300, 1, 32), 10);
    for problem in problems.into_iter().chain([few]) {
        assert!(attend(&int8(), &problem) == attend(&Fixture::default(), &problem));
    }
}

#[test]
fn no_bit_depends_on_workers_vtcm_or_completion() {
    let long = Case::LargeScores.problem(Shape::new(290, 1100, 1, 32), 11);
    for problem in [long, with_outliers(&[1, 17])] {
        let expected = attend(&int8(), &problem).unwrap();
        for fixture in Fixture::each_machine().chain([least_vtcm(&problem)]) {
            let found = attend(&fixture.at(Precision::Int8), &problem).unwrap();
            assert!(found == expected, "{fixture:?}");
        }
    }
}
