//! Programs on the GPU.

use super::Gpu;
use crate::engine::{Execute, Prepare};
use crate::program::Program;
use crate::{Engine, Error, Result};

impl Prepare for Gpu {
    fn describe(&self) -> String {
        self.describe()
    }

    fn prepare(&self, _program: Program<'_>) -> Result<Box<dyn Execute>> {
        Err(Error::engine(Engine::Gpu, "it cannot run programs yet"))
    }
}
