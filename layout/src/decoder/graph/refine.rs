//! More bits for the convolutions that INT8 serves badly.
//!
//! An output channel has one quantisation scale, so one large weight leaves few levels for the
//! others. A *refined* convolution also stores what that rounding lost, the *remainder*, as a second
//! INT8 matrix with its own scales. Together they have about 16 bits. A convolution is linear in its
//! weights, so an engine runs the two on the same operands and adds the results.

use crate::decoder::{Op, Program};
use crate::matrix::{round_to_level, scale_of};

/// A layer that keeps this cosine with its true weights needs no more bits.
const ENOUGH_COSINE: f64 = 0.9999;
/// Most trained convolutions just miss that cosine, and refining doubles their work. So it is kept
/// for those whose ordinary weights, all but each channel's largest, have this relative error.
const COARSE: f64 = 0.04;

/// Whether one INT8 matrix serves `matrix` badly. Each output has `depth` weights.
#[doc(hidden)]
#[must_use]
pub fn needs_remainder(matrix: &[f32], depth: usize) -> bool {
    let [
        mut exact_squares,
        mut kept_squares,
        mut error_squares,
        mut peak_squares,
    ] = [0.0; 4];
    for row in matrix.chunks(depth.max(1)) {
        let scale = scale_of(row);
        // The row is stored as zeros, or refused.
        if !scale.is_normal() {
            continue;
        }
        let mut peak = 0_f64;
        for &weight in row {
            let kept = f32::from(round_to_level(weight / scale)) * scale;
            let (exact, kept) = (f64::from(weight), f64::from(kept));
            exact_squares += exact * exact;
            kept_squares += kept * kept;
            error_squares += (exact - kept) * (exact - kept);
            peak = peak.max(exact * exact);
        }
        peak_squares += peak;
    }
    let product = (exact_squares + kept_squares - error_squares) / 2.0;
    product < ENOUGH_COSINE * libm::sqrt(exact_squares * kept_squares)
        && error_squares > COARSE * COARSE * (exact_squares - peak_squares)
}

impl Program {
    /// The same program, in which just the convolutions whose index `is_chosen` are refined.
    #[doc(hidden)]
    #[must_use]
    pub fn with_refined(mut self, is_chosen: impl Fn(usize) -> bool) -> Self {
        let ops = self.ops().iter().enumerate();
        let refined = ops.filter(|&(index, op)| matches!(op, Op::Conv(_)) && is_chosen(index));
        self.refined = refined.map(|(index, _)| index).collect();
        self
    }

    /// The indices of the refined convolutions, in order.
    #[doc(hidden)]
    #[must_use]
    pub fn refined(&self) -> &[usize] {
        &self.refined
    }
}
