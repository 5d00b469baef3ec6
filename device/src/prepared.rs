//! What every run does, whatever its engine: check, take the buffers, hand over.

use std::fmt;
use std::time::Duration;

use crate::engine::{Execute, Run, Slot};
use crate::fork::Bound;
use crate::memory::{Access, Busy};
use crate::program::{Cause, OwnedProgram, Program, Use};
use crate::{Buffer, Error, Result};

/// How often a run that waits for a buffer asks whether it is cancelled.
const POLL: Duration = Duration::from_millis(10);

/// A program that is ready to run on one device. It owns a copy of the program and its scratch,
/// and keeps the device open.
pub struct Prepared {
    program: OwnedProgram,
    /// How the program uses each slot, up to its last.
    slots: Vec<Option<Access>>,
    engine: Bound<Box<dyn Execute>>,
}

impl Prepared {
    pub(crate) fn new(program: Program<'_>, engine: Box<dyn Execute>) -> Self {
        let access = |one| match one {
            Use::Never => None,
            Use::Read => Some(Access::Read),
            Use::Written => Some(Access::Write),
        };
        Self {
            program: program.into(),
            slots: program.slot_uses().map(access).collect(),
            engine: Bound::new(engine),
        }
    }

    /// The program.
    #[must_use]
    pub fn program(&self) -> Program<'_> {
        self.program.program()
    }

    /// Bytes of the scratch that it alone holds, and frees when it is dropped, so that a caller can
    /// bound a cache of programs. Only the NPU has any: the GPU pools its scratch, and the CPU takes
    /// it in each run.
    #[must_use]
    pub fn scratch_bytes(&self) -> usize {
        self.engine.scratch_bytes()
    }

    /// Runs the program in place on `buffers`, by slot, with these `lengths`. The CPU sees the
    /// results when this returns.
    ///
    /// It first waits for other threads' runs and guards: for all that use a buffer which it
    /// writes, and for those that write one which it reads.
    ///
    /// # Errors
    /// - [`Error::Program`] for what [`Program::check_run`] refuses, before anything has changed.
    /// - [`Error::Program`] if a value overflows or is not finite. The outputs are then unspecified,
    ///   and the device can go on.
    /// - [`Error::Invalid`] if this thread holds a guard for which the run would wait.
    /// - [`Error::Engine`] if the engine or its driver fails.
    /// - [`Error::Busy`] if another client keeps the NPU. The buffers may be partly written.
    pub fn run(&mut self, buffers: &[&Buffer], lengths: &[usize]) -> Result<()> {
        self.run_until(buffers, lengths, &|| false)
    }

    /// [`run`](Self::run), which stops soon after `is_cancelled` says so. That is asked often, and
    /// only on this thread. It must not use the device.
    ///
    /// # Errors
    /// As for `run`, or [`Error::Program`] with [`Cause::Cancelled`]. The outputs are then
    /// unspecified, and the device can go on.
    pub fn run_until(
        &mut self,
        buffers: &[&Buffer],
        lengths: &[usize],
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<()> {
        self.engine.check("the program")?;
        let program = self.program.program();
        program.check_run(&|slot| Some(buffers.get(slot)?.binding()), lengths)?;
        // A run that waits holds no buffer, so no two can wait for each other.
        let slots = loop {
            if is_cancelled() {
                return Err(program.error(0, Cause::Cancelled).into());
            }
            match take_all(&self.slots, buffers) {
                Ok(slots) => break slots,
                Err((slot, access, Busy::Elsewhere)) => {
                    buffers[slot].memory.region()?.wait_until_free(access, POLL);
                }
                Err((slot, _, Busy::Here)) => {
                    return Err(Error::Invalid(format!(
                        "this thread still holds a guard of the buffer in slot {slot}"
                    )));
                }
            }
        };
        for slot in slots.iter().flatten() {
            if let Ok(region) = slot.memory.region() {
                region.check_not_abandoned()?;
            }
        }
        self.engine.run(Run {
            program,
            slots,
            lengths,
            is_cancelled,
        })
    }
}

/// Every used buffer, or else the first slot that is busy.
fn take_all<'a>(
    accesses: &[Option<Access>],
    buffers: &[&'a Buffer],
) -> Result<Vec<Option<Slot<'a>>>, (usize, Access, Busy)> {
    let take = |slot: usize, access| {
        let memory = &buffers[slot].memory;
        let hold = memory.region().ok().map(|region| region.try_hold(access));
        Ok(Slot {
            memory,
            is_written: access == Access::Write,
            hold: hold.transpose().map_err(|busy| (slot, access, busy))?,
        })
    };
    let used = accesses.iter().enumerate();
    used.map(|(slot, access)| access.map(|access| take(slot, access)).transpose())
        .collect()
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prepared({} operations)", self.program().len())
    }
}
