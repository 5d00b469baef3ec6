//! Waiting for VTCM and HMX while another client of the NPU has them.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::Failure;

/// [`Platform::give_way`](crate::Platform::give_way).
pub(crate) type GiveWay = fn() -> Result<(), Failure>;

/// A DSP waits a second in each, and MNN waits ten in all.
const ATTEMPTS: u32 = 10;

/// Counts the attempts that waited in vain. A request without a heartbeat has one for all of its
/// waits, or together they could outlast the host's time limit.
#[derive(Default)]
pub(crate) struct Patience(AtomicU32);

impl Patience {
    /// Repeats `attempt` while it is [`Failure::Busy`]. It is told whether an earlier one has
    /// waited, and should then show the host that the DSP is alive, if it can.
    pub(crate) fn repeat(
        &self,
        mut attempt: impl FnMut(bool) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut outcome = attempt(false);
        while outcome == Err(Failure::Busy) {
            if self.0.fetch_add(1, Relaxed) + 1 >= ATTEMPTS {
                return Err(Failure::GaveUp);
            }
            outcome = attempt(true);
        }
        outcome
    }
}
