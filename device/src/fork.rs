//! What a forked child must leave alone.
//!
//! A child has its parent's memory but none of its other threads, so it would wait for ever on a
//! pool or a driver. It also shares the parent's descriptors, so closing a session would end the
//! parent's.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{mem, process};

use crate::{Error, Result};

/// No process has this id.
const NOBODY: u32 = 0;

/// The process that first used something.
pub(crate) struct Owner(AtomicU32);

impl Owner {
    pub(crate) const fn nobody() -> Self {
        Self(AtomicU32::new(NOBODY))
    }

    /// Makes this process the owner, unless there is one.
    pub(crate) fn claim(&self) {
        let _ = (self.0).compare_exchange(NOBODY, process::id(), Relaxed, Relaxed);
    }

    /// Whether the owner is a process that this one was forked from.
    pub(crate) fn is_ancestor(&self) -> bool {
        ![NOBODY, process::id()].contains(&self.0.load(Relaxed))
    }
}

/// Why a forked child may not use `what`.
pub fn refusal(what: &str) -> String {
    format!("{what} was in use before this process was forked; fork first, or exec after the fork")
}

/// A value that belongs to one process. A forked child leaks it in place of dropping it.
pub struct Bound<T> {
    /// Absent only while it is dropped.
    value: Option<T>,
    owner: Owner,
}

impl<T> Bound<T> {
    /// A value of this process.
    pub fn new(value: T) -> Self {
        let bound = Self::unclaimed(value);
        bound.claim();
        bound
    }

    /// A value that any process may use, until one [claims](Self::claim) it.
    pub fn unclaimed(value: T) -> Self {
        let (value, owner) = (Some(value), Owner::nobody());
        Self { value, owner }
    }

    /// Binds it to this process, unless it is bound.
    pub fn claim(&self) {
        self.owner.claim();
    }

    /// The value, whose name is `what`.
    ///
    /// # Errors
    /// If it belongs to another process.
    pub fn check(&self, what: &str) -> Result<&T> {
        match self.owner.is_ancestor() {
            true => Err(Error::Invalid(refusal(what))),
            false => Ok(self),
        }
    }
}

impl<T> Deref for Bound<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it has not been dropped")
    }
}

impl<T> DerefMut for Bound<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it has not been dropped")
    }
}

impl<T: Clone> Clone for Bound<T> {
    fn clone(&self) -> Self {
        Self {
            value: self.value.clone(),
            owner: Owner(self.owner.0.load(Relaxed).into()),
        }
    }
}

impl<T> Drop for Bound<T> {
    fn drop(&mut self) {
        if self.owner.is_ancestor() {
            mem::forget(self.value.take());
        }
    }
}
