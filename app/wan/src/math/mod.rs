//! FP32 arithmetic on row-major slices.

pub(crate) use heterovdiff_device::math::{Attention, Mat, MatMut, attend, matmul};
pub(crate) use heterovdiff_device::math::{
    for_each_chunk, gelu, map_in_place, silu, threads, try_for_each,
};
use heterovdiff_device::math::{inverse_deviation, mean};

use crate::Result;
use crate::files::Tensors;

/// Weights of a streamed layer that are in memory at once: 16 MiB.
const STREAMED_VALUES: usize = 4 << 20;

pub(crate) fn add(values: &mut [f32], other: &[f32]) {
    values.iter_mut().zip(other).for_each(|(a, b)| *a += b);
}

/// Each row of `x` with mean 0 and variance 1, times `1 + scale`, plus `shift`.
pub(crate) fn modulated_norm(x: &[f32], shift: &[f32], scale: &[f32], eps: f32) -> Vec<f32> {
    let mut out = x.to_vec();
    for_each_chunk(&mut out, scale.len(), |_, row| {
        let mean = mean(row);
        let inverse = inverse_deviation(row, mean, eps);
        for ((value, scale), shift) in row.iter_mut().zip(scale).zip(shift) {
            *value = (*value - mean) * inverse * (1.0 + scale) + shift;
        }
    });
    out
}

/// Divides each row by its root mean square and multiplies it by `gain`.
pub(crate) fn rms_norm(x: &mut [f32], gain: &[f32], eps: f32) {
    for_each_chunk(x, gain.len(), |_, row| {
        let inverse = inverse_deviation(row, 0.0, eps);
        row.iter_mut()
            .zip(gain)
            .for_each(|(value, gain)| *value *= inverse * gain);
    });
}

/// Adds to `y` the rows of `x` times the transpose of `weights`, which is `[outputs][inputs]`.
pub(crate) fn add_product(y: &mut [f32], x: &[f32], weights: &[f32], inputs: usize) {
    let (rows, outputs) = (x.len() / inputs, weights.len() / inputs);
    matmul(
        MatMut::new(y, rows, outputs),
        Mat::new(x, rows, inputs),
        Mat::new(weights, outputs, inputs).t(),
        true,
    );
}

/// A linear layer whose weights are in memory.
pub(crate) fn linear(x: &[f32], weights: &[f32], bias: &[f32]) -> Vec<f32> {
    let inputs = weights.len() / bias.len();
    let mut y = bias.repeat(x.len() / inputs);
    add_product(&mut y, x, weights, inputs);
    y
}

/// The linear layer `layer`, with its bias if it has one, read from the file in bands.
pub(crate) fn streamed_linear(tensors: &Tensors, layer: &str, x: &[f32]) -> Result<Vec<f32>> {
    streamed_linear_in_groups(tensors, layer, x, &[usize::MAX])
}

/// Like [`streamed_linear`], for runs of up to `groups` rows. Each gets the bits that it would get
/// alone, which one product of all rows would not give: its kernel depends on the row count.
pub(crate) fn streamed_linear_in_groups(
    tensors: &Tensors,
    layer: &str,
    x: &[f32],
    groups: &[usize],
) -> Result<Vec<f32>> {
    let (weight, bias) = (format!("{layer}.weight"), format!("{layer}.bias"));
    let [outputs, inputs] = tensors.extent(&weight)?;
    let rows = x.len() / inputs;
    let mut y = if tensors.contains(&bias) {
        tensors.read(&bias, &[outputs])?.repeat(rows)
    } else {
        vec![0.0; rows * outputs]
    };
    let band = (STREAMED_VALUES / inputs).max(1);
    for first in (0..outputs).step_by(band) {
        let count = band.min(outputs - first);
        let weights = tensors.read_rows(&weight, first..first + count)?;
        let mut row = 0;
        for group in groups {
            let group = (rows - row).min(*group);
            matmul(
                MatMut::with_stride(&mut y[row * outputs + first..], group, count, outputs),
                Mat::new(&x[row * inputs..], group, inputs),
                Mat::new(&weights, count, inputs).t(),
                true,
            );
            row += group;
        }
    }
    Ok(y)
}

#[cfg(test)]
mod tests {
    use heterovdiff_reference::Rng;
    use heterovdiff_reference::metrics::relative_l2;

    use super::*;
    use crate::files::{Blob, tensor_header};

    #[test]
    fn a_layer_of_several_bands_equals_one_in_memory() {
        let (inputs, mut rng) = (4096, Rng::new(1));
        let outputs = STREAMED_VALUES / inputs + 3;
        let mut draw = |len| (0..len).map(|_| rng.uniform() - 0.5).collect::<Vec<_>>();
        let [weights, bias, x] = [outputs * inputs, outputs, 2 * inputs].map(&mut draw);
        let names = [
            ("a.weight".into(), vec![outputs, inputs]),
            ("a.bias".into(), vec![outputs]),
        ];
        let file = [
            &tensor_header(&names, None),
            bytemuck::cast_slice(&weights),
            bytemuck::cast_slice(&bias),
        ]
        .concat();
        let tensors = Tensors::parse(&Blob::in_memory("a file", file)).unwrap();
        let streamed = streamed_linear(&tensors, "a", &x).unwrap();
        assert!(relative_l2(&streamed, &linear(&x, &weights, &bias)) < 1e-5);
    }
}
