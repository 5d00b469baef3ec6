//! What a kernel runs on.
//!
//! A kernel is a sequence of *phases*. In each, the worker threads run HVX jobs while the calling
//! thread, the *lead*, issues HMX and DMA work. The phase ends when all three units are done, and
//! that barrier is a kernel's only synchronisation.
//!
//! The jobs and the lead's closure both borrow their buffers for the whole phase. So if one writes
//! a buffer that the other uses, the kernel does not compile. To overlap its stages, a kernel gives
//! each a buffer of its own, and rotates the buffers between phases.
//!
//! A kernel touches its operands and its scratch only by DMA, never by a load or a store, since DMA
//! may bypass the cache. The tests run every kind of kernel behind a cache that holds only NaN.

use core::cell::{Cell, RefCell};
use core::ops::Range;

use heterovdiff_layout::program::{Precision, ScoreBlocks};
use hvx_hmx_sys::{Descriptor, Dma};

use crate::arena::Arena;
use crate::fault::Fault;
use crate::jobs::Jobs;
use crate::lead::{DESCRIPTORS, Lead};
use crate::{Error, Operation, Workers};

/// The caller's VTCM and threads, lent to the kernels.
///
/// It holds only counts between kernels, and they leave nothing in VTCM that must be kept.
///
/// A kernel that multiplies matrices must be called on the thread that holds the HMX lock. Every
/// kernel uses that thread's DMA engine. Copies go through the DSP's cache, so only memory shared
/// with another processor needs flushing, unless they [bypass it](Npu::bypassing_cache).
pub struct Npu<'a> {
    vtcm: &'a mut [u8],
    workers: &'a dyn Workers,
    fault: Fault,
    bypasses: bool,
    precision: Precision,
    score_blocks: Cell<ScoreBlocks>,
    /// Kept here, since clearing them in each phase would delay HMX and DMA.
    descriptors: RefCell<[Descriptor; DESCRIPTORS]>,
}

impl<'a> Npu<'a> {
    /// `vtcm` is any part of VTCM, with any alignment. Each kernel states how much it needs.
    #[must_use]
    pub fn new(vtcm: &'a mut [u8], workers: &'a dyn Workers) -> Self {
        Self {
            vtcm,
            workers,
            fault: Fault::default(),
            bypasses: false,
            precision: Precision::F16,
            score_blocks: Cell::default(),
            descriptors: RefCell::new([Descriptor::EMPTY; DESCRIPTORS]),
        }
    }

    /// Makes the kernels' copies bypass the DSP's cache, which is faster. In return the caller:
    ///
    /// - cleans, that is flushes and invalidates, a buffer or scratch that the DSP has stored to
    ///   before a kernel gets it, and a result before the DSP loads it or stores to it;
    /// - stores nothing else, a program's plan included, in the 128-byte lines of those buffers.
    ///
    /// Otherwise results are wrong. Nothing needs cleaning between kernels that all bypass; one that
    /// does not counts as the DSP's own loads and stores. Use
    /// [`hvx_hmx_sys::clean`], or the system's call and then
    /// [`declare_clean`](hvx_hmx_sys::model::declare_clean): the instruction model panics on a
    /// bypass over memory that it does not know to be clean.
    #[must_use]
    pub fn bypassing_cache(mut self) -> Self {
        self.bypasses = true;
        self
    }

    /// [`at`](Self::at), for a caller that has run the integer known answer in its own way.
    #[doc(hidden)]
    #[must_use]
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// The narrowest arithmetic that the kernels may use.
    #[must_use]
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Cleans what this crate has stored in the caller's memory, which DMA may be given later.
    pub(crate) fn clean<T>(&self, stored: &[T]) {
        if self.bypasses {
            hvx_hmx_sys::clean(stored);
        }
    }

    /// What attention has counted since this was made.
    #[must_use]
    pub fn score_blocks(&self) -> ScoreBlocks {
        self.score_blocks.get()
    }

    /// Runs `kernel` as `operation`, which then names any fault. Scopes do not nest.
    pub(crate) fn scope(
        &mut self,
        operation: Operation,
        kernel: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.workers.mark(Some(operation));
        let outcome = kernel(self);
        self.workers.mark(None);
        outcome.and(self.fault.take(operation))
    }

    /// The threads, and all of VTCM.
    pub(crate) fn parts(&mut self) -> (Threads<'_>, Arena<'_>) {
        let addresses = self.vtcm.as_ptr_range();
        let threads = Threads {
            vtcm: addresses.start.addr()..addresses.end.addr(),
            bypasses: self.bypasses,
            workers: self.workers,
            fault: &self.fault,
            score_blocks: &self.score_blocks,
            descriptors: &self.descriptors,
        };
        (threads, Arena::in_vtcm(self.vtcm))
    }
}

/// The lead and the worker threads, which work side by side in phases.
pub(crate) struct Threads<'a> {
    vtcm: Range<usize>,
    bypasses: bool,
    workers: &'a dyn Workers,
    fault: &'a Fault,
    score_blocks: &'a Cell<ScoreBlocks>,
    descriptors: &'a RefCell<[Descriptor]>,
}

impl<'a> Threads<'a> {
    pub(crate) fn fault(&self) -> &'a Fault {
        self.fault
    }

    /// Each score block is one bit.
    pub(crate) fn count_scores(&self, made: u32, retried: u32) {
        let mut counts = self.score_blocks.get();
        counts.made += u64::from(made.count_ones());
        counts.retried += u64::from(retried.count_ones());
        self.score_blocks.set(counts);
    }

    pub(crate) fn count_integer_scores(&self, made: usize) {
        let mut counts = self.score_blocks.get();
        counts.made += made as u64;
        counts.integer += made as u64;
        self.score_blocks.set(counts);
    }

    /// Runs `jobs` on the workers while this thread issues HMX and DMA work, and waits for all
    /// three. Each borrows its buffers for the whole phase, so none can race with another.
    pub(crate) fn phase<'p>(&self, jobs: impl Jobs, issue: impl FnOnce(&mut Lead<'_, 'p>)) {
        let mut issue = Some(issue);
        self.run(jobs.count(), &|index| jobs.run(index), &mut |lead| {
            if let Some(issue) = issue.take() {
                issue(lead);
            }
        });
    }

    /// Not generic, to keep the library small.
    #[inline(never)]
    fn run<'p>(
        &self,
        jobs: usize,
        job: &(dyn Fn(usize) + Sync),
        issue: &mut dyn FnMut(&mut Lead<'_, 'p>),
    ) {
        let fenced = |index| {
            job(index);
            // In the next phase DMA or HMX may read what the job's HVX stored, for another thread.
            hvx_hmx_sys::fence();
        };
        self.workers.run(jobs, &fenced, &mut || {
            let mut descriptors = self.descriptors.borrow_mut();
            let mut dma = Dma::new(&mut descriptors, self.vtcm.clone());
            if self.bypasses {
                dma = dma.bypassing_cache();
            }
            Lead::run(dma, issue);
        });
    }
}
