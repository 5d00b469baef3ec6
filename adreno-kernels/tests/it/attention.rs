//! Attention against FP64.

use adreno_kernels::launcher::Error;
use adreno_kernels::{Attention, Element, Mixing, Tensor};
use heterovdiff_reference::attention::{Case, Problem, Shape};
use heterovdiff_reference::metrics::relative_l1;
use heterovdiff_reference::{Rng, bounds};

use crate::support::{gather, launcher, property, spread};

pub fn describe(problem: &Problem) -> Attention {
    let shape = problem.shape;
    let attention = Attention::new(
        shape.queries,
        shape.keys,
        shape.heads,
        shape.head_dim,
        Element::F16,
    );
    let mut attention = attention.grouped(shape.kv_heads);
    attention.causal = problem.causal;
    attention.mask = problem
        .mask
        .is_some()
        .then(|| Tensor::dense(Element::F32, shape.keys));
    attention.last_key_count = problem.last_key_count;
    attention
}

pub fn tensors(problem: &Problem) -> [&[f32]; 4] {
    let mask = problem.mask.as_deref().unwrap_or_default();
    [&problem.q, &problem.k, &problem.v, mask]
}

pub fn attend(problem: &Problem, mixing: Mixing) -> Result<Vec<f32>, Error> {
    let (mut launcher, mut attention) = (launcher(), describe(problem));
    attention.mixing = mixing;
    let kernels = launcher.likely_kernels();
    launcher.attend(&kernels, &attention, tensors(problem))
}

pub fn error(problem: &Problem, mixing: Mixing) -> f64 {
    relative_l1(&attend(problem, mixing).unwrap(), &problem.expected())
}

#[test]
fn every_hard_case_meets_its_bound_at_20280_keys() {
    for &case in Case::ALL {
        // With large scores a few near ties make most of the error, so a small sample is noisy.
        let queries = if case == Case::LargeScores { 256 } else { 17 };
        let problem = case.problem(Shape::new(queries, 20_280, 1, 128), 1);
        let expected = problem.expected();
        for mixing in [Mixing::Int8, Mixing::Float] {
            let error = relative_l1(&attend(&problem, mixing).unwrap(), &expected);
            println!("{case:?}, {mixing:?}: {error:.4}");
            assert!(error <= bounds::ATTENTION, "{case:?}, {mixing:?}: {error}");
        }
    }
}

#[test]
fn equal_scores_over_values_of_100_give_100() {
    let problem = Case::EqualScores.problem(Shape::new(17, 4096, 1, 128), 1);
    for mixing in [Mixing::Int8, Mixing::Float] {
        assert_eq!(attend(&problem, mixing).unwrap(), [100.0; 17 * 128]);
    }
}

#[test]
fn every_tail_length_is_right() {
    for len in 1..=130 {
        let problem = Problem::gaussian(Shape::new(131 - len, len, 1, 128), len as u64);
        for mixing in [Mixing::Int8, Mixing::Float] {
            let error = error(&problem, mixing);
            assert!(
                error <= bounds::ATTENTION,
                "{len} keys, {mixing:?}: {error}"
            );
        }
    }
}

#[test]
fn a_value_that_is_not_finite_is_an_error() {
    for (queries, mixing) in [(20, Mixing::Int8), (20, Mixing::Float), (5, Mixing::Int8)] {
        for tensor in 0..3 {
            for bad in [f32::NAN, f32::INFINITY] {
                let mut problem = Problem::gaussian(Shape::new(queries, 70, 1, 128), 3);
                [&mut problem.q, &mut problem.k, &mut problem.v][tensor][300] = bad;
                let outcome = attend(&problem, mixing);
                assert!(
                    matches!(outcome, Err(Error::NotFinite { .. })),
                    "{bad} in tensor {tensor}, {queries} queries, {mixing:?}"
                );
            }
        }
    }
}

/// Head size, causal, masked. Each is a program to compile, so not all twelve are here.
const FORMS: [(usize, bool, bool); 4] = [
    (64, true, false),
    (128, false, false),
    (128, false, true),
    (256, true, true),
];

