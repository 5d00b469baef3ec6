//! A reader-writer lock that knows which threads hold it, so that none need wait for itself.

use std::marker::PhantomData;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

/// What a holder may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Who is in the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Busy {
    /// The thread that asks, so waiting would never end.
    Here,
    /// Only other threads.
    Elsewhere,
}

#[derive(Default)]
pub(super) struct Lock {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    /// One writer, or any number of readers.
    holders: Vec<ThreadId>,
    is_written: bool,
    /// Writers so far.
    version: u64,
}

impl State {
    fn obstacle(&self, access: Access) -> Option<Busy> {
        if self.holders.is_empty() || (access == Access::Read && !self.is_written) {
            None
        } else if self.holders.contains(&thread::current().id()) {
            Some(Busy::Here)
        } else {
            Some(Busy::Elsewhere)
        }
    }
}

impl Lock {
    pub(super) fn try_take(&self, access: Access) -> Result<Taken<'_>, Busy> {
        let mut state = self.state();
        state.obstacle(access).map_or(Ok(()), Err)?;
        let (thread, version) = (thread::current().id(), state.version);
        state.holders.push(thread);
        state.is_written = access == Access::Write;
        state.version += u64::from(state.is_written);
        Ok(Taken {
            lock: self,
            thread,
            access,
            version,
            _stays_on_its_thread: PhantomData,
        })
    }

    /// Waits for other threads. Gives `None` if this one is in the way.
    pub(super) fn take(&self, access: Access) -> Option<Taken<'_>> {
        loop {
            match self.try_take(access) {
                Ok(taken) => return Some(taken),
                Err(Busy::Here) => return None,
                Err(Busy::Elsewhere) => self.wait_until_free(access, Duration::MAX),
            }
        }
    }

    pub(super) fn wait_until_free(&self, access: Access, at_most: Duration) {
        let is_busy = |state: &mut State| state.obstacle(access).is_some();
        drop(
            self.released
                .wait_timeout_while(self.state(), at_most, is_busy),
        );
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Taken<'a> {
    lock: &'a Lock,
    thread: ThreadId,
    pub(super) access: Access,
    /// Writers before this holder.
    pub(super) version: u64,
    _stays_on_its_thread: PhantomData<MutexGuard<'a, ()>>,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        let mut state = self.lock.state();
        if let Some(own) = state.holders.iter().position(|&one| one == self.thread) {
            state.holders.swap_remove(own);
        }
        self.lock.released.notify_all();
    }
}
