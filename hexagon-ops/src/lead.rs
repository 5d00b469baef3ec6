//! The HMX and DMA work of a phase, which the lead thread issues.
//!
//! Both units go on working after the call that started them has returned. Copies finish in any
//! order, so each borrows its two ends for `'p`, which outlasts the phase. HMX sees its own stores
//! in order, so its methods borrow only for the call; what the lead's closure has captured is
//! still out of the jobs' reach. Dropping the [`Lead`] waits for both, so no wait can be forgotten.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::Range;

use bytemuck::Pod;
use hvx_hmx_sys::{Bias, Descriptor, Dma, Hmx, Tile, Transfer};

use crate::area::{Area, Pattern};
use crate::{Grid, GridMut};

/// Copies in flight at once. A phase with more waits for these first.
pub(crate) const DESCRIPTORS: usize = 32;

/// Issues work that is finished when the phase ends. What DMA touches is borrowed until then.
pub(crate) struct Lead<'d, 'p> {
    /// Made at first use, so that kernels without HMX need no lock.
    hmx: Option<Hmx>,
    dma: Dma<'d>,
    /// Invariant, so that no caller can shorten the borrows.
    phase: PhantomData<fn(&'p ()) -> &'p ()>,
}

impl<'p> Lead<'_, 'p> {
    /// Runs `issue`, and waits for all that it started. `'p` outlives this call.
    pub(crate) fn run(
        descriptors: &mut [Descriptor],
        vtcm: Range<usize>,
        issue: &mut dyn FnMut(&mut Lead<'_, 'p>),
    ) {
        let dma = Dma::new(descriptors, vtcm);
        issue(&mut Lead {
            hmx: None,
            dma,
            phase: PhantomData,
        });
    }

    /// Starts to copy `from` to `to`, which has as many rows, each of as many bytes.
    #[inline]
    pub(crate) fn copy<T: Pod, U: Pod>(&mut self, from: Grid<'p, T>, to: GridMut<'p, U>) {
        self.copy_bytes(from.cast(), to.cast());
    }

    fn copy_bytes(&mut self, from: Grid<'p, u8>, mut to: GridMut<'p, u8>) {
        if from.rows() * from.columns() == 0 && to.rows() * to.columns() == 0 {
            return;
        }
        assert!(from.rows() == to.rows() && from.columns() == to.columns());
        let transfer = Transfer {
            from: from.as_ptr(),
            to: to.as_mut_ptr(),
            row_bytes: from.columns(),
            rows: from.rows(),
            from_stride: from.stride(),
            to_stride: to.as_grid().stride(),
        };
        // SAFETY: both are borrowed for `'p`, and `run` drops the queue, which waits, before that ends.
        unsafe { self.dma.start(transfer) }
    }

    /// Starts to copy `pattern` from `area` into `to`.
    pub(crate) fn gather(&mut self, area: Area<'p>, pattern: &Pattern, to: &'p mut [u8]) {
        // SAFETY: every copy lies inside both, which are borrowed for `'p`, as in `copy_bytes`.
        area.gather(pattern, to, |transfer| unsafe { self.dma.start(transfer) });
    }

    /// Starts to copy `pattern` from `from` into `area`.
    pub(crate) fn scatter(&mut self, from: &'p [u8], pattern: &Pattern, area: Area<'p>) {
        // SAFETY: as in `gather`, and only DMA touches an area.
        area.scatter(pattern, from, |transfer| unsafe {
            self.dma.start(transfer)
        });
    }

    /// Chooses the scales and biases of the stores that follow in this phase.
    #[inline(always)]
    pub(crate) fn bias(&mut self, bias: &Bias) {
        self.hmx().bias(bias);
    }

    /// Adds `activations[i] x weights[i]`, for every `i`, to the accumulator.
    #[inline(always)]
    pub(crate) fn accumulate(&mut self, activations: &[Tile], weights: &[Tile]) {
        self.hmx().accumulate(activations, weights);
    }

    /// Converts the accumulator into `tile` and clears it. Only HMX may read `tile` in this phase.
    #[inline(always)]
    pub(crate) fn store(&mut self, tile: &mut Tile) {
        self.hmx().store(tile);
    }

    /// Stores each run of `weights.len()` activations times `weights` in its own tile of `to`.
    #[inline(always)]
    pub(crate) fn products(&mut self, activations: &[Tile], weights: &[Tile], to: &mut [Tile]) {
        self.hmx().products(activations, weights, to);
    }

    #[inline(always)]
    fn hmx(&mut self) -> &mut Hmx {
        self.hmx.get_or_insert_with(Hmx::new)
    }
}
