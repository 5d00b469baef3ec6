//! Carves typed buffers out of the caller's VTCM or scratch.

use core::mem;

use bytemuck::Pod;

use crate::Error;

/// The strictest alignment of any buffer: that of an HMX tile. A size query adds this once, and
/// takes its tiles before anything smaller.
pub(crate) const ALIGN: usize = 2048;

/// What is left of a buffer. Contents are whatever an earlier kernel left there.
pub(crate) struct Arena<'a> {
    free: &'a mut [u8],
    size: usize,
    in_vtcm: bool,
}

impl<'a> Arena<'a> {
    /// An arena in ordinary memory.
    pub(crate) fn new(scratch: &'a mut [u8]) -> Self {
        Self {
            size: scratch.len(),
            free: scratch,
            in_vtcm: false,
        }
    }

    pub(crate) fn in_vtcm(vtcm: &'a mut [u8]) -> Self {
        Self {
            in_vtcm: true,
            ..Self::new(vtcm)
        }
    }

    /// Bytes left, after aligning for a tile.
    pub(crate) fn remaining(&self) -> usize {
        self.free.len().saturating_sub(self.padding(ALIGN))
    }

    /// Fails unless `bytes` more, aligned for a tile, can be taken.
    pub(crate) fn require(&self, bytes: usize) -> Result<(), Error> {
        self.check(bytes.saturating_add(self.padding(ALIGN)))
    }

    /// Skips to where a tile could start.
    pub(crate) fn align(&mut self) {
        let padding = self.padding(ALIGN).min(self.free.len());
        self.free = &mut mem::take(&mut self.free)[padding..];
    }

    /// Takes `count` aligned elements.
    pub(crate) fn take<T: Pod>(&mut self, count: usize) -> Result<&'a mut [T], Error> {
        if count == 0 {
            return Ok(&mut []);
        }
        let padding = self.padding(align_of::<T>());
        let end = count.saturating_mul(size_of::<T>()).saturating_add(padding);
        self.check(end)?;
        let (taken, free) = mem::take(&mut self.free).split_at_mut(end);
        self.free = free;
        Ok(bytemuck::cast_slice_mut(&mut taken[padding..]))
    }

    /// Takes `N` buffers of `count` elements each.
    pub(crate) fn take_each<T: Pod, const N: usize>(
        &mut self,
        count: usize,
    ) -> Result<[&'a mut [T]; N], Error> {
        let mut all = self.take::<T>(count.saturating_mul(N))?;
        Ok(core::array::from_fn(|_| {
            all.split_off_mut(..count).unwrap_or_default()
        }))
    }

    /// Lends what is left. It is free again when the loan ends.
    pub(crate) fn lend(&mut self) -> Arena<'_> {
        Arena {
            free: self.free,
            ..*self
        }
    }

    /// The bytes that are left.
    pub(crate) fn rest(&mut self) -> &mut [u8] {
        self.free
    }

    fn padding(&self, align: usize) -> usize {
        self.free.as_ptr().addr().wrapping_neg() % align
    }

    fn check(&self, bytes: usize) -> Result<(), Error> {
        if bytes <= self.free.len() {
            return Ok(());
        }
        let found = self.size;
        let needed = bytes.saturating_add(found - self.free.len());
        Err(if self.in_vtcm {
            Error::Vtcm { needed, found }
        } else {
            Error::Scratch { needed, found }
        })
    }
}
