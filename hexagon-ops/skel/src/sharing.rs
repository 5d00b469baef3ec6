//! Waiting for VTCM and HMX while another client of the NPU has them.

use crate::Failure;

/// [`Platform::give_way`](crate::Platform::give_way).
pub(crate) type GiveWay = fn() -> Result<(), Failure>;

/// A DSP waits a second in each, and MNN waits ten in all.
const ATTEMPTS: u32 = 10;

/// Repeats `attempt` while it is [`Failure::Busy`]. It is told whether an earlier one has waited,
/// and should then show the host that the DSP is alive.
pub(crate) fn patiently(
    mut attempt: impl FnMut(bool) -> Result<(), Failure>,
) -> Result<(), Failure> {
    (0..ATTEMPTS)
        .map(|count| attempt(count > 0))
        .find(|outcome| *outcome != Err(Failure::Busy))
        .unwrap_or(Err(Failure::Withheld(
            "VTCM and HMX, which another process may hold and not give up",
            0,
        )))
}
