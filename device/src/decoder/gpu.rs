//! The GPU's banks are its own buffers. They replace the denoiser's scratch while a decode lasts.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;

use adreno_kernels::decoder::{Launched, Tiling};
use adreno_kernels::launcher::Launcher;
use heterovdiff_layout::decoder::{self, Plan};

use super::{Backend, check_plan, no_room};
use crate::gpu::{Gpu, Session};
use crate::memory::{Allocator, Memfd, Region};
use crate::{Engine, Result};

/// The decoder on the GPU.
pub struct GpuDecoder {
    gpu: Gpu,
    tiling: Option<Tiling>,
}

impl GpuDecoder {
    /// Uses the fastest tiling that gives a known answer on the device. The choice is cached.
    #[must_use]
    pub fn new(gpu: &Gpu) -> Self {
        let (gpu, tiling) = (gpu.clone(), None);
        Self { gpu, tiling }
    }

    /// Uses this tiling of the convolutions. All give the same bits.
    #[must_use]
    pub const fn with_tiling(mut self, tiling: Tiling) -> Self {
        self.tiling = Some(tiling);
        self
    }
}

impl Backend for GpuDecoder {
    fn engine(&self) -> Engine {
        Engine::Gpu
    }

    fn allocator(&self) -> &dyn Allocator {
        &Memfd
    }

    fn open<'a>(
        &'a mut self,
        weights: &'a Region,
        plan: &Plan,
    ) -> Result<Box<dyn decoder::Engine + 'a>> {
        check_plan(plan, Engine::Gpu)?;
        let mut session = self.gpu.session();
        let (weights, kernels) = (session.share(weights)?, session.kernels);
        let tiling = self.tiling.map_or_else(|| session.decoder_tiling(), Ok)?;
        let launched = Launched::new(LockedLauncher(session), &kernels, plan, weights)
            .map_err(|cause| no_room(Engine::Gpu, plan, cause.into()))?;
        Ok(Box::new(launched.with_tiling(Some(tiling))))
    }
}

/// The device's launcher, for as long as a decode lasts.
struct LockedLauncher<'a>(MutexGuard<'a, Session>);

impl Deref for LockedLauncher<'_> {
    type Target = Launcher;

    fn deref(&self) -> &Launcher {
        &self.0.launcher
    }
}

impl DerefMut for LockedLauncher<'_> {
    fn deref_mut(&mut self) -> &mut Launcher {
        &mut self.0.launcher
    }
}
