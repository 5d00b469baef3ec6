//! A window onto more memory than the DSP can address.
//!
//! Pieces of the host's regions are mapped when a kernel first needs them, and stay mapped from run
//! to run until room is short. A model reads its weights in a cycle, for which dropping the least
//! recently used piece is the worst choice: it is always the next one needed. So the window drops a
//! *recent* piece, sparing only the newest quarter, where activations and the current layer are.
//! The other three quarters then stay put, and are found again in every run.

#![allow(unsafe_code)]

use core::ops::Range;
use core::ptr::NonNull;

use heapless::Vec;
use heterovdiff_layout::message::{Run, Span};
use heterovdiff_layout::program::{Cause, limits};
use hvx_hmx_sys::model;

use crate::Failure;

/// One for each slot, and some to spare.
const MAX_PIECES: usize = limits::SLOTS + 64;

/// Maps parts of regions that the host has offered, from the thread that runs the kernels.
///
/// # Safety
/// `map` must return a page-aligned address that is valid for the bytes until `unmap`. During a
/// request nothing else may write them, except the word that cancels a run.
pub unsafe trait Mapper: Send {
    /// Maps these bytes of a region, unless it has none such or the address space is full.
    fn map(&mut self, region: i32, bytes: Range<usize>) -> Option<NonNull<u8>>;

    /// Undoes one `map`.
    ///
    /// # Safety
    /// Nothing may use the bytes again.
    unsafe fn unmap(&mut self, bytes: NonNull<[u8]>);

    /// Flushes and invalidates the data cache's lines of these mapped bytes, or else all of it.
    ///
    /// # Errors
    /// If the system refuses.
    fn clean(&mut self, bytes: Option<NonNull<[u8]>>) -> Result<(), Failure>;
}

struct Piece {
    region: i32,
    bytes: Range<usize>,
    address: NonNull<u8>,
    /// The number of the last run that used it.
    run: u32,
}

impl Piece {
    /// Tells the instruction model that the cache holds none of its lines.
    fn declare_clean(&self) {
        let start = self.address.addr().get();
        model::declare_clean(start..start + self.bytes.len());
    }

    fn unmap(self, mapper: &mut dyn Mapper) {
        let bytes = NonNull::slice_from_raw_parts(self.address, self.bytes.len());
        // SAFETY: the window gives out addresses only of pieces that it has, and spares those in use.
        unsafe { mapper.unmap(bytes) };
    }
}

pub(crate) struct Window {
    /// From the least recently used to the most. Those in use come last: first the kept ones, which
    /// a run needs throughout, and then the current kernel's.
    pieces: Vec<Piece, MAX_PIECES>,
    kept: usize,
    lent: usize,
    budget: usize,
    piece_bytes: usize,
    run: u32,
    /// Pieces that this run has mapped.
    pub(crate) mappings: u32,
}

// SAFETY: the pointers are to shared pages, which belong to no thread.
unsafe impl Send for Window {}

impl Window {
    pub(crate) const fn new() -> Self {
        Self {
            pieces: Vec::new(),
            kept: 0,
            lent: 0,
            budget: 0,
            piece_bytes: 0,
            run: 0,
            mappings: 0,
        }
    }

    /// Starts a run, whose budget may be lower than the last one's. The cache must be clean.
    pub(crate) fn begin(&mut self, mapper: &mut dyn Mapper, run: &Run) {
        (self.budget, self.piece_bytes) = (run.window_bytes as usize, run.piece_bytes as usize);
        (self.kept, self.lent, self.mappings) = (0, 0, 0);
        self.run = self.run.wrapping_add(1);
        while total(&self.pieces) > self.budget {
            self.pieces.remove(0).unmap(mapper);
        }
        self.pieces.iter().for_each(Piece::declare_clean);
    }

    /// Unmaps the pieces of one region, or of all, between runs.
    pub(crate) fn evict(&mut self, mapper: &mut dyn Mapper, region: Option<i32>) {
        let is_meant = |piece: &Piece| region.is_none_or(|region| piece.region == region);
        while let Some(index) = self.pieces.iter().rposition(is_meant) {
            self.pieces.remove(index).unmap(mapper);
        }
    }

    /// Keeps the addresses given so far valid until the run ends.
    pub(crate) fn keep(&mut self) {
        self.kept += core::mem::take(&mut self.lent);
    }

