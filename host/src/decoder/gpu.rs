//! The GPU's banks are its own buffers. They replace the denoiser's scratch while a decode lasts.

use std::sync::MutexGuard;

use adreno_kernels::decoder::{BANKS, Steps, Tiling};
use adreno_kernels::launcher;
use heterovdiff_layout::decoder::{self, Buffer, EngineError, Plan, Step};

use super::{Backend, check_plan};
use crate::gpu::{Gpu, Session};
use crate::{Allocator, Engine, Memfd, Region, Result};

/// The decoder on the GPU.
pub struct GpuDecoder {
    gpu: Gpu,
    tiling: Option<Tiling>,
}

impl GpuDecoder {
    /// Uses the tiling that suits the device.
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
        check_plan(plan, Engine::Gpu, BANKS.len())?;
        let mut session = self.gpu.session();
        session.launcher.release_scratch();
        let banks = plan.banks().iter();
        let banks = banks.map(|&bytes| session.launcher.buffer(bytes));
        Ok(Box::new(Open {
            banks: banks.collect::<Result<_, _>>()?,
            weights: session.share(weights)?,
            session,
            tiling: self.tiling,
            readback: Vec::new(),
        }))
    }
}

struct Open<'a> {
    banks: Vec<launcher::Buffer>,
    weights: launcher::Buffer,
    session: MutexGuard<'a, Session>,
    tiling: Option<Tiling>,
    readback: Vec<u8>,
}

impl decoder::Engine for Open<'_> {
    fn write(&mut self, target: Buffer, bytes: &[u8]) -> Result<(), EngineError> {
        let bank = &self.banks[target.bank];
        Ok(self.session.launcher.write_at(bank, target.offset, bytes)?)
    }

    fn run(&mut self, steps: &[Step]) -> Result<(), EngineError> {
        let mut steps = Steps::new(steps);
        steps.tiling = self.tiling;
        let plan = steps.plan(&self.session.kernels)?;
        let banks = BANKS.into_iter().zip(&self.banks);
        let buffers = banks.chain([("weights", &self.weights)]);
        let used: Vec<_> = buffers
            .filter(|(name, _)| plan.buffer_bytes(name) > 0)
            .collect();
        self.session.launcher.run(&plan, &used)?;
        Ok(())
    }

    fn read(&mut self, source: Buffer) -> Result<&[u8], EngineError> {
        self.readback.resize(source.len, 0);
        let (launcher, bank) = (&self.session.launcher, &self.banks[source.bank]);
        launcher.read_at(bank, source.offset, &mut self.readback)?;
        Ok(&self.readback)
    }
}
