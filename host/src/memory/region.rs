//! A shared buffer, and the guards through which it is used.

#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    os::fd::{BorrowedFd, OwnedFd},
    ptr::NonNull,
    slice,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use heterovdiff_layout::REGION_ALIGN;
use serde::{Deserialize, Serialize};

use super::mapping::{self, Mapping};
use crate::{Error, Result};

/// What a region's pages are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// Ordinary coherent memory, such as a memfd.
    Host,
    /// A cached DMA-BUF. CPU access is bracketed by `DMA_BUF_IOCTL_SYNC`.
    DmaBuf,
}

/// The pages behind a [`Region`]. Dropping it frees them.
///
/// # Safety
/// `address` must stay the same, be aligned to 4096, and be valid for reads and writes of
/// `capacity` initialised bytes until the drop. Nothing may write them except through the region.
pub unsafe trait Backing: Send + Sync {
    /// Where the pages are mapped.
    fn address(&self) -> NonNull<u8>;
    /// Bytes mapped.
    fn capacity(&self) -> usize;
    /// A descriptor whose offset 0 is `address`, if the pages have one.
    fn fd(&self) -> Option<BorrowedFd<'_>>;
    /// What the pages are.
    fn kind(&self) -> Kind;
}

/// A source of shared pages: [`Memfd`](crate::Memfd) on any Linux, FastRPC's heap on a phone.
pub trait Allocator: Send + Sync {
    /// At least `capacity` zeroed bytes. `name` is for the system's accounting.
    ///
    /// # Errors
    /// If the system refuses.
    fn allocate(&self, name: &str, capacity: usize) -> Result<Box<dyn Backing>>;
}

pub(super) struct Shared {
    pub(super) backing: Arc<dyn Backing>,
    bytes: usize,
    lock: RwLock<()>,
}

/// A buffer that every engine can map. Clones are handles to the same pages.
#[derive(Clone)]
pub struct Region(pub(super) Arc<Shared>);

impl Region {
    /// Spare bytes that [`new`](Self::new) leaves after a region, since Adreno reads past the end.
    pub const PADDING: usize = REGION_ALIGN;

    /// Allocates `bytes` zeroed bytes.
    ///
    /// # Errors
    /// If `bytes` is zero or the allocator refuses.
    pub fn new(allocator: &dyn Allocator, name: &str, bytes: usize) -> Result<Self> {
        let capacity = bytes
            .checked_next_multiple_of(REGION_ALIGN)
            .and_then(|whole| whole.checked_add(Self::PADDING))
            .ok_or_else(|| Error::Invalid(format!("a region cannot have {bytes} bytes")))?;
        Self::from_backing(allocator.allocate(name, capacity)?, bytes)
    }

    /// Uses the first `bytes` of pages that the caller brings.
    ///
    /// # Errors
    /// If `bytes` is zero or more than the pages hold.
    pub fn from_backing(backing: Box<dyn Backing>, bytes: usize) -> Result<Self> {
        let capacity = backing.capacity();
        if !(1..=capacity).contains(&bytes) {
            return Err(Error::Invalid(format!(
                "a region of {bytes} bytes cannot lie in a buffer of {capacity}"
            )));
        }
        let (backing, lock) = (backing.into(), RwLock::default());
        Ok(Self(Arc::new(Shared {
            backing,
            bytes,
            lock,
        })))
    }

    /// Maps a memfd or DMA-BUF from elsewhere, of which the first `bytes` are the region. The
    /// guards do not reach other processes: those must take turns by their own means.
    ///
    /// # Errors
    /// If it cannot be mapped or is too short.
    pub fn from_fd(fd: OwnedFd, kind: Kind, bytes: usize) -> Result<Self> {
        Self::from_backing(Box::new(Mapping::new(fd, kind)?), bytes)
    }

    /// The length.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// The length with the padding after it.
    #[must_use]
    pub fn capacity(&self) -> usize {
        self.0.backing.capacity()
    }

