//! Error measures. Each gives its worst value for a NaN or for unequal lengths, so neither passes a
//! bound.

/// The norm of the difference over the norm of `expected`.
#[must_use]
pub fn relative_l2<A: Copy + Into<f64>, E: Copy + Into<f64>>(actual: &[A], expected: &[E]) -> f64 {
    libm::sqrt(relative(actual, expected, |value| value * value))
}

/// The summed absolute difference over the summed magnitude of `expected`.
#[must_use]
pub fn relative_l1<A: Copy + Into<f64>, E: Copy + Into<f64>>(actual: &[A], expected: &[E]) -> f64 {
    relative(actual, expected, f64::abs)
}

/// [`relative_l2`] of what a block added to `input`. The input would hide most of the error.
#[must_use]
pub fn update_error<E: Copy + Into<f64>>(input: &[f32], actual: &[f32], expected: &[E]) -> f64 {
    libm::sqrt(
        distance(actual, expected, |value| value * value)
            / distance(input, expected, |value| value * value),
    )
    .min(f64::INFINITY)
}

/// Peak signal-to-noise ratio in decibels, for values from -1 to 1.
#[must_use]
pub fn psnr<A: Copy + Into<f64>, E: Copy + Into<f64>>(actual: &[A], expected: &[E]) -> f64 {
    let mean_square = distance(actual, expected, |value| value * value) / expected.len() as f64;
    (10.0 * libm::log10(4.0 / mean_square)).max(f64::NEG_INFINITY)
}

fn relative<A: Copy + Into<f64>, E: Copy + Into<f64>>(
    actual: &[A],
    expected: &[E],
    size: fn(f64) -> f64,
) -> f64 {
    let difference = distance(actual, expected, size);
    if difference == 0.0 {
        return 0.0;
    }
    let total: f64 = expected.iter().map(|&value| size(value.into())).sum();
    // `min` prefers a number to a NaN.
    (difference / total).min(f64::INFINITY)
}

fn distance<A: Copy + Into<f64>, E: Copy + Into<f64>>(
    actual: &[A],
    expected: &[E],
    size: fn(f64) -> f64,
) -> f64 {
    if actual.len() != expected.len() || expected.is_empty() {
        return f64::NAN;
    }
    actual
        .iter()
        .zip(expected)
        .map(|(&a, &e)| size(a.into() - e.into()))
        .sum()
}
