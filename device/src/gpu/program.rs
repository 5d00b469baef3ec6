//! Programs on the GPU, on the caller's own pages wherever the driver can share them.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use adreno_kernels::Lowered;
use adreno_kernels::launcher::{self, Buffer, Launcher};

use super::sharing::pages;
use super::{Gpu, Session};
use crate::buffer::Memory;
use crate::engine::{Execute, Prepare, Run, Slot};
use crate::memory::{Imports, Kind, Region};
use crate::program::{Cause, Program};
use crate::{Error, Result};

/// How often a run that waits for the device asks whether it is cancelled.
const POLL: Duration = Duration::from_millis(1);

/// How programs see each buffer that they have used.
#[derive(Default)]
pub(super) struct Views {
    all: Imports<View>,
    has_told_of_copies: bool,
}

#[derive(Default)]
struct View {
    buffer: Option<Buffer>,
    /// Whether `buffer` is a copy, and not the pages themselves.
    is_copy: bool,
    /// The [`Slot::version`] whose bytes the GPU sees, if that is known.
    version: Option<u64>,
}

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
        let mut session = self.turn(&run)?;
        let buffers = run
            .slots
            .iter_mut()
            .map(|slot| slot.as_mut().map(|slot| session.show(slot)).transpose());
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let buffers: Vec<_> = buffers.iter().map(Option::as_ref).collect();
        let outcome =
            session
                .launcher
                .run_program(&self.lowered, &buffers, run.lengths, run.is_cancelled);

        // A run that failed has written too, and the CPU's bytes must stay the same as the GPU's.
        let writes = self.lowered.writes(run.lengths);
        let taken = writes.chunk_by(|a, b| a.0 == b.0).try_for_each(|writes| {
            let slot = run.slots[writes[0].0]
                .as_mut()
                .expect("a written slot is used");
            session.take_back(slot, writes.iter().map(|(_, bytes)| bytes.clone()))
        });
        match outcome {
            Ok(_) => taken,
            Err(launcher::Error::Invalid(reason)) => Err(Error::Invalid(reason)),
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

impl Views {
    fn of(&mut self, region: &Region) -> Result<&mut View> {
        self.all.get_or_import(region, |_| Ok(View::default()))
    }
}

impl Session {
    /// The slot's buffer for the GPU, with all that the CPU has written.
    fn show(&mut self, slot: &mut Slot<'_>) -> Result<Buffer> {
        let region = match slot.memory {
            Memory::OpenCl(buffer) => return Ok(buffer.clone()),
            memory => memory.region()?,
        };
        let (view, version) = (self.program_views.of(region)?, slot.version());
        let is_current = version.is_some() && view.version.take() == version;
        let mut refusal = None;
        let buffer = match view.buffer.take() {
            Some(buffer) if is_current => buffer,
            Some(copy) if view.is_copy => {
                self.launcher.write(&copy, slot.on_cpu()?.bytes())?;
                copy
            }
            // OpenCL promises to see the CPU's writes only from before an import, so it is made anew.
            outdated => {
                let is_proven = outdated.is_some();
                drop(outdated);
                let imported = import(&mut self.launcher, slot, region, is_proven)?;
                view.is_copy = imported.is_err();
                imported.or_else(|reason| -> Result<Buffer> {
                    refusal = Some(reason);
                    Ok(self.launcher.upload(slot.on_cpu()?.bytes())?)
                })?
            }
        };
        (view.buffer, view.version) = (Some(buffer.clone()), version);
        if let Some(reason) = refusal
            && !std::mem::replace(&mut self.program_views.has_told_of_copies, true)
        {
            (self.notify)(&format!(
                "the GPU works on its own copies of buffers: {reason}"
            ));
        }
        Ok(buffer)
    }

    /// Lets the CPU see the bytes of the slot that a run may have `written`.
    fn take_back(
        &mut self,
        slot: &mut Slot<'_>,
        written: impl Iterator<Item = Range<usize>>,
    ) -> Result<()> {
        let Ok(region) = slot.memory.region() else {
            return Ok(());
        };
        let view = self.program_views.of(region)?;
        let buffer = view.buffer.as_ref().expect("the slot was shown");
        if view.is_copy {
            let mut on_cpu = slot.on_cpu()?;
            let bytes = on_cpu.bytes_mut().expect("the slot is written");
            for range in written {
                self.launcher
                    .read_at(buffer, range.start, &mut bytes[range])?;
            }
        } else {
            self.launcher.synchronise(buffer)?;
        }
        view.version = slot.version().map(|before| before + 1);
        Ok(())
    }
}

/// The region in place, or why it cannot be. A DMA-BUF is used only once a kernel has found the right
/// bytes in it, since a wrong cache policy or descriptor would otherwise show only as a wrong result.
fn import(
    launcher: &mut Launcher,
    slot: &mut Slot<'_>,
    region: &Region,
    is_proven: bool,
) -> Result<launcher::Result<Buffer>> {
    // SAFETY: `Imports` keeps the pages mapped for as long as their view. The run's guard keeps the CPU
    // away until `take_back`, and once the CPU has written them this buffer is not used again.
    let imported = unsafe { launcher.import(pages(region, region.bytes(), true)) };
    if let Ok(buffer) = &imported
        && region.kind() == Kind::DmaBuf
        && !is_proven
        && !launcher.sees(buffer, slot.on_cpu()?.bytes())?
    {
        let reason = "the GPU sees other bytes in the DMA-BUF than the CPU";
        return Ok(Err(launcher::Error::WrongAnswer(reason.into())));
    }
    Ok(imported)
}