    /// Says that no address given since the last call is in use any more.
    pub(crate) fn release(&mut self) {
        let first_kept = self.idle();
        self.pieces[first_kept..].rotate_left(self.kept);
        self.lent = 0;
    }

    /// The address of `bytes` of a span, inside which they must lie. It is valid until `release`,
    /// and until then the same bytes always get the same one.
    pub(crate) fn locate(
        &mut self,
        mapper: &mut dyn Mapper,
        span: Span,
        bytes: Range<usize>,
    ) -> Result<NonNull<u8>, Cause> {
        let offset = span.offset as usize;
        let wanted = offset + bytes.start..offset + bytes.end;
        let holds = |piece: &Piece| {
            piece.region == span.region
                && piece.bytes.start <= wanted.start
                && wanted.end <= piece.bytes.end
        };
        let (idle, in_use) = self.pieces.split_at(self.idle());
        let index = match in_use.iter().position(holds) {
            Some(index) => idle.len() + index,
            None => {
                match idle.iter().rposition(holds) {
                    Some(index) => self.pieces[index..].rotate_left(1),
                    None => self.map_around(mapper, span, &wanted)?,
                }
                self.lent += 1;
                self.pieces.len() - 1
            }
        };
        let piece = &mut self.pieces[index];
        piece.run = self.run;
        // SAFETY: the piece holds the wanted bytes.
        Ok(unsafe { piece.address.add(wanted.start - piece.bytes.start) })
    }

    /// A short buffer is one piece. A long one is cut at multiples of `piece_bytes`, and an operand
    /// that crosses a cut, or whose piece does not fit, gets a piece of just its own bytes.
    fn map_around(
        &mut self,
        mapper: &mut dyn Mapper,
        span: Span,
        wanted: &Range<usize>,
    ) -> Result<(), Cause> {
        let end = (span.offset + span.bytes) as usize;
        let end = end.next_multiple_of(Run::PAGE).min(Run::MAX_END);
        let piece_bytes = self.piece_bytes;
        if end <= piece_bytes {
            return self.map(mapper, span.region, 0..end);
        }
        let widened = |unit| wanted.start / unit * unit..wanted.end.next_multiple_of(unit).min(end);
        if wanted.start / piece_bytes == wanted.end.saturating_sub(1) / piece_bytes
            && self.map(mapper, span.region, widened(piece_bytes)).is_ok()
        {
            return Ok(());
        }
        self.map(mapper, span.region, widened(Run::GRAIN))
    }

    fn map(
        &mut self,
        mapper: &mut dyn Mapper,
        region: i32,
        bytes: Range<usize>,
    ) -> Result<(), Cause> {
        let in_use = total(&self.pieces[self.idle()..]);
        let needed = in_use.saturating_add(bytes.len());
        let short = |found| Cause::Short {
            what: "DSP address space",
            needed,
            found,
        };
        if needed > self.budget {
            return Err(short(self.budget));
        }
        loop {
            let fits = total(&self.pieces) <= self.budget - bytes.len() && !self.pieces.is_full();
            // The system may refuse within the budget: its space is fragmented, and has other users.
            if fits && let Some(address) = mapper.map(region, bytes.clone()) {
                let piece = Piece {
                    region,
                    bytes,
                    address,
                    run: self.run,
                };
                // The run began with a clean cache, and only DMA has touched its operands since.
                piece.declare_clean();
                self.pieces.extend([piece]);
                self.mappings += 1;
                return Ok(());
            }
            let victim = self.victim().ok_or(short(in_use))?;
            // No line of a piece may stay in the cache once it has no address.
            mapper.clean(None).map_err(|_| short(in_use))?;
            self.pieces.remove(victim).unmap(mapper);
        }
    }

    /// The piece to drop, unless all are in use.
    fn victim(&self) -> Option<usize> {
        let idle = &self.pieces[..self.idle()];
        // What neither this run nor the last has used belongs to another program.
        let is_stale = |piece: &Piece| self.run.wrapping_sub(piece.run) > 1;
        let (spared, mut newer) = (total(idle) / 4, 0);
        let is_past_the_newest = |piece: &Piece| {
            newer += piece.bytes.len();
            newer > spared
        };
        let stale = idle.iter().rposition(is_stale);
        stale.or_else(|| idle.iter().rposition(is_past_the_newest))
    }

    /// How many pieces are not in use.
    fn idle(&self) -> usize {
        self.pieces.len() - self.kept - self.lent
    }
}

fn total(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.bytes.len()).sum()
}
