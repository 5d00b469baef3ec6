//! Structural similarity with the usual constants: an 11x11 Gaussian window of deviation 1.5.

const WINDOW: usize = 11;
const DEVIATION: f64 = 1.5;
/// (0.01 L)^2 and (0.03 L)^2, for values from 0 to L = 1.
const C1: f64 = 1e-4;
const C2: f64 = 9e-4;

/// The means of a, b, a^2, b^2 and ab.
type Moments = [f64; 5];

/// The mean over every window of every plane of `width` by `height` values from -1 to 1.
pub fn mean(first: &[f32], second: &[f32], width: usize, height: usize) -> f64 {
    let bell = |tap: usize| (-0.5 * ((tap as f64 - (WINDOW / 2) as f64) / DEVIATION).powi(2)).exp();
    let total: f64 = (0..WINDOW).map(bell).sum();
    let weights: [f64; WINDOW] = std::array::from_fn(|tap| bell(tap) / total);
    let planes = first
        .chunks(width * height)
        .zip(second.chunks(width * height));
    let count = planes.len() as f64;
    planes
        .map(|(first, second)| of_plane(first, second, width, &weights))
        .sum::<f64>()
        / count
}

fn of_plane(first: &[f32], second: &[f32], width: usize, weights: &[f64; WINDOW]) -> f64 {
    let moments = |(&a, &b): (&f32, &f32)| {
        let (a, b) = (f64::from(a).midpoint(1.0), f64::from(b).midpoint(1.0));
        [a, b, a * a, b * b, a * b]
    };
    let pixels: Vec<Moments> = first.iter().zip(second).map(moments).collect();
    let spans = pixels.chunks(width).flat_map(|row| row.windows(WINDOW));
    let across: Vec<Moments> = spans.map(|span| blur(span, 1, weights)).collect();
    let stride = width - (WINDOW - 1);
    let windows = across.len() - (WINDOW - 1) * stride;
    let each = (0..windows).map(|corner| similarity(blur(&across[corner..], stride, weights)));
    each.sum::<f64>() / windows as f64
}

fn blur(values: &[Moments], stride: usize, weights: &[f64; WINDOW]) -> Moments {
    let mut sum = [0.0; 5];
    for tap in 0..WINDOW {
        let ([a, b, aa, bb, ab], weight) = (values[tap * stride], weights[tap]);
        sum = [
            sum[0] + weight * a,
            sum[1] + weight * b,
            sum[2] + weight * aa,
            sum[3] + weight * bb,
            sum[4] + weight * ab,
        ];
    }
    sum
}

fn similarity([a, b, aa, bb, ab]: Moments) -> f64 {
    let (variances, covariance) = (aa - a * a + bb - b * b, ab - a * b);
    (2.0 * a * b + C1) * (2.0 * covariance + C2) / ((a * a + b * b + C1) * (variances + C2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(pixel: impl Fn(usize, usize) -> f32) -> Vec<f32> {
        (0..16 * 24).map(|at| pixel(at % 24, at / 24)).collect()
    }

    #[test]
    fn equal_pictures_score_1() {
        let picture = pattern(|x, y| ((x * y) % 7) as f32 / 7.0);
        assert!((mean(&picture, &picture, 24, 16) - 1.0).abs() < 1e-12);
    }

    /// From scikit-image's `structural_similarity` with `gaussian_weights=True`,
    /// `use_sample_covariance=False` and `data_range=1`.
    #[test]
    fn it_matches_scikit_image() {
        let first = pattern(|x, y| ((x * y) % 7) as f32 / 4.0 - 0.75);
        let second = pattern(|x, y| ((x * y) % 7 + (x + 2 * y) % 3) as f32 / 8.0 - 0.25);
        assert!((mean(&first, &second, 24, 16) - 0.737_086_665_6).abs() < 1e-9);
    }
}
