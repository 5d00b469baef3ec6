//! Programs on the NPU.

use super::Npu;
use crate::engine::{Execute, Prepare};
use crate::program::Program;
use crate::{Engine, Error, Result};

impl Prepare for Npu {
    fn describe(&self) -> String {
        self.describe()
    }

    fn allocator(&self) -> std::sync::Arc<dyn crate::memory::Allocator> {
        self.allocator()
    }

    fn prepare(&self, _program: Program<'_>) -> Result<Box<dyn Execute>> {
        Err(Error::engine(Engine::Npu, "it cannot run programs yet"))
    }
}
