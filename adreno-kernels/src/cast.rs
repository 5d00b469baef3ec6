//! Converts between FP32 and FP16.

use crate::plan::{Builder, Slot, require};
use crate::strided::{Combine, Strided};
use crate::tensor::View;
use crate::{Element, Kernels, Plan, PlanError};

/// Copies the dense buffer `input` to `output`, rounding to nearest even. A value that the output
/// cannot hold sets the status. There is no scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cast {
    /// Values, a multiple of 4.
    pub len: usize,
    /// The input's type.
    pub from: Element,
    /// The output's type.
    pub to: Element,
}

impl Cast {
    /// The one dispatch that makes the copy.
    ///
    /// # Errors
    /// If the length is not allowed.
    pub fn plan(&self, kernels: &Kernels) -> Result<Plan, PlanError> {
        require(
            self.len > 0 && self.len.is_multiple_of(4),
            "a cast needs a positive multiple of 4 values",
        )?;
        let input = View::dense(Slot::input("input"), self.from, 1, self.len).checked(4)?;
        let output = View::dense(Slot::output("output"), self.to, 1, self.len).checked(4)?;
        let [input, output] = [input, output].map(|view| Strided::of_rows(view, 1));
        let mut builder = Builder::new(kernels, "the input");
        builder.combine(Combine::Copy, input, None, output);
        builder.finish()
    }
}
