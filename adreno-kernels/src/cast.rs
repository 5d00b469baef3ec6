//! Converts between FP32 and FP16.

use crate::plan::{Builder, Slot, require};
use crate::tensor::View;
use crate::{Element, Kernels, Plan, PlanError, Program, Traffic};

const LANES: usize = 64;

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
    /// Plans it.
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
        let program = Program::new("cast", LANES, 0)
            .define("LANES", LANES)
            .fragment(include_str!("cl/cast.cl"));
        let mut builder = Builder::new(kernels, "the input");
        builder
            .call(&program, "cast", (self.len / 4).div_ceil(LANES))
            .words([self.len / 4, self.from as usize, self.to as usize])
            .buffer(input.slot, input.end())
            .buffer(output.slot, output.end())
            .done(0, Traffic::streamed(input.bytes() + output.bytes()));
        builder.finish()
    }
}
