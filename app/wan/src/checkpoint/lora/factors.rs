//! Pairs of low-rank factors, and how several share one INT8 adapter.

use std::ops::Range;

use super::change::{Axis, Gains};
use crate::math::{Mat, MatMut, matmul};

/// No channel of `up` is smaller than this share of the largest: 4 of its 127 steps.
const LEAST_SHARE: f64 = 1.0 / 32.0;

/// The matrix `up * down`. A *channel* is a column of `up` with its row of `down`.
pub(super) struct Factors {
    /// `[outputs][rank]`.
    pub(super) up: Vec<f32>,
    /// `[rank][inputs]`.
    pub(super) down: Vec<f32>,
    pub(super) rank: usize,
}

impl Factors {
    /// Any matrix, with the identity on its shorter side.
    pub(super) fn of_matrix(matrix: Vec<f32>, inputs: usize) -> Self {
        let rank = inputs.min(matrix.len() / inputs);
        let mut identity = vec![0.0; rank * rank];
        identity.iter_mut().step_by(rank + 1).for_each(|v| *v = 1.0);
        let (up, down) = match rank == inputs {
            true => (matrix, identity),
            false => (identity, matrix),
        };
        Self { up, down, rank }
    }

    fn extent(&self) -> [usize; 2] {
        [self.up.len(), self.down.len()].map(|len| len / self.rank)
    }

    pub(super) fn add_to(&self, matrix: &mut [f32], scale: f32) {
        let [outputs, inputs] = self.extent();
        let up = Vec::from_iter(self.up.iter().map(|value| value * scale));
        matmul(
            MatMut::new(matrix, outputs, inputs),
            Mat::new(&up, outputs, self.rank),
            Mat::new(&self.down, self.rank, inputs),
            true,
        );
    }

    /// Scales the rows or the columns of the product.
    pub(super) fn multiply(&mut self, gains: &Gains) {
        let [_, inputs] = self.extent();
        match gains.axis {
            Axis::Rows => gains.multiply(&mut self.up, self.rank),
            Axis::Columns => gains.multiply(&mut self.down, inputs),
        }
    }

    /// For each channel, the norm of its `down` and the largest magnitude of its `up`.
    fn sizes(&self) -> Vec<[f64; 2]> {
        let mut peaks = vec![0.0_f32; self.rank];
        for row in self.up.chunks(self.rank) {
            (peaks.iter_mut().zip(row)).for_each(|(peak, value)| *peak = peak.max(value.abs()));
        }
        let norm = |row: &[f32]| {
            row.iter()
                .map(|&v| f64::from(v).powi(2))
                .sum::<f64>()
                .sqrt()
        };
        let channels = self.down.chunks(self.extent()[1]).zip(peaks);
        Vec::from_iter(channels.map(|(row, peak)| [norm(row), f64::from(peak)]))
    }

    /// The sum of a `stored` adapter and `added` ones, as one pair that is fit for INT8.
    ///
    /// Channels share a scale twice: in each row of `up`, and on the GPU in each token's `x down`. One
    /// that is a thousandth of its neighbour would round to nothing in either place, so each side takes
    /// the root of that ratio. Sizes count in `unit`, a large weight of the layer, which also keeps both
    /// sides far from the ends of the NPU's FP16.
    ///
    /// The stored channels move together by a power of two. They then keep their INT8 values beside
    /// smaller ones, whose effect rounding them again would bury.
    pub(super) fn stack(stored: Option<&Self>, added: &[Self], unit: f32) -> Option<Self> {
        let parts = Vec::from_iter(stored.into_iter().chain(added));
        let [outputs, inputs] = parts.first()?.extent();
        let mut sizes = Vec::from_iter(parts.iter().flat_map(|part| part.sizes()));
        let kept = stored.map_or(0, |stored| stored.rank);
        let largest = [0, 1].map(|at| sizes[..kept].iter().fold(0.0, |a, b| b[at].max(a)));
        sizes[..kept].fill(largest);

        let balanced_peak = |[norm, peak]: [f64; 2]| (norm * peak * f64::from(unit)).sqrt();
        let least = LEAST_SHARE * sizes.iter().copied().map(balanced_peak).fold(0.0, f64::max);
        let shifts = sizes.iter().enumerate().map(|(channel, &size)| {
            if balanced_peak(size) == 0.0 {
                return [0.0; 2];
            }
            let mut shift = balanced_peak(size).max(least) / size[1];
            if channel < kept {
                shift = shift.log2().round().exp2();
            }
            [shift, shift.recip()]
        });
        let shifts = Vec::from_iter(shifts);

        let times = |value: &f32, by: f64| (f64::from(*value) * by) as f32;
        let up = (0..outputs).flat_map(|output| {
            let row = parts
                .iter()
                .flat_map(move |it| &it.up[output * it.rank..][..it.rank]);
            row.zip(&shifts)
                .map(|(value, shift)| times(value, shift[0]))
        });
        let rows = parts.iter().flat_map(|part| part.down.chunks(inputs));
        let down = rows
            .zip(&shifts)
            .flat_map(|(row, shift)| row.iter().map(|v| times(v, shift[1])));
        Some(Self {
            up: up.collect(),
            down: down.collect(),
            rank: shifts.len(),
        })
    }
}

/// These `rows` of the Kronecker product of two matrices with these `widths`.
pub(super) fn kronecker([a, b]: [&[f32]; 2], widths: [usize; 2], rows: Range<usize>) -> Vec<f32> {
    let height = b.len() / widths[1];
    let mut product = Vec::with_capacity(rows.len() * widths[0] * widths[1]);
    for row in rows {
        let first = &a[row / height * widths[0]..][..widths[0]];
        let second = &b[row % height * widths[1]..][..widths[1]];
        product.extend(row_products(first, second));
    }
    product
}

/// Each value of `a` times each of `b`.
pub(super) fn row_products(a: &[f32], b: &[f32]) -> impl Iterator<Item = f32> {
    a.iter().flat_map(move |a| b.iter().map(move |b| a * b))
}
