//! Programs on the GPU.

#[cfg(test)]
mod tests;

use std::sync::{MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use adreno_kernels::{Kernels, Lowered, launcher};

use super::{Gpu, Session};
use crate::buffer::Memory;
use crate::engine::{Execute, Prepare, Run};
use crate::memory::Region;
use crate::program::{Cause, OwnedProgram, Program};
use crate::{Backend, Buffer, Device, Error, Prepared, Result};

/// How often a run that waits for the device asks whether it is cancelled.
const POLL: Duration = Duration::from_millis(1);

/// A lowered program whose kernels are built.
struct Built {
    gpu: Gpu,
    lowered: Lowered,
}

impl Prepare for Gpu {
    fn describe(&self) -> String {
        self.describe()
    }

    /// The GPU's own memory, since an Adreno would copy a memfd anyway.
    fn store(&self, bytes: &[u8], old: Option<Buffer>) -> Result<Buffer> {
        drop(old);
        Buffer::new(Memory::OpenCl(self.session().launcher.upload(bytes)?))
    }

    fn prepare(&self, program: Program<'_>) -> Result<Box<dyn Execute>> {
        self.build(Lowered::new(program, &self.kernels))
    }
}

#[doc(hidden)]
impl From<Gpu> for Device {
    fn from(gpu: Gpu) -> Self {
        Self::new(Backend::Gpu, gpu)
    }
}

impl Gpu {
    /// [`Device::prepare`], for a program that `lower` gives with hints of its own.
    #[doc(hidden)]
    pub fn prepare_lowered(&self, lower: impl FnOnce(&Kernels) -> Lowered) -> Result<Prepared> {
        let lowered = lower(&self.kernels);
        let program = OwnedProgram::from(lowered.program());
        Ok(Prepared::new(program.program(), self.build(lowered)?))
    }

    fn build(&self, lowered: Lowered) -> Result<Box<dyn Execute>> {
        self.session().launcher.prepare_program(&lowered)?;
        let gpu = self.clone();
        Ok(Box::new(Built { gpu, lowered }))
    }
}

impl Execute for Built {
    fn run(&mut self, mut run: Run<'_>) -> Result<()> {
        let mut session = self.wait_for_device(&run)?;
        launcher::cancellable(run.is_cancelled, || session.launcher.resume());
        session.launcher.check_not_frozen()?;
        let outcome = self.run_on(&mut session, &mut run);
        if session.launcher.check_not_frozen().is_err() {
            let written = run.slots.iter().flatten().filter(|slot| slot.is_written);
            let regions = written.filter_map(|slot| slot.memory.region().ok());
            regions.for_each(Region::abandon);
        }
        outcome
    }
}

impl Built {
    fn run_on(&self, session: &mut Session, run: &mut Run<'_>) -> Result<()> {
        let Session {
            launcher,
            views,
            notify,
            ..
        } = session;
        let buffers = views.show(launcher, &mut run.slots, &**notify)?;
        let buffers: Vec<_> = buffers.iter().map(Option::as_ref).collect();
        let outcome =
            launcher.run_checked_program(&self.lowered, &buffers, run.lengths, run.is_cancelled);

        // A run that failed has written too, and the CPU's bytes must stay the same as the GPU's.
        let writes = self.lowered.writes(run.lengths);
        let taken = writes.chunk_by(|a, b| a.0 == b.0).try_for_each(|writes| {
            let slot = run.slots[writes[0].0]
                .as_mut()
                .expect("a written slot is used");
            views.take_back(
                launcher,
                slot,
                writes.iter().map(|(_, bytes)| bytes.clone()),
            )
        });
        match outcome {
            Ok(_) => taken,
            Err(launcher::Error::Invalid(reason)) => Err(Error::Invalid(reason)),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits for the device, unless the run is cancelled first.
    fn wait_for_device(&self, run: &Run<'_>) -> Result<MutexGuard<'_, Session>> {
        loop {
            match self.gpu.session.try_lock() {
                Ok(session) => return Ok(session),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if (run.is_cancelled)() => {
                    return Err(run.program.error(0, Cause::Cancelled).into());
                }
                Err(TryLockError::WouldBlock) => thread::sleep(POLL),
            }
        }
    }
}
