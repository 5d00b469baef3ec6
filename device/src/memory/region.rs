//! A shared buffer, and the guards through which it is used.

#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    os::fd::{BorrowedFd, OwnedFd},
    ptr::NonNull,
    slice,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use heterovdiff_layout::REGION_ALIGN;
use serde::{Deserialize, Serialize};

use super::lock::{Access, Busy, Lock, Taken};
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

/// A source of shared pages: [`Memfd`](super::Memfd) on any Linux, FastRPC's heap on a phone.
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
    lock: Lock,
    is_abandoned: AtomicBool,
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
        let (backing, lock) = (backing.into(), Lock::default());
        Ok(Self(Arc::new(Shared {
            backing,
            bytes,
            lock,
            is_abandoned: false.into(),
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
    /// If this thread is that writer, or the caches cannot be synchronised.
    pub fn read(&self) -> Result<ReadGuard<'_>> {
        let _lock = self.take(Access::Read)?;
        let view = CpuView::begin(self, Access::Read)?;
        Ok(ReadGuard { view, _lock })
    }

    /// Reads and writes on the CPU, after waiting for every other guard.
    ///
    /// # Errors
    /// If this thread holds one, or the caches cannot be synchronised.
    pub fn write(&self) -> Result<WriteGuard<'_>> {
        let _lock = self.take(Access::Write)?;
        let view = CpuView::begin(self, Access::Write)?;
        Ok(WriteGuard { view, _lock })
    }

    /// Keeps the CPU's guards away while a device writes.
    ///
    /// # Panics
    /// If this thread holds a guard, for which it would wait for ever.
    pub fn lend(&self) -> DeviceGuard<'_> {
        let _lock = self.0.lock.take(Access::Write).expect(HELD_HERE);
        DeviceGuard { _lock }
    }

    /// Leaves the pages to an engine that was given up on, and may yet wake and write to them. Neither
    /// the CPU nor another engine can use them any more.
    #[doc(hidden)]
    pub fn abandon(&self) {
        self.0.is_abandoned.store(true, Relaxed);
    }

    /// Refuses pages that have been [abandoned](Self::abandon). Ask while holding a guard.
    #[doc(hidden)]
    pub fn check_not_abandoned(&self) -> Result<()> {
        let rule = "the buffer is lost: an engine that did not answer may still write to it";
        Error::unless(!self.0.is_abandoned.load(Relaxed), rule)
    }

    pub(crate) fn try_hold(&self, access: Access) -> Result<Hold<'_>, Busy> {
        let lock = self.0.lock.try_take(access)?;
        Ok(Hold { region: self, lock })
    }

    /// Waits for other threads' guards.
    #[cfg(any(feature = "gpu", feature = "npu"))]
    pub(crate) fn hold(&self, access: Access) -> Result<Hold<'_>> {
        let lock = self.take(access)?;
        Ok(Hold { region: self, lock })
    }

    pub(crate) fn wait_until_free(&self, access: Access, at_most: Duration) {
        self.0.lock.wait_until_free(access, at_most);
    }

    fn take(&self, access: Access) -> Result<Taken<'_>> {
        let taken = self.0.lock.take(access);
        let taken = taken.ok_or_else(|| Error::Invalid(HELD_HERE.into()))?;
        self.check_not_abandoned().map(|()| taken)
    }
}

const HELD_HERE: &str = "this thread still holds another guard of the buffer";

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, bytes, address) = (self.kind(), self.bytes(), self.as_ptr());
        write!(f, "Region({kind:?}, {bytes} bytes at {address:p})")
    }
}

/// A run's guard, which leaves the caches alone unless the CPU asks for the bytes.
pub(crate) struct Hold<'a> {
    region: &'a Region,
    lock: Taken<'a>,
}

impl Hold<'_> {
    pub(crate) fn on_cpu(&mut self) -> Result<CpuView<'_>> {
        CpuView::begin(self.region, self.lock.access)
    }

    /// Writers before this one.
    pub(crate) fn version(&self) -> u64 {
        self.lock.version
    }
}

/// A region's bytes, inside the bracket that a DMA-BUF needs around CPU access. Its maker holds the
/// region's lock for as long as it lives.
pub(crate) struct CpuView<'a> {
    region: &'a Region,
    access: Access,
}

impl<'a> CpuView<'a> {
    fn begin(region: &'a Region, access: Access) -> Result<Self> {
        mapping::sync(&*region.0.backing, direction(access))?;
        Ok(Self { region, access })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: `Backing` vouches for the bytes, and the lock is held.
        unsafe { slice::from_raw_parts(self.region.as_ptr(), self.region.bytes()) }
    }

    pub(crate) fn is_written(&self) -> bool {
        self.access == Access::Write
    }

    /// `None` if it is held only for reading.
    pub(crate) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: `Backing` vouches for the bytes, and a writer holds the lock alone.
        let all =
            || unsafe { slice::from_raw_parts_mut(self.region.as_ptr(), self.region.bytes()) };
        self.is_written().then(all)
    }
}

impl Drop for CpuView<'_> {
    fn drop(&mut self) {
        // The same request on the same descriptor succeeded in `begin`.
        let end = direction(self.access) | mapping::SYNC_END;
        let _ = mapping::sync(&*self.region.0.backing, end);
    }
}

const fn direction(access: Access) -> u64 {
    match access {
        Access::Read => mapping::SYNC_READ,
        Access::Write => mapping::SYNC_READ | mapping::SYNC_WRITE,
    }
}

/// A buffer's bytes, readable by the CPU.
pub struct ReadGuard<'a> {
    view: CpuView<'a>,
    _lock: Taken<'a>,
}

impl ReadGuard<'_> {
    /// The bytes as FP32 values.
    #[must_use]
    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(&self[..self.len() & !3])
    }
}

impl Deref for ReadGuard<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.view.bytes()
    }
}

/// A buffer's bytes, writable by the CPU.
pub struct WriteGuard<'a> {
    view: CpuView<'a>,
    _lock: Taken<'a>,
}

impl WriteGuard<'_> {
    /// The bytes as FP32 values.
    pub fn floats_mut(&mut self) -> &mut [f32] {
        let whole = self.len() & !3;
        bytemuck::cast_slice_mut(&mut self[..whole])
    }
}

impl Deref for WriteGuard<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.view.bytes()
    }
}

impl DerefMut for WriteGuard<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.view.bytes_mut().expect("the view began for writing")
    }
}

/// Proof that no CPU guard of a region exists.
#[must_use = "the region is lent only while the guard lives"]
pub struct DeviceGuard<'a> {
    _lock: Taken<'a>,
}
