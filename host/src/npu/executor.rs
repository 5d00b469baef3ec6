//! Blocks on the NPU.

use std::ops::Range;

use heterovdiff_layout::PassInputs;

use super::Npu;
use crate::{Engine, Error, Executor, Monitor, Region, Result};

/// The NPU, bound to one model's weights.
pub struct NpuExecutor(pub(super) Npu);

impl Executor for NpuExecutor {
    fn engine(&self) -> Engine {
        Engine::Npu
    }

    fn describe(&self) -> String {
        self.0.describe()
    }

    fn run_blocks(
        &mut self,
        _: Range<usize>,
        _: &PassInputs<'_>,
        _: &Region,
        _: &dyn Monitor,
    ) -> Result<()> {
        Err(Error::engine(Engine::Npu, "the kernels are not built yet"))
    }
}
