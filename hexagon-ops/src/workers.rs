//! The caller's threads.

use crate::Operation;

/// The threads that a kernel runs on.
///
/// A kernel is a sequence of phases, which the cost model puts at 15 to 100 microseconds each on a
/// V79, so a pool should spin for a while before it sleeps. Results do not depend on the number of
/// threads, nor on the order of jobs.
pub trait Workers {
    /// Runs one phase, and returns when all of it is done and visible to the calling thread.
    ///
    /// Call `job` once with each index below `jobs`, on any threads that may use HVX. Meanwhile
    /// call `lead` once on the calling thread: it issues all HMX and DMA work, and no HVX. That
    /// thread may take jobs afterwards.
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut());

    /// Says that the phases from now on belong to `operation`, or with `None` that a kernel has
    /// ended. Read a cycle counter here to time each operation.
    fn mark(&self, operation: Option<Operation>) {
        let _ = operation;
    }
}

/// Runs everything on the calling thread, which must then be able to use HVX.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl Workers for Serial {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        lead();
        (0..jobs).for_each(job);
    }
}
