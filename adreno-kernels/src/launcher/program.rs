//! Runs programs of operations.

use heterovdiff_layout::program::Cause;

use super::error::Result;
use super::run::Ending;
use super::{Buffer, Launcher, Timing};
use crate::Lowered;

impl Launcher {
    /// Builds all that any run of `lowered` needs, and takes its scratch at the largest lengths.
    ///
    /// # Errors
    /// [`Error::Program`](super::Error::Program) if a scratch buffer is too large, or those of
    /// [`prepare`](Self::prepare).
    pub fn prepare_program(&mut self, lowered: &Lowered) -> Result<()> {
        for plan in lowered.extremes()? {
            self.prepare(&plan)?;
            let mut needs = plan.buffers().to_vec();
            needs.retain(|need| need.name != Lowered::SLOT);
            self.pooled(&needs, vec![None; needs.len()])?;
        }
        Ok(())
    }

    /// Runs `lowered` to its end on `buffers`, by slot, where `None` is for a slot that it does not
    /// use. It asks `cancelled` before every slice of a dispatch. The timing is that of
    /// [`Lowered::plan`] at these lengths.
    ///
    /// # Errors
    /// [`Error::Program`](super::Error::Program) if the run is refused, meets a value that is too large
    /// or is cancelled; [`Error::Invalid`](super::Error::Invalid) for a buffer of another context; or
    /// the compiler's or the driver's. The queue is idle in every case.
    pub fn run_program(
        &mut self,
        lowered: &Lowered,
        buffers: &[Option<&Buffer>],
        lengths: &[usize],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Timing> {
        let binding = |slot: usize| buffers.get(slot)?.map(Buffer::binding);
        lowered.program().check_run(&binding, lengths)?;
        self.run_checked_program(lowered, buffers, lengths, cancelled)
    }

    /// [`run_program`](Self::run_program), for a run that has passed `check_run`. A buffer may be
    /// only the start of the memory that was checked, if the device can hold no more.
    #[doc(hidden)]
    pub fn run_checked_program(
        &mut self,
        lowered: &Lowered,
        buffers: &[Option<&Buffer>],
        lengths: &[usize],
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Timing> {
        let program = lowered.program();
        if program.is_empty() {
            return Ok(Timing::default());
        }

        let plan = lowered.plan_checked(lengths)?;
        let mut bound = vec![None; plan.buffers().len()];
        for (index, need) in plan.buffers().iter().enumerate() {
            if need.name == Lowered::SLOT {
                let slot = need.number;
                let buffer = buffers[slot].expect("the run was checked");
                if buffer.bytes() < need.bytes {
                    let user = plan.first_user(index);
                    return Err(lowered.too_large(user, need.bytes, buffer.bytes()).into());
                }
                self.check_fit(need, buffer, format_args!("the buffer of slot {slot}"))?;
                bound[index] = Some(buffer.clone());
            }
        }
        let bound = self.pooled(plan.buffers(), bound)?;
        match self.carry_out(&plan, bound, cancelled)? {
            Ending::Finished { timing, status } => {
                lowered.outcome(&plan, status)?;
                Ok(timing)
            }
            Ending::Cancelled { dispatch } => {
                let operation = plan.dispatches()[dispatch].operation.unwrap_or(0);
                Err(program.error(operation, Cause::Cancelled).into())
            }
        }
    }
}
