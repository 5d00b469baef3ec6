//! Ordinary memory that only DMA touches, and the strided patterns in which it is copied.
//!
//! A tensor with any strides cannot be cut into disjoint slices, and a row operation may write the
//! tensor that it reads. No reference is ever made to an area's bytes, so areas may overlap.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::marker::PhantomData;
use core::ptr::NonNull;

use hvx_hmx_sys::Transfer;

#[derive(Clone, Copy)]
pub(crate) struct Area<'a> {
    bytes: NonNull<[u8]>,
    writable: bool,
    borrow: PhantomData<&'a [Cell<u8>]>,
}

impl Area<'_> {
    /// # Safety
    /// For its lifetime the bytes must be valid, for writing too if `writable`, and no reference
    /// may point to them, unless both that and the area only read.
    pub(crate) const unsafe fn new(bytes: NonNull<[u8]>, writable: bool) -> Self {
        Self {
            bytes,
            writable,
            borrow: PhantomData,
        }
    }

    /// The copies that bring `pattern` into `to`, in VTCM.
    pub(crate) fn gather(self, pattern: &Pattern, to: &mut [u8], mut start: impl FnMut(Transfer)) {
        pattern.each_copy([self.bytes.as_ptr(), to], &mut start);
    }

    /// The copies that take `pattern` out of `vtcm`.
    pub(crate) fn scatter(self, pattern: &Pattern, vtcm: &[u8], mut start: impl FnMut(Transfer)) {
        assert!(self.writable);
        let ends = [self.bytes.as_ptr(), (&raw const *vtcm).cast_mut()];
        pattern.each_copy(ends, &mut |inward| {
            start(Transfer {
                from: inward.to,
                to: inward.from.cast_mut(),
                from_stride: inward.to_stride,
                to_stride: inward.from_stride,
                ..inward
            });
        });
    }
}

/// One loop of a [`Pattern`]: how often, and how many bytes apart on each side.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    count: usize,
    memory: usize,
    vtcm: usize,
}

impl Axis {
    pub(crate) const ONE: Self = Self::new(1, 0, 0);

    pub(crate) const fn new(count: usize, memory: usize, vtcm: usize) -> Self {
        Self {
            count,
            memory,
            vtcm,
        }
    }
}

/// Runs of bytes in an area, and their places in a buffer in VTCM.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    /// Of the first run, in the area.
    pub(crate) offset: usize,
    pub(crate) run: usize,
    /// The innermost last.
    pub(crate) axes: [Axis; 4],
}

impl Pattern {
    /// Gives `copy` as few two-dimensional copies from `memory` to `vtcm` as it can find. All lie
    /// inside both.
    fn each_copy(&self, [memory, vtcm]: [*mut [u8]; 2], copy: &mut dyn FnMut(Transfer)) {
        let (mut run, mut axes) = (self.run, self.axes);
        if axes.iter().any(|axis| axis.count == 0) {
            return;
        }
        let span = |stride: fn(&Axis) -> usize| {
            let last = |axis: &Axis| (axis.count - 1).saturating_mul(stride(axis));
            axes.iter().map(last).fold(run, usize::saturating_add)
        };
        assert!(self.offset.saturating_add(span(|axis| axis.memory)) <= memory.len());
        assert!(span(|axis| axis.vtcm) <= vtcm.len());

        // An axis with no gaps on either side joins the run.
        for axis in axes.iter_mut().rev() {
            if axis.memory == run && axis.vtcm == run {
                run *= core::mem::replace(axis, Axis::ONE).count;
            }
        }
        // No public kernel gives DMA rows that overlap, so those get a copy each.
        let apart = axes.iter_mut().filter(|axis| axis.memory >= run);
        let longest = apart.max_by_key(|axis| axis.count);
        let rows = longest.map_or(Axis::ONE, |axis| core::mem::replace(axis, Axis::ONE));

        // The other axes are counted through, as the digits of a number are.
        let (mut indices, mut offsets) = ([0; 4], [self.offset, 0]);
        'copies: loop {
            copy(Transfer {
                from: memory.cast::<u8>().wrapping_add(offsets[0]),
                to: vtcm.cast::<u8>().wrapping_add(offsets[1]),
                row_bytes: run,
                rows: rows.count,
                from_stride: rows.memory,
                to_stride: rows.vtcm,
            });
            for (index, axis) in indices.iter_mut().zip(&axes) {
                if *index + 1 < axis.count {
                    *index += 1;
                    offsets = [offsets[0] + axis.memory, offsets[1] + axis.vtcm];
                    continue 'copies;
                }
                let back = core::mem::take(index);
                offsets = [
                    offsets[0] - back * axis.memory,
                    offsets[1] - back * axis.vtcm,
                ];
            }
            return;
        }
    }
}