    /// The first byte, for a driver. Hold [`lend`](Self::lend)'s guard while a device writes.
    #[must_use]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.backing.address().as_ptr()
    }

    /// The descriptor of the pages, if they have one.
    #[must_use]
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.backing.fd()
    }

    /// What the pages are.
    #[must_use]
    pub fn kind(&self) -> Kind {
        self.0.backing.kind()
    }

    /// Reads on the CPU, after waiting for any writer.
    ///
    /// # Errors
    /// If the caches cannot be synchronised.
    pub fn read(&self) -> Result<ReadGuard<'_>> {
        let _lock = self.0.lock.read().unwrap_or_else(PoisonError::into_inner);
        let access = CpuAccess::begin(self, mapping::SYNC_READ)?;
        Ok(ReadGuard { access, _lock })
    }

    /// Reads and writes on the CPU, after waiting for every other guard.
    ///
    /// # Errors
    /// If the caches cannot be synchronised.
    pub fn write(&self) -> Result<WriteGuard<'_>> {
        let _lock = self.lend();
        let access = CpuAccess::begin(self, mapping::SYNC_READ | mapping::SYNC_WRITE)?;
        Ok(WriteGuard { access, _lock })
    }

    /// Keeps the CPU's guards away while a device writes.
    pub fn lend(&self) -> DeviceGuard<'_> {
        let _lock = self.0.lock.write().unwrap_or_else(PoisonError::into_inner);
        DeviceGuard { _lock }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, bytes, address) = (self.kind(), self.bytes(), self.as_ptr());
        write!(f, "Region({kind:?}, {bytes} bytes at {address:p})")
    }
}

/// The bracket that a DMA-BUF needs around CPU access.
struct CpuAccess<'a> {
    region: &'a Region,
    direction: u64,
}

impl<'a> CpuAccess<'a> {
    fn begin(region: &'a Region, direction: u64) -> Result<Self> {
        mapping::sync(&*region.0.backing, direction)?;
        Ok(Self { region, direction })
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: `Backing` vouches for the bytes, and the guard that owns `self` holds the lock.
        unsafe { slice::from_raw_parts(self.region.as_ptr(), self.region.bytes()) }
    }
}

impl Drop for CpuAccess<'_> {
    fn drop(&mut self) {
        // The same request on the same descriptor succeeded in `begin`.
        let _ = mapping::sync(&*self.region.0.backing, self.direction | mapping::SYNC_END);
    }
}

/// A region's bytes, readable by the CPU.
pub struct ReadGuard<'a> {
    access: CpuAccess<'a>,
    _lock: RwLockReadGuard<'a, ()>,
}

impl ReadGuard<'_> {
    /// The region as FP32 values.
    #[must_use]
    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(&self[..self.len() & !3])
    }
}

impl Deref for ReadGuard<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.access.bytes()
    }
}

/// A region's bytes, writable by the CPU.
pub struct WriteGuard<'a> {
    access: CpuAccess<'a>,
    _lock: DeviceGuard<'a>,
}

impl WriteGuard<'_> {
    /// The region as FP32 values.
    pub fn floats_mut(&mut self) -> &mut [f32] {
        let whole = self.len() & !3;
        bytemuck::cast_slice_mut(&mut self[..whole])
    }
}

impl Deref for WriteGuard<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.access.bytes()
    }
}

impl DerefMut for WriteGuard<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        let region = self.access.region;
        // SAFETY: `Backing` vouches for the bytes, and this guard holds the lock exclusively.
        unsafe { slice::from_raw_parts_mut(region.as_ptr(), region.bytes()) }
    }
}

/// Proof that no CPU guard of a region exists.
#[must_use = "the region is lent only while the guard lives"]
pub struct DeviceGuard<'a> {
    _lock: RwLockWriteGuard<'a, ()>,
}
