//! Which calls are under way, so that none waits for one that can never end.

use std::cell::RefCell;
use std::process;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The id of the last process to make a call, and in the low half its calls under way.
static UNDER_WAY: AtomicU64 = AtomicU64::new(0);

/// Counts a call for as long as it lives.
pub(crate) struct UnderWay(());

impl UnderWay {
    /// `None` if this process was forked during a call, whose locks it would then wait for.
    pub(crate) fn begin() -> Option<Self> {
        let own = u64::from(process::id());
        let counted = UNDER_WAY.fetch_update(SeqCst, SeqCst, |word| {
            let calls = word & u64::from(u32::MAX);
            (word >> 32 == own || calls == 0).then_some(own << 32 | (calls + 1))
        });
        counted.is_ok().then(|| Self(()))
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        UNDER_WAY.fetch_sub(1, SeqCst);
    }
}

/// The handles, by address, whose calls wait for a callback to return. A callback may call another
/// handle, whose own callbacks run on other threads, so there can be several.
#[derive(Clone, Default)]
pub(crate) struct Callers(Vec<usize>);

thread_local! {
    static CALLERS: RefCell<Callers> = RefCell::default();
}

impl Callers {
    /// Those that wait for this thread.
    fn here() -> Self {
        // A handle may be closed as its thread ends.
        let callers = CALLERS.try_with(|callers| callers.borrow().clone());
        callers.unwrap_or_default()
    }

    /// Whether this thread is in a callback of `handle`.
    pub(crate) fn include<T>(handle: *const T) -> bool {
        Self::here().0.contains(&handle.addr())
    }

    /// Those of the callbacks of a call on `handle` that begins on this thread.
    pub(crate) fn of<T>(handle: *const T) -> Self {
        let mut callers = Self::here();
        callers.0.push(handle.addr());
        callers
    }

    /// Runs `callback`, which does not unwind, on their behalf.
    pub(crate) fn call_back<T>(&self, callback: impl FnOnce() -> T) -> T {
        let outer = CALLERS.replace(self.clone());
        let answer = callback();
        CALLERS.set(outer);
        answer
    }
}
