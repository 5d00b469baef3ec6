//! The host's regions: those that it has mapped whole, and those of which the library maps pieces.

use core::ops::Range;

use heapless::{LinearMap, Vec};
use hexagon_sdk_sys::{AEE_EBADPARM, AEE_ENOMEMORY};
use spin::mutex::SpinMutex;

use crate::linux;

const MAX_REGIONS: usize = 2048;

pub static REGIONS: SpinMutex<Regions> = SpinMutex::new(Regions {
    limit: 0,
    offered: LinearMap::new(),
    mappings: Vec::new(),
});

/// Gives `visit` the addresses of each part of the host's memory that is mapped.
pub fn each_mapping(visit: impl Fn(Range<usize>)) {
    for one in &REGIONS.lock().mappings {
        visit(one.address..one.address + one.bytes);
    }
}

pub struct Regions {
    /// The most bytes that can be mapped at once.
    pub limit: usize,
    /// Our descriptor, and the length.
    offered: LinearMap<i32, (i32, usize), MAX_REGIONS>,
    mappings: Vec<Mapping, MAX_REGIONS>,
}

struct Mapping {
    region: i32,
    address: usize,
    bytes: usize,
    holders: usize,
}

impl Regions {
    pub fn share(&mut self, region: i32, file: Option<i32>, bytes: usize) -> Result<(), u32> {
        let file = file.filter(|_| self.is_new(region)).ok_or(AEE_EBADPARM)?;
        self.map(region, file, 0, bytes).ok_or(AEE_ENOMEMORY)?;
        Ok(())
    }

    /// Takes `file` if it succeeds.
    pub fn offer(&mut self, region: i32, file: &mut Option<i32>, bytes: usize) -> Result<(), u32> {
        let kept = file.filter(|_| self.is_new(region)).ok_or(AEE_EBADPARM)?;
        self.offered
            .insert(region, (kept, bytes))
            .map_err(|_| AEE_ENOMEMORY)?;
        *file = None;
        Ok(())
    }

    pub fn unshare(&mut self, region: i32) -> Result<(), u32> {
        let mapped = self.position(region);
        let is_held = mapped.is_some_and(|index| self.mappings[index].holders > 0);
        assert!(
            !is_held,
            "the host unmapped a region that the library holds"
        );
        match self.offered.remove(&region) {
            Some((file, _)) => linux::close(file),
            None => self.unmap(mapped.ok_or(AEE_EBADPARM)?),
        }
        Ok(())
    }

    pub fn get(&mut self, region: i32) -> Option<usize> {
        let index = self.position(region)?;
        (!self.offered.contains_key(&region)).then(|| self.hold(index))
    }

    pub fn put(&mut self, region: i32) {
        let mapping = self.mappings.iter_mut().find(|one| one.region == region);
        let held = mapping.filter(|one| one.holders > 0);
        held.expect("only a region that was got is put").holders -= 1;
    }

    /// With `reuses`, a region that has a piece already gets that again, wherever it lies.
    pub fn map_piece(
        &mut self,
        region: i32,
        offset: usize,
        bytes: usize,
        reuses: bool,
    ) -> Option<usize> {
        let is_inside = |&&(_, len): &&(_, usize)| offset + bytes <= len.next_multiple_of(4096);
        let &(file, _) = self.offered.get(&region).filter(is_inside)?;
        let index = match self.position(region).filter(|_| reuses) {
            Some(index) => index,
            None => self.map(region, file, offset, bytes)?,
        };
        Some(self.hold(index))
    }

    pub fn unmap_piece(&mut self, address: usize, bytes: usize) {
        let is_meant = |one: &Mapping| (one.address, one.bytes) == (address, bytes);
        let index = self.mappings.iter().position(is_meant);
        let index = index.expect("only a whole piece is unmapped");
        self.mappings[index].holders -= 1;
        if self.mappings[index].holders == 0 {
            self.unmap(index);
        }
    }

    pub fn is_any_held(&self) -> bool {
        self.mappings.iter().any(|one| one.holders > 0)
    }

    fn is_new(&self, region: i32) -> bool {
        self.position(region).is_none() && !self.offered.contains_key(&region)
    }

    fn position(&self, region: i32) -> Option<usize> {
        self.mappings.iter().position(|one| one.region == region)
    }

    fn hold(&mut self, index: usize) -> usize {
        self.mappings[index].holders += 1;
        self.mappings[index].address
    }

    /// The index of a new mapping that nobody holds yet.
    fn map(&mut self, region: i32, file: i32, offset: usize, bytes: usize) -> Option<usize> {
        let mapped: usize = self.mappings.iter().map(|one| one.bytes).sum();
        if bytes > self.limit - mapped || self.mappings.is_full() {
            return None;
        }
        let address = linux::map_from(offset, bytes, Some(file)).ok()? as usize;
        self.mappings.extend([Mapping {
            region,
            address,
            bytes,
            holders: 0,
        }]);
        Some(self.mappings.len() - 1)
    }

    fn unmap(&mut self, index: usize) {
        let Mapping { address, bytes, .. } = self.mappings.swap_remove(index);
        // SAFETY: the library has given the mapping back.
        unsafe { linux::unmap(address as *mut u8, bytes) };
    }
}
