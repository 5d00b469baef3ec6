//! FastRPC's heap, made of memfds.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

use hexagon_sdk_sys::*;
use memmap2::MmapRaw;
use rustix::fs::MemfdFlags;

use crate::lock;

static BUFFERS: Mutex<BTreeMap<usize, (MmapRaw, OwnedFd)>> = Mutex::new(BTreeMap::new());

const _: rpcmem_alloc2_fn = Some(rpcmem_alloc2);
const _: rpcmem_alloc_fn = Some(rpcmem_alloc);
const _: rpcmem_to_fd_fn = Some(rpcmem_to_fd);
const _: rpcmem_free_fn = Some(rpcmem_free);

fn allocate(heap: c_int, flags: u32, size: usize) -> Option<*mut c_void> {
    if (heap as u32, flags) != (RPCMEM_HEAP_ID_SYSTEM, RPCMEM_DEFAULT_FLAGS) {
        return None;
    }
    let file = rustix::fs::memfd_create("heterovdiff-rpcmem", MemfdFlags::CLOEXEC).ok()?;
    rustix::fs::ftruncate(&file, size as u64).ok()?;
    let map = MmapRaw::map_raw(&file).ok()?;
    let address = map.as_mut_ptr();
    lock(&BUFFERS).insert(address.addr(), (map, file));
    Some(address.cast())
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_alloc2(heap: c_int, flags: u32, size: usize) -> *mut c_void {
    allocate(heap, flags, size).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_alloc(heap: c_int, flags: u32, size: c_int) -> *mut c_void {
    // Not through `rpcmem_alloc2`: a test renames that symbol, to play an old FastRPC.
    let address = size.try_into().map(|size| allocate(heap, flags, size));
    address.ok().flatten().unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_to_fd(address: *mut c_void) -> c_int {
    lock(&BUFFERS)
        .get(&address.addr())
        .map_or(-1, |(_, file)| file.as_raw_fd())
}

#[unsafe(no_mangle)]
extern "C" fn rpcmem_free(address: *mut c_void) {
    lock(&BUFFERS).remove(&address.addr());
}
