//! The time that the DSP reports for its work.

use heterovdiff_layout::message::{Counters, Reply};
use hexagon_ops::Operation;

/// What blocks took, by the DSP's own counters.
#[derive(Clone, Debug, Default)]
pub struct Timings {
    total: Counters,
    operations: [Counters; Reply::MAX_OPERATIONS],
}

impl Timings {
    /// All calls, with their cache upkeep.
    #[must_use]
    pub fn total(&self) -> Counters {
        self.total
    }

    /// One stage of the blocks.
    #[must_use]
    pub fn of(&self, operation: Operation) -> Counters {
        self.operations[operation as usize]
    }

    pub(super) fn add(&mut self, reply: &Reply) {
        self.total += reply.total;
        for (sum, spent) in self.operations.iter_mut().zip(reply.operations) {
            *sum += spent;
        }
    }
}