pub fn random_problem((head_dim, causal, masked): (usize, bool, bool), rng: &mut Rng) -> Problem {
    let (queries, keys, kv_heads) = (1 + rng.below(70), 1 + rng.below(140), 1 + rng.below(2));
    let shape = Shape {
        kv_heads,
        ..Shape::new(queries, keys, kv_heads * (1 + rng.below(3)), head_dim)
    };
    let hidden_share = rng.uniform();
    let mut entry = || {
        if rng.uniform() < hidden_share {
            f32::NEG_INFINITY
        } else {
            rng.half_gaussians(1, 0.0, 1.0)[0]
        }
    };
    let mask = masked.then(|| (0..queries * keys).map(|_| entry()).collect());
    Problem {
        causal,
        mask,
        last_key_count: 1 + rng.below(3) as u32,
        ..Problem::gaussian(shape, rng.bits())
    }
}

/// Runs a random problem of `form` on tensors of random types, offsets and strides.
fn meets_the_bound(form: (usize, bool, bool), seed: u64) -> bool {
    let mut rng = Rng::new(seed);
    let problem = random_problem(form, &mut rng);
    let mut attention = describe(&problem);
    let mut scatter = |place: &mut Tensor, values: &[f32], unit: usize| {
        let width = place.stride;
        place.offset = unit * rng.below(3);
        place.stride += unit * rng.below(3);
        if unit > 1 {
            place.element = [Element::F16, Element::F32][rng.below(2)];
        }
        spread(values, width, *place)
    };
    let q = scatter(&mut attention.q, &problem.q, 4);
    let k = scatter(&mut attention.k, &problem.k, 4);
    let v = scatter(&mut attention.v, &problem.v, 4);
    let mask = attention.mask.as_mut().zip(problem.mask.as_ref());
    let mask = mask.map_or(Vec::new(), |(place, mask)| scatter(place, mask, 1));
    let width = attention.output.stride;
    scatter(&mut attention.output, &[], 4);
    if let (Some(mask), true) = (&mut attention.mask, problem.causal) {
        mask.element = Element::F16;
    }

    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    let output = launcher.attend(&kernels, &attention, [&q, &k, &v, &mask]);
    let output = gather(&output.unwrap(), width, attention.output);
    relative_l1(&output, &problem.expected()) <= bounds::ATTENTION
}

#[test]
fn lengths_groups_masks_and_strides_meet_the_bound() {
    fn holds(seed: u64) -> bool {
        FORMS.into_iter().all(|form| meets_the_bound(form, seed))
    }
    property(20, holds);
}

#[test]
#[ignore = "compiles twelve programs"]
fn every_combination_of_head_size_and_masks_meets_the_bound() {
    for head_dim in [64, 128, 256] {
        for (causal, masked) in [(false, false), (false, true), (true, false), (true, true)] {
            for seed in 0..30 {
                let form = (head_dim, causal, masked);
                assert!(meets_the_bound(form, seed), "{form:?}, seed {seed}");
            }
        }
    }
}

#[test]
fn few_queries_and_many_take_the_same_masks_and_ranges() {
    for queries in [1, 17] {
        let mut problem = Problem::gaussian(Shape::new(queries, 3, 1, 128), 4);
        problem.v.iter_mut().for_each(|v| *v *= 1e6);
        // Only the second key is seen, however low its mask.
        problem.mask = Some([f32::NAN, -1e5, f32::MIN].repeat(queries));
        let mut attention = describe(&problem);
        (attention.v.element, attention.output.element) = (Element::F32, Element::F32);
        let mut launcher = launcher();
        let kernels = launcher.likely_kernels();
        let output = launcher.attend(&kernels, &attention, tensors(&problem));
        let error = relative_l1(&output.unwrap(), &problem.v[128..256].repeat(queries));
        assert!(error <= bounds::ATTENTION, "{queries}: {error}");
    }
}
