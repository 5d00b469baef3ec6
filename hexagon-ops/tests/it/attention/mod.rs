//! FlashAttention against FP64.

mod accuracy;
mod forms;
mod integer;
mod limits;

use half::f16;
use heterovdiff_layout::program::ScoreBlocks;
use heterovdiff_reference::attention::{Problem, Shape};
use heterovdiff_reference::{bounds, metrics::relative_l1};
use hexagon_ops::attention::{self, Heads, Inputs};
use hexagon_ops::{Error, Grid, GridMut};

use crate::fixture::{Fixture, dirty};

/// The bound that the kernel documents, for every kind of input.
const BOUND: f64 = bounds::ATTENTION_NPU;
/// Elements between one row and the next. They are NaN, and must stay so.
const GAP: usize = 3;

fn heads(problem: &Problem) -> Heads {
    let shape = problem.shape;
    Heads::new(shape.heads, shape.head_dim, shape.queries, shape.keys)
        .with_kv_heads(shape.kv_heads)
        .with_causal(problem.causal)
        .with_last_key_count(problem.last_key_count)
}

fn least_vtcm(problem: &Problem) -> Fixture {
    Fixture::with_vtcm(attention::vtcm_bytes(&heads(problem), problem.mask.is_some()).unwrap())
}

/// `values` as so many rows, with a gap after each.
fn with_gaps(values: &[f32], rows: usize) -> Vec<f16> {
    let rows = values.chunks(values.len() / rows);
    let padded = rows.flat_map(|row| row.iter().chain(&[f32::NAN; GAP]));
    padded.copied().map(f16::from_f32).collect()
}

/// The rows that [`with_gaps`] made.
fn grid(values: &[f16], rows: usize) -> Grid<'_, f16> {
    let stride = values.len() / rows;
    Grid::new(values, rows, stride - GAP, stride).unwrap()
}

fn attend(fixture: &Fixture, problem: &Problem) -> Result<Vec<f32>, Error> {
    attend_as(fixture, &heads(problem), problem)
}

fn attend_as(fixture: &Fixture, heads: &Heads, problem: &Problem) -> Result<Vec<f32>, Error> {
    attend_counting(fixture, heads, problem).map(|(values, _)| values)
}

/// With exactly the scratch asked for, misaligned and full of NaN.
fn attend_counting(
    fixture: &Fixture,
    heads: &Heads,
    problem: &Problem,
) -> Result<(Vec<f32>, ScoreBlocks), Error> {
    let Shape { queries, keys, .. } = problem.shape;
    let q = with_gaps(&problem.q, queries);
    let [k, v] = [&problem.k, &problem.v].map(|values| with_gaps(values, keys));
    let mask = problem.mask.as_ref().map(|mask| with_gaps(mask, queries));
    let mut inputs = Inputs::new(grid(&q, queries), grid(&k, keys), grid(&v, keys));
    if let Some(mask) = &mask {
        inputs = inputs.with_mask(grid(mask, queries));
    }
    let (mut output, width) = (vec![f16::NAN; q.len()], problem.q.len() / queries);
    let to = GridMut::new(&mut output, queries, width, width + GAP)?;
    let mut scratch = dirty(attention::scratch_bytes(heads, mask.is_some())? + 1);
    let counts = fixture.run(|npu| {
        attention::forward(npu, heads, inputs, to, &mut scratch[1..]).map(|()| npu.score_blocks())
    })?;
    let values = output.chunks(width + GAP).flat_map(|row| {
        let (row, gap) = row.split_at(width);
        assert!(gap.iter().all(|value| value.is_nan()), "a gap was written");
        row
    });
    Ok((values.map(|value| value.to_f32()).collect(), counts))
}

/// The error of the worst query and head, so that one wrong row cannot hide among many.
fn worst_error(found: &[f32], problem: &Problem) -> f64 {
    let (expected, size) = (problem.expected(), problem.shape.head_dim);
    let rows = found.chunks(size).zip(expected.chunks(size));
    let errors = rows.map(|(found, expected)| {
        if expected.iter().all(|&value| value == 0.0) {
            assert_eq!(found, vec![0.0; size]);
            return 0.0;
        }
        relative_l1(found, expected)
    });
    errors.map(f64::abs).max_by(f64::total_cmp).unwrap()
}

#[track_caller]
fn check(problem: &Problem) {
    check_on(&Fixture::default(), problem);
}

#[track_caller]
fn check_on(fixture: &Fixture, problem: &Problem) {
    let error = worst_error(&attend(fixture, problem).unwrap(), problem);
    assert!(error <= BOUND, "{error}: {:?} {fixture:?}", heads(problem));
}
