//! Programs on the GPU.

#[cfg(test)]
mod tests;
mod views;

use std::sync::{MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use adreno_kernels::{Lowered, launcher};

pub(super) use self::views::Views;
use super::{Gpu, Session};
use crate::engine::{Execute, Prepare, Run};
use crate::program::{self, Cause, Program};
use crate::{Error, Result};

/// How often a run that waits for the device asks whether it is cancelled.
const POLL: Duration = Duration::from_millis(1);

struct Prepared {
    gpu: Gpu,
    lowered: Lowered,
}

impl Prepare for Gpu {
    fn describe(&self) -> String {
        self.describe()
    }

    fn prepare(&self, program: Program<'_>) -> Result<Box<dyn Execute>> {
        let mut session = self.session();
        let lowered = Lowered::new(program, &session.kernels);
        session.launcher.prepare_program(&lowered)?;
        let gpu = self.clone();
        Ok(Box::new(Prepared { gpu, lowered }))
    }
}

impl Execute for Prepared {
    fn run(&mut self, mut run: Run<'_>) -> Result<()> {
        let Session {
            launcher,
            program_views: views,
            notify,
            ..
        } = &mut *self.turn(&run)?;
        let buffers = views.show(launcher, &mut run.slots, &**notify)?;
        let buffers: Vec<_> = buffers.iter().map(Option::as_ref).collect();
        let outcome = launcher.run_program(&self.lowered, &buffers, run.lengths, run.is_cancelled);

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
            // The buffers were long enough, so the device has shown only a part of one.
            Err(launcher::Error::Program(program::Error {
                operation,
                cause:
                    Cause::Outside {
                        needed,
                        found: Some(found),
                        ..
                    },
                ..
            })) => {
                let what = "room in one GPU buffer";
                let cause = Cause::Short {
                    what,
                    needed,
                    found,
                };
                Err(run.program.error(operation, cause).into())
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl Prepared {
    /// Waits for the device, unless the run is cancelled first.
    fn turn(&self, run: &Run<'_>) -> Result<MutexGuard<'_, Session>> {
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
