//! More bits for the convolutions that INT8 serves badly.
//!
//! An output channel has one quantisation scale, so one large weight leaves few levels for the
//! others. A *refined* convolution also stores what that rounding lost, the *remainder*, as a second
//! INT8 matrix with its own scales. Together they have about 16 bits. A convolution is linear in its
//! weights, so an engine runs the two on the same operands and adds the results.

use crate::decoder::{Op, Program};
use crate::matrix::{round_to_level, scale_of};

/// The least cosine between a convolution's stored weights and its true ones.
#[doc(hidden)]
pub const MIN_WEIGHT_COSINE: f64 = 0.9999;

/// The cosine between `matrix` and what one INT8 matrix keeps of it. Each output has `depth` weights.
#[doc(hidden)]
#[must_use]
pub fn int8_cosine(matrix: &[f32], depth: usize) -> f64 {
    let [mut product, mut exact_squares, mut kept_squares] = [0.0; 3];
    for row in matrix.chunks(depth.max(1)) {
        let scale = scale_of(row);
        // The row is stored as zeros, or refused.
        if !scale.is_normal() {
            continue;
        }
        for &weight in row {
            let kept = f32::from(round_to_level(weight / scale)) * scale;
            let (exact, kept) = (f64::from(weight), f64::from(kept));
            product += exact * kept;
            exact_squares += exact * exact;
            kept_squares += kept * kept;
        }
    }
    if exact_squares == 0.0 {
        return 1.0;
    }
    product / libm::sqrt(exact_squares * kept_squares)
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
