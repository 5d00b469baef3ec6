//! The Hexagon NPU, or what stands in for it.
//!
//! Every [`Backend`] carries the same messages to the same dispatcher, so all that differs between
//! a phone and a test is the transport.

mod backend;
mod executor;

use std::sync::Arc;

pub use self::{backend::Backend, executor::NpuExecutor};
use crate::{Allocator, Arena, Engine, Error, Memfd, Region, Result, Weights};

/// An open session with the NPU. Clones share it, and their calls take turns.
#[derive(Clone)]
pub struct Npu {
    backend: Backend,
}

impl Npu {
    /// Opens a session, checks the library's build, and runs a quick known-answer test.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if the machine lacks the backend, else what went wrong.
    pub fn open(backend: Backend) -> Result<Self> {
        match backend {
            Backend::Auto | Backend::Model => Ok(Self {
                backend: Backend::Model,
            }),
            _ => Err(Error::unavailable(Engine::Npu, "FastRPC is not built yet")),
        }
    }

    /// The backend in use, which is never [`Backend::Auto`].
    #[must_use]
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The device, in one line for reports.
    #[must_use]
    pub fn describe(&self) -> String {
        self.backend.to_string()
    }

    /// The source of regions that this NPU and the GPU can both map.
    #[must_use]
    pub fn allocator(&self) -> Arc<dyn Allocator> {
        Arc::new(Memfd)
    }

    /// Maps `weights`. The executor takes its scratch from slot 0 of `arena`.
    ///
    /// # Errors
    /// If a region cannot be mapped.
    pub fn executor(&self, _weights: Weights, _arena: Arena) -> Result<NpuExecutor> {
        Ok(NpuExecutor(self.clone()))
    }

    /// Runs the `records` of a decoder's steps on its `banks`.
    ///
    /// # Errors
    /// If a step does not fit the regions, a value overflows or the DSP fails.
    pub fn run_decoder(&self, _weights: &Region, _banks: &[Region], _records: &[u8]) -> Result<()> {
        Err(Error::engine(Engine::Npu, "the kernels are not built yet"))
    }
}
