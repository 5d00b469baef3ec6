//! The DSP's data cache, in front of memory that it shares with another processor.

use core::ops::Range;
use core::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::vec::Vec;

use super::lines::{LINE, lines_of};

/// Enough for a tile, so that both sides see the same alignment.
const ALIGN: usize = 4096;

/// A shared region as the DSP sees it through the worst cache: one that already holds every line
/// and never evicts any. Neither side sees the other's writes until the DSP asks.
///
/// DMA goes through the same view, unless it bypasses the cache. Then it reaches the shared memory:
/// a dirty line under it is a panic, and what it writes is NaN in the view until that is invalidated.
pub struct CachedRegion {
    view: View,
    /// Owns the view, and the lines as they were fetched.
    _memory: Vec<u8>,
}

/// Three forms of the same bytes.
#[derive(Clone, Copy)]
pub(super) struct View {
    shared: NonNull<u8>,
    cached: NonNull<u8>,
    /// Each line as it was fetched. A cached line that differs is dirty.
    fetched: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a region owns two of them, and `new`'s caller vouches for the shared memory on any thread.
unsafe impl Send for View {}

/// The view of every region that exists, so that DMA can find it by an address.
fn views() -> MutexGuard<'static, Vec<View>> {
    static VIEWS: Mutex<Vec<View>> = Mutex::new(Vec::new());
    VIEWS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CachedRegion {
    /// The cache starts with what is in `shared` now.
    ///
    /// # Safety
    ///
    /// `shared` must be valid for `bytes` bytes while this exists. Nothing else may use it or the
    /// view during a call of a method.
    pub unsafe fn new(shared: NonNull<u8>, bytes: usize) -> Self {
        let mut memory = std::vec![0u8; 2 * bytes + ALIGN];
        let start = memory.as_mut_ptr();
        let padding = shared.addr().get().wrapping_sub(start.addr()) % ALIGN;
        let at = |offset| NonNull::new(start.wrapping_add(offset)).expect("it is allocated");
        let view = View {
            shared,
            cached: at(padding),
            fetched: at(padding + bytes),
            bytes,
        };
        views().push(view);
        let mut region = Self {
            view,
            _memory: memory,
        };
        region.invalidate();
        region
    }

    /// The address that the DSP uses.
    pub fn view(&self) -> NonNull<u8> {
        self.view.cached
    }

    fn lines(&mut self) -> impl Iterator<Item = Line<'_>> {
        // SAFETY: `new`'s caller keeps other users away.
        unsafe { self.view.lines(0..self.view.bytes) }
    }

    /// Writes each dirty line back, whole: it replaces what the host has put in the same line.
    pub fn flush(&mut self) {
        self.lines().for_each(|mut line| line.flush());
    }

    /// Fetches every line anew. Writes that were not flushed are lost.
    pub fn invalidate(&mut self) {
        self.lines().for_each(|mut line| line.invalidate());
    }

    /// Lines on which the two sides disagree. There must be none when either starts to read.
    pub fn stale_lines(&mut self) -> usize {
        self.lines().filter(|one| one.shared != one.cached).count()
    }
}

impl Drop for CachedRegion {
    fn drop(&mut self) {
        views().retain(|other| other.cached != self.view.cached);
    }
}

impl View {
    /// The view that `address` lies in.
    pub(super) fn around(address: *const u8) -> Option<Self> {
        let holds = |view: &&Self| view.offset(address) < view.bytes;
        views().iter().find(holds).copied()
    }

    fn offset(&self, address: *const u8) -> usize {
        address.addr().wrapping_sub(self.cached.addr().get())
    }

    /// The shared memory's address for one of the view.
    pub(super) fn behind(&self, address: *const u8) -> *mut u8 {
        self.shared.as_ptr().wrapping_add(self.offset(address))
    }

    /// Checks a row that DMA reaches past the cache, and spoils the cache's copy if DMA writes it.
    ///
    /// # Safety
    ///
    /// The region must exist, and nothing else may be using the row's lines.
    pub(super) unsafe fn bypass(self, row: *const u8, bytes: usize, writes: bool) {
        let start = self.offset(row);
        assert!(start + bytes <= self.bytes, "DMA leaves its region");
        // SAFETY: the row lies inside, and the caller vouches for the rest.
        unsafe {
            assert!(
                !self.lines(start..start + bytes).any(|line| line.is_dirty()),
                "DMA bypasses the cache over a dirty line"
            );
            if writes {
                self.cached.add(start).write_bytes(0xFF, bytes);
                self.fetched.add(start).write_bytes(0xFF, bytes);
            }
        }
    }

    /// Flushes and invalidates the line of an address inside.
    ///
    /// # Safety
    ///
    /// As for [`View::bypass`].
    pub(super) unsafe fn clean(self, address: *const u8) {
        let start = self.offset(address);
        // SAFETY: the caller vouches for it.
        for mut line in unsafe { self.lines(start..start + 1) } {
            line.flush();
            line.invalidate();
        }
    }

    /// # Safety
    ///
    /// The offsets must lie inside, and for `'a` nothing else may use their lines.
    unsafe fn lines<'a>(self, offsets: Range<usize>) -> impl Iterator<Item = Line<'a>> {
        // A region may begin and end inside a line.
        let base = self.cached.addr().get();
        let edge = move |line: usize| (line * LINE).saturating_sub(base).min(self.bytes);
        lines_of(&(base + offsets.start..base + offsets.end)).map(move |line| {
            let (start, len) = (edge(line), edge(line + 1) - edge(line));
            // SAFETY: each form has `self.bytes` bytes, and each line is given once.
            let part = |form: NonNull<u8>| unsafe {
                NonNull::slice_from_raw_parts(form.add(start), len).as_mut()
            };
            Line {
                shared: part(self.shared),
                cached: part(self.cached),
                fetched: part(self.fetched),
            }
        })
    }
}

struct Line<'a> {
    shared: &'a mut [u8],
    cached: &'a mut [u8],
    fetched: &'a mut [u8],
}

impl Line<'_> {
    fn is_dirty(&self) -> bool {
        self.cached != self.fetched
    }

    fn flush(&mut self) {
        if self.is_dirty() {
            self.shared.copy_from_slice(self.cached);
            self.fetched.copy_from_slice(self.cached);
        }
    }

    fn invalidate(&mut self) {
        self.cached.copy_from_slice(self.shared);
        self.fetched.copy_from_slice(self.shared);
    }
}
