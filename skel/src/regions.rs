//! The mapped regions, and the slices that a request borrows from them.

#![allow(unsafe_code)]

use core::ops::Range;
use core::ptr::NonNull;

use bytemuck::Pod;
use heapless::Vec;
use heterovdiff_layout::message::{Map, Span};

use crate::Failure;

const MAX_REGIONS: usize = 256;
/// No request names more spans at once.
const MAX_LOANS: usize = 8;

pub(crate) struct Regions(Vec<(Map, NonNull<u8>), MAX_REGIONS>);

// SAFETY: the pointers are to shared pages, which belong to no thread.
unsafe impl Send for Regions {}

impl Regions {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Adds the region at the address that `locate` finds.
    ///
    /// # Safety
    /// The address must be valid for `map.bytes` bytes until the region is removed.
    pub(crate) unsafe fn add(
        &mut self,
        map: Map,
        locate: impl FnOnce() -> Result<NonNull<u8>, Failure>,
    ) -> Result<(), Failure> {
        if self.position(map.region).is_some() {
            return Err(Failure::Refused("the region is mapped already"));
        }
        if self.0.is_full() {
            return Err(Failure::Refused("256 regions are mapped already"));
        }
        self.0.extend([(map, locate()?)]);
        Ok(())
    }

    pub(crate) fn remove(&mut self, region: i32) -> Result<(), Failure> {
        let position = self.position(region);
        self.0
            .swap_remove(position.ok_or(Failure::Refused("the region is not mapped"))?);
        Ok(())
    }

    /// Removes any one region.
    pub(crate) fn pop(&mut self) -> Option<i32> {
        self.0.pop().map(|(map, _)| map.region)
    }

    pub(crate) fn loans(&mut self) -> Loans<'_> {
        Loans {
            regions: self,
            taken: Vec::new(),
        }
    }

    fn position(&self, region: i32) -> Option<usize> {
        self.0.iter().position(|(map, _)| map.region == region)
    }
}

/// Turns spans into slices, and refuses any that would alias one that is written.
pub(crate) struct Loans<'a> {
    regions: &'a Regions,
    /// Addresses, and whether they are written.
    taken: Vec<(Range<usize>, bool), MAX_LOANS>,
}

impl<'a> Loans<'a> {
    pub(crate) fn read<T: Pod>(
        &mut self,
        name: &'static str,
        span: Span,
    ) -> Result<&'a [T], Failure> {
        // SAFETY: `take` found the elements mapped, aligned and not lent for writing.
        Ok(unsafe { self.take(name, span, false)?.as_ref() })
    }

    pub(crate) fn write<T: Pod>(
        &mut self,
        name: &'static str,
        span: Span,
    ) -> Result<&'a mut [T], Failure> {
        // SAFETY: `take` found the elements mapped, aligned and not lent at all.
        Ok(unsafe { self.take(name, span, true)?.as_mut() })
    }

    fn take<T>(
        &mut self,
        name: &'static str,
        span: Span,
        written: bool,
    ) -> Result<NonNull<[T]>, Failure> {
        let refuse = |fault| Failure::Buffer(name, fault);
        if span.bytes == 0 {
            return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        }
        let position = self.regions.position(span.region);
        let (map, base) = self.regions.0[position.ok_or(refuse("is in no mapped region"))?];
        if span
            .offset
            .checked_add(span.bytes)
            .is_none_or(|end| end > map.bytes)
        {
            return Err(refuse("ends past its region"));
        }
        // SAFETY: the offset lies inside the region.
        let start = unsafe { base.add(span.offset as usize) }.cast::<T>();
        let bytes = span.bytes as usize;
        if !start.is_aligned() || !bytes.is_multiple_of(size_of::<T>()) {
            return Err(refuse("is misaligned or ends inside an element"));
        }
        let wanted = start.addr().get()..start.addr().get() + bytes;
        let clashes = |(other, other_written): &(Range<usize>, bool)| {
            (written || *other_written) && wanted.start < other.end && other.start < wanted.end
        };
        if self.taken.iter().any(clashes) {
            return Err(refuse("overlaps another"));
        }
        self.taken
            .push((wanted, written))
            .map_err(|_| refuse("is one too many"))?;
        Ok(NonNull::slice_from_raw_parts(start, bytes / size_of::<T>()))
    }
}
