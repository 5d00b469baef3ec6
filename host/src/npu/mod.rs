//! The Hexagon NPU, or what stands in for it.
//!
//! Every [`Backend`] carries the same messages to the same dispatcher, so all that differs between
//! a phone and a test is the transport.

mod backend;
mod executor;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::sync::Arc;

use heterovdiff_device::npu as session;
#[doc(hidden)]
pub use heterovdiff_device::npu::{Driver, LIBRARY, Probed};

pub use self::{
    backend::Backend,
    executor::{NpuExecutor, Timings},
};
use crate::{Allocator, Arena, Error, Region, Result, Weights};

/// An open session with the NPU. Clones share it, and their calls take turns.
#[derive(Clone)]
pub struct Npu(session::Npu);

impl Npu {
    /// Opens a session, checks the library's build, and runs a quick known-answer test. A DSP has
    /// one session per process, which this returns if it is open already.
    ///
    /// FastRPC finds the DSP library through `DSP_LIBRARY_PATH` and `ADSP_LIBRARY_PATH`, so this puts
    /// the library's folder first in both. If C code on another thread may be using the environment,
    /// set them yourself beforehand, and they are left alone.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if the machine lacks the backend, else what went wrong.
    pub fn open(backend: Backend) -> Result<Self> {
        match session::Npu::open(backend.first_choice()) {
            Err(Error::Unavailable { .. }) if backend == Backend::Auto => {
                Self::open(Backend::Model)
            }
            outcome => outcome.map(Self),
        }
    }

    /// The backend in use, which is never [`Backend::Auto`].
    #[must_use]
    pub fn backend(&self) -> Backend {
        match self.0.backend() {
            heterovdiff_device::Backend::FastRpc => Backend::FastRpc,
            heterovdiff_device::Backend::Qemu => Backend::Qemu,
            _ => Backend::Model,
        }
    }

    /// Threads that run HVX work.
    #[must_use]
    pub fn threads(&self) -> usize {
        self.0.threads()
    }

    /// The VTCM that was granted.
    #[must_use]
    pub fn vtcm_bytes(&self) -> usize {
        self.0.vtcm_bytes()
    }

    /// The device, in one line for reports.
    #[must_use]
    pub fn describe(&self) -> String {
        self.0.describe()
    }

    /// The source of regions that this NPU and the GPU can both map.
    #[must_use]
    pub fn allocator(&self) -> Arc<dyn Allocator> {
        self.0.allocator()
    }

    /// Maps `weights`, which must not change afterwards. The executor takes its scratch from slot 0
    /// of `arena`.
    ///
    /// # Errors
    /// If a region cannot be mapped.
    pub fn executor(&self, weights: Weights, arena: Arena) -> Result<NpuExecutor> {
        NpuExecutor::new(self, weights, arena)
    }

    /// Runs the `records` of a decoder's steps on its `banks`.
    ///
    /// # Errors
    /// If a step does not fit the regions, a value overflows or the DSP fails.
    pub fn run_decoder(&self, weights: &Region, banks: &[Region], records: &[u8]) -> Result<()> {
        self.0.run_decoder(weights, banks, records)
    }
}

#[doc(hidden)]
impl Deref for Npu {
    type Target = session::Npu;

    fn deref(&self) -> &session::Npu {
        &self.0
    }
}
