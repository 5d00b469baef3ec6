//! The HVX work of a phase.
//!
//! Jobs are the items of an iterator, so they can own disjoint `&mut` pieces of VTCM.

use spin::mutex::SpinMutex;

/// A list of independent jobs.
pub(crate) trait Jobs: Sync + Sized {
    /// How many there are.
    fn count(&self) -> usize;

    /// Runs one that has not run yet. Each `index` below [`Jobs::count`] is given once.
    fn run(&self, index: usize);

    /// These jobs and `more`. Put the longer ones first.
    fn and<B: Jobs>(self, more: B) -> (Self, B) {
        (self, more)
    }
}

/// One job for each of `items`.
pub(crate) fn jobs<I, F>(items: I, work: F) -> impl Jobs
where
    I: ExactSizeIterator + Send,
    F: Fn(I::Item) + Sync,
{
    Each {
        count: items.len(),
        items: SpinMutex::new(items),
        work,
    }
}

struct Each<I, F> {
    count: usize,
    items: SpinMutex<I>,
    work: F,
}

impl<I: Iterator + Send, F: Fn(I::Item) + Sync> Jobs for Each<I, F> {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, _: usize) {
        // A statement of its own, so that the lock is released before the work.
        let item = self.items.lock().next();
        if let Some(item) = item {
            (self.work)(item);
        }
    }
}

impl Jobs for () {
    fn count(&self) -> usize {
        0
    }

    fn run(&self, _: usize) {}
}

/// A stage of a pipeline that is still filling, or already draining.
impl<J: Jobs> Jobs for Option<J> {
    fn count(&self) -> usize {
        self.as_ref().map_or(0, J::count)
    }

    fn run(&self, index: usize) {
        if let Some(jobs) = self {
            jobs.run(index);
        }
    }
}

impl<A: Jobs, B: Jobs> Jobs for (A, B) {
    fn count(&self) -> usize {
        self.0.count() + self.1.count()
    }

    fn run(&self, index: usize) {
        match index.checked_sub(self.0.count()) {
            None => self.0.run(index),
            Some(index) => self.1.run(index),
        }
    }
}
