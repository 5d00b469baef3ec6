//! FlashAttention against FP64.

mod accuracy;
mod forms;
mod limits;

use half::f16;
use heterovdiff_reference::attention::{Problem, Shape};
use heterovdiff_reference::{bounds, metrics::relative_l1};
use hexagon_ops::attention::{self, Heads, Inputs};
use hexagon_ops::{Error, Grid, GridMut};

use crate::rig::Rig;

/// The bound that the kernel documents, for every kind of input.
const BOUND: f64 = bounds::ATTENTION_NPU;
/// Elements between one row and the next. They are NaN, and must stay so.
const GAP: usize = 3;

fn heads(problem: &Problem) -> Heads {
    let Shape {
        queries,
        keys,
        heads,
        kv_heads,
        head_dim,
    } = problem.shape;
    Heads::new(heads, head_dim, queries, keys)
        .with_kv_heads(kv_heads)
        .with_causal(problem.causal)
        .with_last_key_count(problem.last_key_count)
}

/// A matrix with a gap after each row.
struct Strided {
    values: Vec<f16>,
    rows: usize,
    columns: usize,
}

impl Strided {
    fn new(values: &[f32], rows: usize) -> Self {
        let columns = values.len() / rows;
        let padded = values
            .chunks(columns)
            .flat_map(|row| row.iter().chain(&[f32::NAN; GAP]));
        let values = padded.copied().map(f16::from_f32).collect();
        Self {
            values,
            rows,
            columns,
        }
    }

    fn grid(&self) -> Grid<'_, f16> {
        Grid::new(&self.values, self.rows, self.columns, self.columns + GAP).unwrap()
    }

    fn grid_mut(&mut self) -> GridMut<'_, f16> {
        GridMut::new(
            &mut self.values,
            self.rows,
            self.columns,
            self.columns + GAP,
        )
        .unwrap()
    }

    fn dense(&self) -> Vec<f32> {
        let rows = self.values.chunks(self.columns + GAP).flat_map(|row| {
            let (row, gap) = row.split_at(self.columns);
            assert!(gap.iter().all(|value| value.is_nan()), "a gap was written");
            row
        });
        rows.map(|value| value.to_f32()).collect()
    }
}

fn attend(rig: &Rig, problem: &Problem) -> Result<Vec<f32>, Error> {
    attend_as(rig, &heads(problem), problem)
}

/// With exactly the scratch asked for, misaligned and full of NaN.
fn attend_as(rig: &Rig, heads: &Heads, problem: &Problem) -> Result<Vec<f32>, Error> {
    let Shape { queries, keys, .. } = problem.shape;
    let q = Strided::new(&problem.q, queries);
    let [k, v] = [&problem.k, &problem.v].map(|values| Strided::new(values, keys));
    let mask = problem
        .mask
        .as_ref()
        .map(|mask| Strided::new(mask, queries));
    let inputs = Inputs::new(q.grid(), k.grid(), v.grid());
    let inputs = mask
        .as_ref()
        .map_or(inputs, |mask| inputs.with_mask(mask.grid()));
    let mut output = Strided::new(&vec![f32::NAN; problem.q.len()], queries);
    let mut scratch = vec![0xFF; attention::scratch_bytes(heads, mask.is_some())? + 1];
    rig.run(|npu| attention::forward(npu, heads, inputs, output.grid_mut(), &mut scratch[1..]))?;
    Ok(output.dense())
}

/// The error of the worst query and head, so that one wrong row cannot hide among many.
fn worst_error(found: &[f32], problem: &Problem) -> f64 {
    let (expected, size) = (problem.expected(), problem.shape.head_dim);
    let errors = found
        .chunks(size)
        .zip(expected.chunks(size))
        .map(|(found, expected)| {
            if expected.iter().all(|&value| value == 0.0) {
                assert!(
                    found.iter().all(|&value| value == 0.0),
                    "{found:?} is not zero"
                );
                return 0.0;
            }
            relative_l1(found, expected)
        });
    errors.map(f64::abs).max_by(f64::total_cmp).unwrap()
}

#[track_caller]
fn check(problem: &Problem) {
    let error = worst_error(&attend(&Rig::default(), problem).unwrap(), problem);
    assert!(error <= BOUND, "{error} at {:?}", heads(problem));
}
