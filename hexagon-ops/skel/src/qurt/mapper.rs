//! The DSP's own mappings of regions that the host has offered, and its data cache.

use core::ffi::c_int;
use core::ops::Range;
use core::ptr::{self, NonNull};

use hexagon_sdk_sys::*;

use super::imports::{granted, import};
use crate::{Failure, Mapper};

pub(super) struct Hap;

// SAFETY: `HAP_mmap` pins the pages until `HAP_munmap`, and the host leaves them alone during a call.
unsafe impl Mapper for Hap {
    fn map(&mut self, region: i32, bytes: Range<usize>) -> Option<NonNull<u8>> {
        let map = import!(HAP_mmap).ok()?;
        let (offset, len) = (bytes.start.try_into().ok()?, bytes.len().try_into().ok()?);
        let access = (HAP_PROT_READ | HAP_PROT_WRITE) as c_int;
        // SAFETY: the system chooses an unused address.
        let address = unsafe { map(ptr::null_mut(), len, access, 0, region, offset) };
        NonNull::new(address.cast()).filter(|address| address.addr().get() != usize::MAX)
    }

    unsafe fn unmap(&mut self, bytes: NonNull<[u8]>) {
        if let Ok(unmap) = import!(HAP_munmap) {
            // SAFETY: the caller is done with the bytes.
            unsafe { unmap(bytes.as_ptr().cast(), bytes.len() as c_int) };
        }
    }

    fn clean(&mut self, bytes: Option<NonNull<[u8]>>) -> Result<(), Failure> {
        let clean = import!(qurt_mem_cache_clean)?;
        let (address, len, operation) = match bytes {
            Some(bytes) => (
                bytes.addr().get(),
                bytes.len(),
                QURT_MEM_CACHE_FLUSH_INVALIDATE,
            ),
            None => (0, 0, QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL),
        };
        // SAFETY: neither operation loses data.
        let status = unsafe { clean(address as u32, len as u32, operation, QURT_MEM_DCACHE) };
        // Working runtimes all ignore the status for the whole cache, so it may not be 0.
        bytes.map_or(Ok(()), |_| granted("cache upkeep", status))
    }
}
