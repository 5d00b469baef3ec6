//! Opting in to HMX's integer mode, which is safe only on a chip that passes its known answer.

use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::check::{Behaviour, integer_known_answer};

use crate::{Error, Npu};

/// A precision that this chip is known to compute rightly. Keep it, and give it to each [`Npu`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckedPrecision(Precision);

impl CheckedPrecision {
    /// The one that was asked for, or `F16` if the chip failed the integer known answer.
    #[must_use]
    pub const fn get(self) -> Precision {
        self.0
    }
}

impl Npu<'_> {
    /// Runs the integer known answer, unless `precision` is `F16`. Call it once, on the thread that
    /// holds the HMX lock.
    ///
    /// # Errors
    /// If VTCM is too short for that, which takes 18 KiB.
    pub fn check_precision(&mut self, precision: Precision) -> Result<CheckedPrecision, Error> {
        let (_, mut vtcm) = self.parts();
        let passes =
            precision != Precision::F16 && integer_known_answer(vtcm.take(Behaviour::VTCM_BYTES)?);
        Ok(CheckedPrecision(if passes {
            precision
        } else {
            Precision::F16
        }))
    }

    /// Lets the kernels use that precision. Without this call they keep to FP16.
    #[must_use]
    pub fn at(self, precision: CheckedPrecision) -> Self {
        self.with_precision(precision.0)
    }
}
