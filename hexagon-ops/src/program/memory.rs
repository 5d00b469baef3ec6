//! The caller's buffers and the scratch, and the parts of them that one kernel borrows.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;

use bytemuck::Pod;
use heterovdiff_layout::program::{Binding, Cause};
use hvx_hmx_sys::Tile;

use crate::Ledger;
use crate::area::Area;

/// No kernel borrows more slices at once.
const MOST_LOANS: usize = 20;
const APART: &str = "a valid program's kernels write nothing that they also read";

/// The buffers of a run, by slot. Arrays and slices of [`Buffer`]s implement it. Implement it
/// yourself to map memory only while it is in use, or to cancel a run.
///
/// # Safety
/// An address from `locate` must be valid for its bytes until `release` is next called or the run
/// ends, for writing too if the slot's binding is writable. Meanwhile nothing else may write those
/// bytes, nor read them if they are writable. Bytes that several addresses reach must have the same
/// address in each, unless no binding of them is writable or the addresses are of one slot.
pub unsafe trait Buffers {
    /// The buffer of `slot`, or `None` after the last.
    fn binding(&self, slot: usize) -> Option<Binding>;

    /// The address of some bytes of a slot's buffer, which lie inside its binding.
    ///
    /// # Errors
    /// If they cannot be mapped. The run then stops.
    fn locate(&mut self, slot: usize, bytes: Range<usize>) -> Result<NonNull<u8>, Cause>;

    /// Called before each kernel: no address that was given is in use any more.
    ///
    /// # Errors
    /// [`Cause::Cancelled`], to stop the run.
    fn release(&mut self) -> Result<(), Cause> {
        Ok(())
    }
}

/// A borrowed buffer. It must be aligned to its tensors' elements, and to 2,048 if it has a cache.
pub struct Buffer<'a> {
    bytes: NonNull<[u8]>,
    writable: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffer<'a> {
    /// A buffer that a program may only read.
    #[must_use]
    pub const fn read_only(bytes: &'a [u8]) -> Self {
        Self {
            bytes: NonNull::from_ref(bytes),
            writable: false,
            borrow: PhantomData,
        }
    }

    /// A buffer that a program may read and write.
    #[must_use]
    pub const fn writable(bytes: &'a mut [u8]) -> Self {
        Self {
            bytes: NonNull::from_mut(bytes),
            writable: true,
            borrow: PhantomData,
        }
    }

    fn binding(&self) -> Binding {
        Binding::new(0, self.bytes.addr().get(), self.bytes.len(), self.writable)
    }

    fn locate(&self, bytes: &Range<usize>) -> NonNull<u8> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes.len());
        // SAFETY: the offset lies inside the buffer.
        unsafe { self.bytes.cast().add(bytes.start) }
    }
}

// SAFETY: each buffer holds a borrow of its bytes, which is exclusive if it is writable.
unsafe impl Buffers for &mut [Buffer<'_>] {
    fn binding(&self, slot: usize) -> Option<Binding> {
        self.get(slot).map(Buffer::binding)
    }

    fn locate(&mut self, slot: usize, bytes: Range<usize>) -> Result<NonNull<u8>, Cause> {
        Ok(self[slot].locate(&bytes))
    }
}

// SAFETY: as above.
unsafe impl<const N: usize> Buffers for [Buffer<'_>; N] {
    fn binding(&self, slot: usize) -> Option<Binding> {
        self.get(slot).map(Buffer::binding)
    }

    fn locate(&mut self, slot: usize, bytes: Range<usize>) -> Result<NonNull<u8>, Cause> {
        Ok(self[slot].locate(&bytes))
    }
}

/// Bytes of a slot's buffer, or of the scratch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    slot: Option<usize>,
    start: usize,
    len: usize,
}

impl Span {
    pub(super) fn buffer(slot: usize, bytes: Range<usize>) -> Self {
        Self {
            slot: Some(slot),
            start: bytes.start,
            len: bytes.len(),
        }
    }

