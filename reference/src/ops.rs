//! Row-wise operations and matrix products. Matrices are row-major.

use alloc::vec::Vec;
use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use heterovdiff_layout::QuantMatrix;

/// Widens `values`.
#[must_use]
pub fn widen<T: Copy + Into<f64>>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The sum of products.
#[must_use]
pub fn dot<A: Copy + Into<f64>, B: Copy + Into<f64>>(a: &[A], b: &[B]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a.into() * b.into()).sum()
}

/// `x`, `[rows][inputs]`, times `weights`, `[outputs][inputs]`.
#[must_use]
pub fn matmul<X: Copy + Into<f64>>(x: &[X], weights: &[f32], inputs: usize) -> Vec<f64> {
    x.chunks(inputs)
        .flat_map(|row| weights.chunks(inputs).map(|column| dot(row, column)))
        .collect()
}

/// The exact integer sums of `x`, `[rows][inputs]`, times the INT8 values of `matrix`.
#[must_use]
pub fn integer_matmul(x: &[i8], matrix: &QuantMatrix<'_>) -> Vec<i64> {
    let sum = |row: &[i8], output| {
        let terms = row.iter().enumerate();
        terms
            .map(|(input, &x)| i64::from(x) * i64::from(matrix.level(input, output)))
            .sum()
    };
    x.chunks(matrix.inputs)
        .flat_map(|row| (0..matrix.outputs).map(move |output| sum(row, output)))
        .collect()
}

/// The weights that `matrix` stands for, `[outputs][inputs]`.
#[must_use]
pub fn dequantise(matrix: &QuantMatrix<'_>) -> Vec<f32> {
    let weight = |input, output| f32::from(matrix.level(input, output)) * matrix.scales[output];
    (0..matrix.outputs)
        .flat_map(|output| (0..matrix.inputs).map(move |input| weight(input, output)))
        .collect()
}

/// Two to the power `x`.
#[must_use]
pub fn exp2(x: f64) -> f64 {
    libm::exp2(x)
}

/// GELU in its tanh form.
#[must_use]
pub fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + libm::tanh(libm::sqrt(FRAC_2_PI) * (x + 0.044_715 * x * x * x)))
}

/// GELU by the error function.
#[must_use]
pub fn gelu_erf(x: f64) -> f64 {
    0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)
}

/// `x` times its logistic function.
#[must_use]
pub fn silu(x: f64) -> f64 {
    x / (1.0 + libm::exp(-x))
}

/// Divides `row` by its root mean square.
pub fn rms_norm(row: &mut [f64], eps: f64) {
    let root = libm::sqrt(dot(row, row) / row.len() as f64 + eps);
    row.iter_mut().for_each(|value| *value /= root);
}

/// Gives `row` a mean of zero and a variance of one.
pub fn layer_norm(row: &mut [f64], eps: f64) {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    row.iter_mut().for_each(|value| *value -= mean);
    rms_norm(row, eps);
}

/// RoPE on adjacent pairs of `row`. `table` has a cosine and a sine a pair, and serves every head.
pub fn rotate(row: &mut [f64], table: &[f32]) {
    for (pair, by) in row.chunks_exact_mut(2).zip(table.chunks_exact(2).cycle()) {
        let (a, b, cos, sin) = (pair[0], pair[1], f64::from(by[0]), f64::from(by[1]));
        pair[0] = a * cos - b * sin;
        pair[1] = a * sin + b * cos;
    }
}

/// The places of the `count` largest `values`. Of equal ones, the earlier come first.
pub(crate) fn best(values: &[f64], count: usize) -> Vec<usize> {
    let mut places: Vec<_> = (0..values.len()).collect();
    // Adding zero makes the two zeros equal.
    places.sort_by(|&a, &b| (values[b] + 0.0).total_cmp(&(values[a] + 0.0)));
    places.truncate(count);
    places
}
