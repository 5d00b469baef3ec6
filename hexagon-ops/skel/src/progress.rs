//! Where a request has got to, and what each operation took.

use core::cell::RefCell;

use heterovdiff_layout::message::{Counters, Reply};
use hexagon_ops::{Operation, Workers};

use crate::sharing::GiveWay;

const _: () = assert!(Operation::ALL.len() <= Reply::MAX_OPERATIONS);

/// It outlives the thread that fills it, so a panic can be reported with its operation.
pub(crate) struct Progress<'a> {
    pub(crate) reply: &'a mut Reply,
    /// The operation under way, and when it began.
    pub(crate) current: Option<(Operation, Counters)>,
}

/// Workers that keep a [`Progress`].
pub(crate) struct Timed<'a, 'reply> {
    pub(crate) workers: &'a dyn Workers,
    pub(crate) counters: fn() -> Counters,
    pub(crate) give_way: GiveWay,
    pub(crate) progress: RefCell<&'a mut Progress<'reply>>,
}

impl Timed<'_, '_> {
    pub(crate) fn report(&self, write: impl FnOnce(&mut Reply)) {
        write(self.progress.borrow_mut().reply);
    }
}

impl Workers for Timed<'_, '_> {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        self.workers.run(jobs, job, lead);
    }

    fn mark(&self, operation: Option<Operation>) {
        let (now, mut progress) = ((self.counters)(), self.progress.borrow_mut());
        if let Some((ended, since)) = progress.current {
            progress.reply.operations[ended as usize] += now - since;
        }
        progress.current = operation.map(|operation| (operation, now));
    }
}