    pub(super) fn scratch(first_tile: usize, tiles: usize) -> Self {
        Self {
            slot: None,
            start: first_tile.saturating_mul(size_of::<Tile>()),
            len: tiles.saturating_mul(size_of::<Tile>()),
        }
    }

    pub(super) fn len(self) -> usize {
        self.len
    }

    pub(super) fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }

    /// As long, and so many bytes further on.
    pub(super) fn skip(self, bytes: usize) -> Self {
        let start = self.start + bytes;
        Self { start, ..self }
    }

    fn bytes(self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }
}

pub(super) struct Memory<'a> {
    buffers: &'a mut dyn Buffers,
    scratch: Buffer<'a>,
}

impl<'a> Memory<'a> {
    /// `scratch` is aligned for tiles.
    pub(super) fn new(buffers: &'a mut dyn Buffers, scratch: &'a mut [u8]) -> Self {
        let scratch = Buffer::writable(scratch);
        Self { buffers, scratch }
    }

    /// Starts a kernel that uses slices.
    pub(super) fn lend(&mut self) -> Result<KernelLoans<'_, 'a>, Cause> {
        self.buffers.release()?;
        Ok(KernelLoans {
            memory: self,
            ledger: Ledger::default(),
        })
    }

    /// Starts a kernel that uses only DMA: it reads `inputs` and writes `output`.
    pub(super) fn areas<const N: usize>(
        &mut self,
        inputs: [Option<Span>; N],
        output: Span,
    ) -> Result<([Option<Area<'_>>; N], Area<'_>), Cause> {
        self.buffers.release()?;
        let mut area = |span: Span, written: bool| -> Result<_, Cause> {
            let bytes = self.locate(span, written)?;
            // SAFETY: the bytes are valid, and no slice is lent while the areas borrow `self`.
            Ok(unsafe { Area::new(bytes, written) })
        };
        let mut areas = [None; N];
        for (found, span) in areas.iter_mut().zip(inputs) {
            *found = span.map(|span| area(span, false)).transpose()?;
        }
        Ok((areas, area(output, true)?))
    }

    /// The program's checks leave nothing to refuse here, but safety does not rest on them.
    fn locate(&mut self, span: Span, written: bool) -> Result<NonNull<[u8]>, Cause> {
        let start = match span.slot {
            None => self.scratch.locate(&span.bytes()),
            Some(slot) => {
                let allows = |found: Binding| {
                    span.bytes().end <= found.bytes && (found.writable || !written)
                };
                assert!(self.buffers.binding(slot).is_some_and(allows));
                self.buffers.locate(slot, span.bytes())?
            }
        };
        Ok(NonNull::slice_from_raw_parts(start, span.len))
    }
}

/// Turns spans into slices, of which none overlaps one that is written.
pub(super) struct KernelLoans<'m, 'a> {
    memory: &'m mut Memory<'a>,
    /// Each span is entered twice: by its address, and by its place in its slot, of which a window
    /// may map one byte at several addresses.
    ledger: Ledger<{ 2 * MOST_LOANS }>,
}

impl<'m> KernelLoans<'m, '_> {
    pub(super) fn read<T: Pod>(&mut self, span: Span) -> Result<&'m [T], Cause> {
        let bytes = self.locate(span, false)?;
        // SAFETY: the bytes stay valid, and reachable only here, while the memory is borrowed.
        let bytes = unsafe { self.ledger.read("", bytes) };
        Ok(bytemuck::cast_slice(bytes.expect(APART)))
    }

    pub(super) fn write<T: Pod>(&mut self, span: Span) -> Result<&'m mut [T], Cause> {
        let bytes = self.locate(span, true)?;
        // SAFETY: as above, and `locate` found them writable.
        let bytes = unsafe { self.ledger.write("", bytes) };
        Ok(bytemuck::cast_slice_mut(bytes.expect(APART)))
    }

    fn locate(&mut self, span: Span, written: bool) -> Result<NonNull<[u8]>, Cause> {
        if let Some(slot) = span.slot {
            self.ledger
                .enter("", 1 + slot, span.bytes(), written)
                .expect(APART);
        }
        self.memory.locate(span, written)
    }
}
