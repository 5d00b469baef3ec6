//! Linear layers. INT8 weights become FP32 one panel of outputs at a time.

use heterovdiff_layout::{QuantMatrix, tile};

use super::math::{Mat, MatMut, matmul};
use super::{CHECKED, State, zeros};
use crate::program::{Cause, Gemm, Matrix};

/// The weights in a panel, unless one column of tiles has more: 2 MiB.
pub(super) const PANEL_VALUES: usize = 1 << 19;
/// Rows that are multiplied by a panel between two chances to cancel.
pub(super) const BAND_ROWS: usize = 4096;

pub(super) fn gemm(
    state: &State<'_>,
    op: &Gemm,
    input: &[f32],
    result: &mut [f32],
) -> Result<(), Cause> {
    if let Some(bias) = &op.bias {
        let bias = state.view(bias).dense()?;
        let rows = result.chunks_mut(bias.len());
        rows.for_each(|row| row.copy_from_slice(&bias));
    }
    add_product(state, input, op.weights, result)?;
    if let Some([down, up]) = op.adapter {
        let mut narrow = zeros(input.len() / down.inputs * down.outputs)?;
        add_product(state, input, down, &mut narrow)?;
        add_product(state, &narrow, up, result)?;
    }
    Ok(())
}

fn add_product(
    state: &State<'_>,
    input: &[f32],
    matrix: Matrix,
    result: &mut [f32],
) -> Result<(), Cause> {
    let weights = matrix.layout().view(state.buffer(matrix.slot));
    let weights = weights.expect(CHECKED);
    let (inputs, outputs, stride) = (matrix.inputs, matrix.outputs, weights.inputs);
    let panel_outputs = tile::padded(PANEL_VALUES / stride).min(weights.outputs);
    let mut panel = zeros(panel_outputs * stride)?;
    for first in (0..outputs).step_by(panel_outputs) {
        let count = panel_outputs.min(outputs - first);
        dequantise(&weights, first, &mut panel[..count * stride]);
        let bands = input.chunks(BAND_ROWS * inputs);
        for (input, result) in bands.zip(result.chunks_mut(BAND_ROWS * outputs)) {
            state.proceed()?;
            let rows = input.len() / inputs;
            matmul(
                MatMut::with_stride(&mut result[first..], rows, count, outputs),
                Mat::new(input, rows, inputs),
                Mat::with_stride(&panel, count, inputs, stride).t(),
                true,
            );
        }
    }
    Ok(())
}

/// Fills `panel` with the weights of output `first` and those after it, each output's together.
fn dequantise(weights: &QuantMatrix<'_>, first: usize, panel: &mut [f32]) {
    super::math::for_each_chunk(panel, tile::SIDE * weights.inputs, |task, rows| {
        for (at, row) in (task * tile::SIDE..).zip(rows.chunks_mut(weights.inputs)) {
            let scale = weights.scales[first + at];
            // One output's groups of four inputs are `SIDE` groups apart, across tiles too.
            let column = &weights.tiles[tile::weight_offset(0, first + at, weights.inputs)..];
            let groups = column.as_chunks::<4>().0;
            for (group, values) in row.as_chunks_mut().0.iter_mut().enumerate() {
                let [a, b, c, d] = groups[group * tile::SIDE];
                let weight = |quantised| f32::from(quantised) * scale;
                *values = [weight(a), weight(b), weight(c), weight(d)];
            }
        }
    });
}
