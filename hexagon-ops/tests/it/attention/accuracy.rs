//! The unmasked kernel, on inputs that are known to break FP16 attention.

use heterovdiff_reference::attention::{Case, Problem, Shape};
use heterovdiff_reference::metrics::relative_l1;
use hvx_hmx_sys::model::EarlyRounding;

use super::{
    BOUND, attend, attend_as, attend_counting, check, check_on, heads, least_vtcm, worst_error,
};
use crate::fixture::{Fixture, scale};

#[test]
fn every_case_keeps_its_bound_at_20280_keys_under_each_rounding() {
    for &case in Case::ALL {
        let problem = case.problem(Shape::new(32, 20_280, 1, 128), 1);
        let expected = problem.expected();
        for fixture in Fixture::each_rounding() {
            let error = relative_l1(&attend(&fixture, &problem).unwrap(), &expected);
            println!("{case:?} {error:.5} {fixture:?}");
            assert!(error <= case.npu_bound(), "{case:?} {fixture:?}: {error}");
        }
    }
}

/// Other runtimes give a black video here, because the FP16 sum of weighted values overflows.
#[test]
fn equal_scores_over_values_of_100_give_100() {
    let problem = Case::EqualScores.problem(Shape::new(32, 4096, 1, 128), 2);
    for fixture in Fixture::each_rounding() {
        // A chunk's mean is rounded to FP16 once, and one step is 1/16 here.
        let found = attend(&fixture, &problem).unwrap();
        let is_near = |value: &f32| (value - 100.0).abs() <= 0.0625;
        assert!(found.iter().all(is_near), "{fixture:?}: {found:?}");
    }
}

#[test]
fn values_near_either_end_of_fp16_survive() {
    for size in [60_000.0, -60_000.0, 1.0 / 2048.0] {
        for case in [Case::EqualScores, Case::DominantKey] {
            let mut problem = case.problem(Shape::new(8, 2100, 1, 32), 3);
            problem.v.fill(size);
            check(&problem);
        }
    }
}

#[test]
fn every_tail_length_around_a_tile_and_a_chunk() {
    for length in 1..=65 {
        check(&Problem::gaussian(Shape::new(length, 40, 1, 32), 4));
        check(&Problem::gaussian(Shape::new(3, length, 1, 32), 5));
    }
    for keys in 1024 - 33..=1024 + 33 {
        check(&Problem::gaussian(Shape::new(2, keys, 1, 32), 6));
    }
}

/// Every score moves by `step` from one chunk to the next, starting at `first`.
fn staircase(first: f32, step: f32) -> Problem {
    let mut problem = Problem::gaussian(Shape::new(70, 3100, 1, 64), 7);
    problem.q.iter_mut().step_by(64).for_each(|q| *q = 8.0);
    for (key, k) in problem.k.iter_mut().step_by(64).enumerate() {
        *k = first + step * (key / 1024) as f32;
    }
    problem
}

#[test]
fn scores_keep_their_bits_however_far_the_peak_moves() {
    check(&staircase(0.0, 7.0));
    check(&staircase(0.0, -7.0));
    check(&staircase(0.0, 300.0));
    check(&staircase(900.0, -40.0));
    check(&staircase(-9000.0, 6000.0));
}

#[test]
fn scores_do_not_rest_on_the_output_bias() {
    let mut fixture = Fixture::default();
    fixture.settings.early_rounding = Some(EarlyRounding::BeforeOutputBias);
    check_on(&fixture, &staircase(0.0, 300.0));
    check_on(&fixture, &staircase(-9000.0, 6000.0));
}

#[test]
fn only_a_peak_that_the_seed_missed_is_retried() {
    // The queries' own keys are the last, and each of their three tiles meets four chunks.
    let counts = |problem: &Problem| {
        let (_, counts) = attend_counting(&Fixture::default(), &heads(problem), problem).unwrap();
        (counts.made, counts.retried)
    };
    assert_eq!(counts(&staircase(900.0, -300.0)), (12, 0));
    assert_eq!(counts(&staircase(-900.0, 0.0)), (12, 0));
    for (high_keys, retried) in [(3020..3100, 0), (3030..3031, 2), (1500..1501, 3)] {
        let mut problem = staircase(0.0, 0.0);
        high_keys.for_each(|key| problem.k[key * 64] = 300.0);
        check(&problem);
        assert_eq!(counts(&problem), (12, retried));
    }
}

#[test]
fn a_seed_that_fp16_rounded_up_is_no_peak() {
    for key in (7400..7500).step_by(8) {
        let mut problem = Problem::gaussian(Shape::new(32, 1, 1, 64), 1);
        problem.q.iter_mut().step_by(64).for_each(|q| *q = 8.0);
        problem.k[0] = key as f32;
        check(&problem);
    }
}

#[test]
fn a_query_that_sees_no_seed_starts_from_zero() {
    let mut problem = Problem::gaussian(Shape::new(8, 200, 1, 32), 1);
    let mut row = [f32::NEG_INFINITY; 200];
    row[50..100].fill(0.0);
    problem.mask = Some(row.repeat(8));
    let (_, counts) = attend_counting(&Fixture::default(), &heads(&problem), &problem).unwrap();
    assert_eq!((counts.made, counts.retried), (1, 0));
}

/// The input bias then reaches a score of 15, and tiny queries meet huge keys.
#[test]
fn the_least_scale_keeps_the_bound() {
    let mut opposed = Problem::gaussian(Shape::new(1, 2, 1, 64), 1);
    opposed.q.fill(1.0 / 4096.0 / 8.0);
    opposed.k.fill(60_000.0);
    opposed.k[64..].fill(-60_000.0);
    let large = [staircase(100.0, 2.0), staircase(-20.0, 15.0)].map(|mut problem| {
        scale(&mut problem.q, 512.0);
        problem
    });
    for mut problem in large.into_iter().chain([opposed]) {
        let least = heads(&problem).with_scale(1.0 / 4096.0);
        let found = attend_as(&Fixture::default(), &least, &problem).unwrap();
        // The same scores at the usual scale.
        scale(&mut problem.q, 1.0 / 512.0);
        let error = worst_error(&found, &problem);
        assert!(error <= BOUND / 2.0, "{error}");
    }
}

#[test]
fn no_bit_depends_on_workers_vtcm_or_completion() {
    let plain = Case::LargeScores.problem(Shape::new(200, 2100, 2, 32), 8);
    let mut masked = plain.clone();
    masked.causal = true;
    masked.mask = Some(super::forms::random_mask(masked.shape, 9));
    for problem in [plain, masked] {
        let expected = attend(&Fixture::default(), &problem).unwrap();
        for fixture in Fixture::each_machine().chain([least_vtcm(&problem)]) {
            let found = attend(&fixture, &problem).unwrap();
            assert!(found == expected, "{fixture:?}");
        }
    }
}
