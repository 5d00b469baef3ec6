//! Descriptors mapped into this process.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::{
    fs::{MemfdFlags, SealFlags},
    io::Errno,
    ioctl::{Opcode, Setter, opcode},
};

use super::{Allocator, Backing, Kind};
use crate::{Error, Result};

/// The one after standard input, output and error.
const FIRST_ORDINARY_FD: i32 = 3;

// From Linux's `include/uapi/linux/dma-buf.h`.
const DMA_BUF_IOCTL_SYNC: Opcode = opcode::write::<u64>(b'b', 0);
pub(super) const SYNC_READ: u64 = 1;
pub(super) const SYNC_WRITE: u64 = 2;
pub(super) const SYNC_END: u64 = 4;

const _: () = assert!(DMA_BUF_IOCTL_SYNC == 0x4008_6200);

impl Kind {
    /// What a descriptor from elsewhere is.
    pub(crate) fn of(fd: &OwnedFd) -> Result<Self> {
        // From Linux's `include/uapi/linux/magic.h`.
        const DMA_BUF_MAGIC: u32 = u32::from_be_bytes(*b"DMAB");
        if rustix::fs::fstatfs(fd).is_ok_and(|system| system.f_type as u32 == DMA_BUF_MAGIC) {
            Ok(Self::DmaBuf)
        } else if rustix::fs::fcntl_get_seals(fd).is_ok() {
            Ok(Self::Host)
        } else {
            let neither = "the descriptor is neither a DMA-BUF nor a memfd";
            Err(Error::Invalid(neither.into()))
        }
    }
}

/// Starts or ends CPU access to a DMA-BUF. Other memory is coherent.
pub(super) fn sync(backing: &dyn Backing, flags: u64) -> Result<()> {
    let (Kind::DmaBuf, Some(fd)) = (backing.kind(), backing.fd()) else {
        return Ok(());
    };
    loop {
        // SAFETY: this request reads one `u64` of flags and writes nothing.
        match unsafe { rustix::ioctl::ioctl(fd, Setter::<DMA_BUF_IOCTL_SYNC, u64>::new(flags)) } {
            Err(Errno::INTR | Errno::AGAIN) => {}
            // ION buffers of old kernels lack the request; FastRPC keeps their caches right.
            Ok(()) | Err(Errno::NOTTY) => return Ok(()),
            Err(errno) => return Err(Error::system("synchronise a DMA-BUF", errno)),
        }
    }
}

/// Allocates sealed memfds, which any Linux has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memfd;

impl Allocator for Memfd {
    fn allocate(&self, name: &str, capacity: usize) -> Result<Box<dyn Backing>> {
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let fd = rustix::fs::memfd_create(format!("heterovdiff-{name}"), flags)?;
            // In a process that has closed its standard error, a message would land in the pages.
            let fd = rustix::io::fcntl_dupfd_cloexec(fd, FIRST_ORDINARY_FD)?;
            rustix::fs::ftruncate(&fd, capacity as u64)?;
            // No holder of the descriptor can now cut the pages from under another's mapping.
            rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
            Ok(fd)
        };
        let fd = create().map_err(|errno: Errno| {
            let limit = match errno {
                Errno::FBIG => ", which count as a file for `ulimit -f`",
                _ => "",
            };
            Error::system(format!("allocate {capacity} shared bytes{limit}"), errno)
        })?;
        Ok(Box::new(Mapping::new(fd, Kind::Host)?))
    }
}

/// The whole of a descriptor, mapped shared.
pub(super) struct Mapping {
    map: MmapRaw,
    file: File,
    kind: Kind,
}

impl Mapping {
    pub(super) fn new(fd: OwnedFd, kind: Kind) -> Result<Self> {
        let mut file = File::from(fd);
        let len = match kind {
            // A seek would move the position of every other holder of the descriptor.
            Kind::Host => file.metadata().map(|metadata| metadata.len()),
            // A DMA-BUF tells its size only to a seek.
            Kind::DmaBuf => file.seek(SeekFrom::End(0)),
        };
        let map = len
            .and_then(|len| MmapOptions::new().len(len as usize).map_raw(&file))
            .map_err(|cause| Error::system("map a shared region", cause))?;
        Ok(Self { map, file, kind })
    }
}

// SAFETY: `mmap` returns whole initialised pages, which stay mapped until `map` is dropped.
unsafe impl Backing for Mapping {
    fn address(&self) -> NonNull<u8> {
        NonNull::new(self.map.as_mut_ptr()).expect("`mmap` never maps address zero")
    }

    fn capacity(&self) -> usize {
        self.map.len()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }

    fn kind(&self) -> Kind {
        self.kind
    }
}
