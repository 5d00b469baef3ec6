//! Sleeping on a word. The 8 Gen 2 is reported not to export QuRT's futex calls, so without them
//! each sleeper waits on a semaphore of its own.

use core::cell::UnsafeCell;
use core::ptr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use hexagon_sdk_sys::qurt_sem_t;

use super::imports::import;
use super::threads::MAX_THREADS;
use crate::Failure;

/// One for each of our threads, and one for FastRPC's.
static SLEEPERS: [Sleeper; MAX_THREADS + 1] = [const { Sleeper::new() }; _];

struct Sleeper {
    is_taken: AtomicBool,
    /// What it sleeps on. A waker that clears this owes the semaphore one count.
    word: AtomicPtr<u32>,
    semaphore: UnsafeCell<qurt_sem_t>,
}

// SAFETY: only QuRT touches the semaphore, which is made for several threads.
unsafe impl Sync for Sleeper {}

impl Sleeper {
    const fn new() -> Self {
        Self {
            is_taken: AtomicBool::new(false),
            word: AtomicPtr::new(ptr::null_mut()),
            semaphore: UnsafeCell::new(qurt_sem_t { reserved: [0; _] }),
        }
    }

    /// Whether it slept on `word`, and this call was the one to end that.
    fn clear(&self, word: &AtomicU32) -> bool {
        let (from, to) = (word.as_ptr(), ptr::null_mut());
        self.word.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }
}

/// Threads may sleep while this exists.
pub(super) struct Futex(());

impl Futex {
    /// # Safety
    /// No other may exist.
    pub(super) unsafe fn open() -> Result<Self, Failure> {
        if !is_native() {
            import!(qurt_sem_add)?;
            import!(qurt_sem_down)?;
            let init = import!(qurt_sem_init_val)?;
            for sleeper in &SLEEPERS {
                // SAFETY: no thread uses the semaphore yet.
                unsafe { init(sleeper.semaphore.get(), 0) };
            }
        }
        Ok(Self(()))
    }
}

impl Drop for Futex {
    fn drop(&mut self) {
        if let (false, Ok(destroy)) = (is_native(), import!(qurt_sem_destroy)) {
            for sleeper in &SLEEPERS {
                // SAFETY: the threads that used the semaphore have ended.
                unsafe { destroy(sleeper.semaphore.get()) };
            }
        }
    }
}

fn is_native() -> bool {
    import!(qurt_futex_wait).is_ok() && import!(qurt_futex_wake).is_ok()
}

/// Sleeps while `word` holds `expected`. It may return early.
pub(super) fn wait(word: &AtomicU32, expected: u32) {
    if let (true, Ok(wait)) = (is_native(), import!(qurt_futex_wait)) {
        // SAFETY: the word outlives the call.
        unsafe { wait(word.as_ptr().cast(), expected as i32) };
    } else if let Ok(down) = import!(qurt_sem_down)
        && let Some(sleeper) = SLEEPERS.iter().find(|one| !one.is_taken.swap(true, SeqCst))
    {
        // A waker changes the word and then looks here, so one of the two sees the other.
        sleeper.word.store(word.as_ptr(), SeqCst);
        if word.load(SeqCst) == expected || !sleeper.clear(word) {
            // SAFETY: `Futex::open` made the semaphore.
            unsafe { down(sleeper.semaphore.get()) };
        }
        sleeper.is_taken.store(false, SeqCst);
    }
}

/// Wakes every thread that sleeps on `word`. It never blocks.
pub(super) fn wake(word: &AtomicU32) {
    if let (true, Ok(wake)) = (is_native(), import!(qurt_futex_wake)) {
        // SAFETY: the word outlives the call.
        unsafe { wake(word.as_ptr().cast(), MAX_THREADS as i32) };
    } else if let Ok(add) = import!(qurt_sem_add) {
        for sleeper in SLEEPERS.iter().filter(|one| one.clear(word)) {
            // SAFETY: `Futex::open` made the semaphore.
            unsafe { add(sleeper.semaphore.get(), 1) };
        }
    }
}
