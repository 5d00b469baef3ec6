//! FastRPC's heap, whose buffers are DMA-BUFs that the GPU can import too.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;

use hexagon_sdk_sys::{RPCMEM_DEFAULT_FLAGS, RPCMEM_HEAP_ID_SYSTEM};

use super::library::Library;
use crate::memory::{Allocator, Backing, Kind};
use crate::{Error, Result};

pub(super) struct Heap(Library);

impl Heap {
    pub(super) fn new(library: Library) -> Self {
        if let Some(init) = library.rpcmem_init {
            // SAFETY: the call takes nothing. Only old libraries need it.
            unsafe { init() };
        }
        Self(library)
    }
}

impl Allocator for Heap {
    fn allocate(&self, name: &str, capacity: usize) -> Result<Box<dyn Backing>> {
        let (library, heap) = (self.0, RPCMEM_HEAP_ID_SYSTEM as i32);
        let refused = |kind| {
            Error::system(
                format!("allocate {capacity} bytes of FastRPC's heap for the {name}"),
                io::Error::from(kind),
            )
        };
        // SAFETY: neither call takes a pointer.
        let address = unsafe {
            match (library.rpcmem_alloc2, capacity.try_into()) {
                (Some(allocate), _) => allocate(heap, RPCMEM_DEFAULT_FLAGS, capacity),
                (None, Ok(size)) => (library.rpcmem_alloc)(heap, RPCMEM_DEFAULT_FLAGS, size),
                (None, Err(_)) => std::ptr::null_mut(),
            }
        };
        let start =
            NonNull::new(address.cast()).ok_or_else(|| refused(io::ErrorKind::OutOfMemory))?;
        // SAFETY: the address is one of this heap's.
        let fd = unsafe { (library.rpcmem_to_fd)(address) };
        let buffer = Buffer {
            library,
            start,
            capacity,
            fd,
        };
        if buffer.fd < 0 || !start.addr().get().is_multiple_of(4096) {
            return Err(refused(io::ErrorKind::Unsupported));
        }
        Ok(Box::new(buffer))
    }
}

struct Buffer {
    library: Library,
    start: NonNull<u8>,
    capacity: usize,
    fd: RawFd,
}

// SAFETY: the pages belong to no thread, and FastRPC's heap has its own lock.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

// SAFETY: the system heap maps whole zeroed pages, which stay until `rpcmem_free`.
unsafe impl Backing for Buffer {
    fn address(&self) -> NonNull<u8> {
        self.start
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open until `rpcmem_free`.
        Some(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }

    fn kind(&self) -> Kind {
        // The stand-in's heap is made of memfds, and only those have seals.
        match self.fd().map(rustix::fs::fcntl_get_seals) {
            Some(Ok(_)) => Kind::Host,
            _ => Kind::DmaBuf,
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the address is one of this heap's, and nothing refers to it any more.
        unsafe { (self.library.rpcmem_free)(self.start.as_ptr().cast()) };
    }
}
