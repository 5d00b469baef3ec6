//! The worker pool: one thread leads each phase, and all of them take its jobs.
//!
//! A phase lasts some tens of microseconds, so a thread spins for a while before it sleeps. After a
//! panic no further job starts, and the lead gives up once the running ones have ended.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};

use hexagon_ops::Workers;
use spin::mutex::SpinMutex;

/// Where and why a thread panicked.
pub type Crash = heapless::String<180>;

/// What a [`Pool`] needs from the operating system.
///
/// # Safety
/// `shield` must not unwind.
pub unsafe trait Threads: Sized {
    /// How often a waiting thread looks before it sleeps.
    const SPINS: u32;

    /// Leaves the core to other threads for a moment, between two looks.
    fn relax() {
        core::hint::spin_loop();
    }

    /// Sleeps while `word` holds `expected`. It may return early.
    fn sleep(word: &AtomicU32, expected: u32);

    /// Wakes every thread that sleeps on `word`.
    fn wake(word: &AtomicU32);

    /// Runs `work`. If that panics, reports it to [`Pool::crash`] and returns, or never returns.
    fn shield(pool: &Pool<Self>, work: impl FnOnce());

    /// Takes the lead out of a kernel that cannot go on. No job is running.
    fn abandon() -> !;
}

/// A counter that threads can wait on.
pub(crate) struct Signal<T> {
    value: AtomicU32,
    sleepers: AtomicU32,
    threads: PhantomData<fn() -> T>,
}

impl<T: Threads> Signal<T> {
    pub(crate) const fn new() -> Self {
        Self {
            value: AtomicU32::new(0),
            sleepers: AtomicU32::new(0),
            threads: PhantomData,
        }
    }

    pub(crate) fn get(&self) -> u32 {
        self.value.load(SeqCst)
    }

    pub(crate) fn advance(&self) {
        self.value.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            T::wake(&self.value);
        }
    }

    /// Returns once the counter has left `seen`.
    pub(crate) fn wait(&self, seen: u32, spins: u32) {
        for _ in 0..spins {
            if self.get() != seen {
                return;
            }
            T::relax();
        }
        self.sleepers.fetch_add(1, SeqCst);
        while self.get() == seen {
            T::sleep(&self.value, seen);
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }
}

type Job<'a> = &'a (dyn Fn(usize) + Sync);

struct Phase {
    /// Valid while a job waits or runs.
    job: Option<Job<'static>>,
    waiting: Range<usize>,
    running: usize,
}

impl Phase {
    fn is_over(&self) -> bool {
        self.waiting.is_empty() && self.running == 0
    }
}

/// Threads that share the jobs of each phase.
pub struct Pool<T> {
    phase: SpinMutex<Phase>,
    begun: Signal<T>,
    ended: Signal<T>,
    is_led: AtomicBool,
    lead_has_job: AtomicBool,
    closed: AtomicBool,
    crash: SpinMutex<Option<Crash>>,
}

impl<T: Threads> Default for Pool<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Threads> Pool<T> {
    /// A pool with no workers yet. Until some [`serve`](Self::serve), the lead does every job.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            phase: SpinMutex::new(Phase {
                job: None,
                waiting: 0..0,
                running: 0,
            }),
            begun: Signal::new(),
            ended: Signal::new(),
            is_led: AtomicBool::new(false),
            lead_has_job: AtomicBool::new(false),
            closed: AtomicBool::new(false),
            crash: SpinMutex::new(None),
        }
    }

    /// A worker's life: takes jobs until the pool is closed.
    pub fn serve(&self) {
        loop {
            let seen = self.begun.get();
            if self.is_closed() {
                return;
            }
            while let Some((job, index)) = self.take() {
                T::shield(self, || job(index));
                self.finish_job();
            }
            self.begun.wait(seen, T::SPINS);
        }
    }

    /// Makes every worker return.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.begun.advance();
    }

    /// Records the first panic, as much of `parts` as fits, and drops the jobs not yet started.
    pub fn crash(&self, parts: &[&str]) {
        self.crash.lock().get_or_insert_with(|| {
            let mut text = Crash::new();
            let mut letters = parts.iter().flat_map(|part| part.chars());
            let _ = letters.try_for_each(|letter| text.push(letter));
            text
        });
        self.phase.lock().waiting = 0..0;
    }

    /// The first panic, if there was one.
    #[must_use]
    pub fn crashed(&self) -> Option<Crash> {
        self.crash.lock().clone()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    fn take(&self) -> Option<(Job<'_>, usize)> {
        let mut phase = self.phase.lock();
        let taken = (phase.job?, phase.waiting.next()?);
        phase.running += 1;
        Some(taken)
    }

    /// Ends a job, also one whose thread has panicked and will not return to it.
    pub(crate) fn finish_job(&self) {
        let mut phase = self.phase.lock();
        phase.running -= 1;
        if phase.is_over() {
            drop(phase);
            self.ended.advance();
        }
    }

    /// Lets the lead wait until no job runs. It may have panicked inside one.
    pub(crate) fn join_phase(&self) {
        if self.lead_has_job.swap(false, SeqCst) {
            self.finish_job();
        }
        loop {
            let seen = self.ended.get();
            if self.phase.lock().is_over() {
                return self.is_led.store(false, SeqCst);
            }
            self.ended.wait(seen, T::SPINS);
        }
    }

    /// Readies a closed pool, whose threads have all ended, for new ones.
    #[cfg(target_arch = "hexagon")]
    pub(crate) fn reopen(&self) {
        *self.crash.lock() = None;
        self.closed.store(false, SeqCst);
    }
}

impl<T: Threads> Workers for Pool<T> {
    fn run(&self, jobs: usize, job: Job<'_>, lead: &mut dyn FnMut()) {
        assert!(!self.is_led.swap(true, SeqCst), "phases cannot overlap");
        // SAFETY: only the lifetime changes. The job is used only while the phase is not over, and
        // `join_phase` waits for that: nothing unwinds past it.
        let job = unsafe { core::mem::transmute::<Job<'_>, Job<'static>>(job) };
        *self.phase.lock() = Phase {
            job: Some(job),
            waiting: 0..jobs,
            running: 0,
        };
        if jobs > 0 {
            self.begun.advance();
        }
        T::shield(self, lead);
        while let Some((job, index)) = self.take() {
            self.lead_has_job.store(true, SeqCst);
            T::shield(self, || job(index));
            self.lead_has_job.store(false, SeqCst);
            self.finish_job();
        }
        self.join_phase();
        self.phase.lock().job = None;
        if self.crash.lock().is_some() {
            T::abandon();
        }
    }
}
