//! The mapped regions, and the slices that a request borrows from them.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use bytemuck::Pod;
use heapless::Vec;
use heterovdiff_layout::message::{Map, Span};
use hexagon_ops::Ledger;
use hvx_hmx_sys::model;

use crate::Failure;

const MAX_REGIONS: usize = 256;
/// No request names more spans at once.
const MAX_LOANS: usize = 8;
const OVERLAPS: &str = "overlaps another";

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

    /// Tells the instruction model that the cache holds no line of any region.
    pub(crate) fn declare_clean(&self) {
        for (map, start) in &self.0 {
            let start = start.addr().get();
            model::declare_clean(start..start + map.bytes as usize);
        }
    }

    pub(crate) fn loans(&mut self) -> RegionLoans<'_> {
        RegionLoans {
            regions: self,
            ledger: Ledger::default(),
        }
    }

    fn position(&self, region: i32) -> Option<usize> {
        self.0.iter().position(|(map, _)| map.region == region)
    }
}

/// Turns spans into slices, and refuses any that would alias one that is written.
pub(crate) struct RegionLoans<'a> {
    regions: &'a Regions,
    ledger: Ledger<MAX_LOANS>,
}

impl<'a> RegionLoans<'a> {
    pub(crate) fn read<T: Pod>(
        &mut self,
        name: &'static str,
        span: Span,
    ) -> Result<&'a [T], Failure> {
        let slice = self.locate(name, span)?;
        // SAFETY: it is mapped and aligned, and reachable only here while the regions are borrowed.
        unsafe { self.ledger.read(name, slice) }.map_err(|_| Failure::Buffer(name, OVERLAPS))
    }

    pub(crate) fn write<T: Pod>(
        &mut self,
        name: &'static str,
        span: Span,
    ) -> Result<&'a mut [T], Failure> {
        let slice = self.locate(name, span)?;
        // SAFETY: as above, and every region is writable.
        unsafe { self.ledger.write(name, slice) }.map_err(|_| Failure::Buffer(name, OVERLAPS))
    }

    fn locate<T>(&self, name: &'static str, span: Span) -> Result<NonNull<[T]>, Failure> {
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
        Ok(NonNull::slice_from_raw_parts(start, bytes / size_of::<T>()))
    }
}
