//! The DSP's data cache, in front of memory that it shares with another processor.

use core::ptr::NonNull;
use std::vec::Vec;

const LINE: usize = 128;
/// Enough for a tile, so that both sides see the same alignment.
const ALIGN: usize = 4096;

/// A shared region as the DSP sees it through the worst cache: one that already holds every line
/// and never evicts any. Neither side sees the other's writes until the DSP asks.
///
/// DMA goes through the same view. The instruction model refuses a descriptor that bypasses it.
pub struct CachedRegion {
    shared: NonNull<u8>,
    /// Owns the view.
    _memory: Vec<u8>,
    view: NonNull<u8>,
    /// Each line as it was fetched. A line of the view that differs is dirty.
    fetched: Vec<u8>,
}

// SAFETY: the view is owned, and `new`'s caller vouches for the shared memory on any thread.
unsafe impl Send for CachedRegion {}

impl CachedRegion {
    /// The cache starts with what is in `shared` now.
    ///
    /// # Safety
    ///
    /// `shared` must be valid for `bytes` bytes while this exists. Nothing else may use it or the
    /// view during a call of a method.
    pub unsafe fn new(shared: NonNull<u8>, bytes: usize) -> Self {
        let mut memory = std::vec![0u8; bytes + ALIGN];
        let padding = shared.addr().get().wrapping_sub(memory.as_ptr().addr()) % ALIGN;
        let view = NonNull::new(memory.as_mut_ptr().wrapping_add(padding));
        let mut region = Self {
            shared,
            view: view.expect("an allocation is not null"),
            _memory: memory,
            fetched: std::vec![0; bytes],
        };
        region.invalidate();
        region
    }

    /// The address that the DSP uses.
    pub fn view(&self) -> NonNull<u8> {
        self.view
    }

    /// Each line of the shared memory, of the view, and as it was fetched.
    fn lines(&mut self) -> impl Iterator<Item = [&mut [u8]; 3]> {
        let bytes = self.fetched.len();
        // SAFETY: both have `bytes` bytes, and `new`'s caller keeps other users away.
        let slice = |start| unsafe { NonNull::slice_from_raw_parts(start, bytes).as_mut() };
        let [shared, view]: [&mut [u8]; 2] = [self.shared, self.view].map(slice);
        let pairs = shared.chunks_mut(LINE).zip(view.chunks_mut(LINE));
        let all = pairs.zip(self.fetched.chunks_mut(LINE));
        all.map(|((shared, view), fetched)| [shared, view, fetched])
    }

    /// Writes each dirty line back, whole: it replaces what the host has put in the same line.
    pub fn flush(&mut self) {
        for [shared, view, fetched] in self.lines().filter(|[_, view, fetched]| view != fetched) {
            shared.copy_from_slice(view);
            fetched.copy_from_slice(view);
        }
    }

    /// Fetches every line anew. Writes that were not flushed are lost.
    pub fn invalidate(&mut self) {
        for [shared, view, fetched] in self.lines() {
            view.copy_from_slice(shared);
            fetched.copy_from_slice(shared);
        }
    }

    /// Lines on which the two sides disagree. There must be none when either starts to read.
    pub fn stale_lines(&mut self) -> usize {
        self.lines()
            .filter(|[shared, view, _]| shared != view)
            .count()
    }
}
