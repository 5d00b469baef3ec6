//! The memory that programs read and write.

use std::fmt;
use std::os::fd::OwnedFd;

use crate::memory::{Kind, ReadGuard, Region, WriteGuard};
use crate::program::Binding;
use crate::{Error, Result};

/// Bytes that programs read and write in place. Clones are handles to the same bytes, which are
/// freed after the last.
///
/// A buffer is not tied to the device that made it. One from an NPU serves every engine.
#[derive(Clone)]
pub struct Buffer {
    pub(crate) memory: Memory,
    binding: Binding,
}

#[derive(Clone)]
pub(crate) enum Memory {
    /// Pages that are written only under their guards.
    Allocated(Region),
    /// Pages that their owner may write between runs.
    Imported(Region),
    /// The caller's `cl_mem`.
    #[cfg(feature = "gpu")]
    OpenCl(adreno_kernels::launcher::Buffer),
}

impl Memory {
    /// Its pages, unless it is a `cl_mem`.
    pub(crate) fn region(&self) -> Result<&Region> {
        match self {
            Self::Allocated(region) | Self::Imported(region) => Ok(region),
            #[cfg(feature = "gpu")]
            Self::OpenCl(_) => Err(Self::unmapped()),
        }
    }

    pub(crate) fn unmapped() -> Error {
        Error::Invalid("a `cl_mem` can be reached only through its OpenCL queue".into())
    }
}

impl Buffer {
    pub(crate) fn new(memory: Memory) -> Result<Self> {
        let binding = match &memory {
            Memory::Allocated(region) | Memory::Imported(region) => binding_of(region)?,
            #[cfg(feature = "gpu")]
            Memory::OpenCl(buffer) => buffer.binding(),
        };
        Ok(Self { memory, binding })
    }

    pub(crate) fn import(fd: OwnedFd, bytes: usize) -> Result<Self> {
        let kind = Kind::of(&fd)?;
        Self::new(Memory::Imported(Region::from_fd(fd, kind, bytes)?))
    }

    /// `region` itself. An engine that needs a copy of it makes one only after each write guard.
    #[doc(hidden)]
    pub fn of_guarded(region: &Region) -> Result<Self> {
        Self::new(Memory::Allocated(region.clone()))
    }

    /// `region` itself, which another process may write between runs.
    #[doc(hidden)]
    pub fn of_shared(region: &Region) -> Result<Self> {
        Self::new(Memory::Imported(region.clone()))
    }

    /// The length.
    #[must_use]
    pub const fn bytes(&self) -> usize {
        self.binding.bytes
    }

    /// Reads on the CPU, after waiting for any run or guard that writes it.
    ///
    /// # Errors
    /// If this thread holds its write guard, or it is a `cl_mem`.
    pub fn read(&self) -> Result<ReadGuard<'_>> {
        self.memory.region()?.read()
    }

    /// Reads and writes on the CPU, after waiting for every run and guard that uses it.
    ///
    /// # Errors
    /// If this thread holds one of its guards, or it is a `cl_mem`.
    pub fn write(&self) -> Result<WriteGuard<'_>> {
        self.memory.region()?.write()
    }

    pub(crate) const fn binding(&self) -> Binding {
        self.binding
    }
}

/// Names the memory by its inode, so that two imports of the same pages are known to overlap.
fn binding_of(region: &Region) -> Result<Binding> {
    let Some(fd) = region.fd() else {
        return Ok(Binding::new(
            0,
            region.as_ptr().addr(),
            region.bytes(),
            true,
        ));
    };
    let file = rustix::fs::fstat(fd).map_err(|errno| Error::system("identify a buffer", errno))?;
    let memory = file.st_ino ^ file.st_dev.reverse_bits();
    Ok(Binding::new(memory, 0, region.bytes(), true))
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.bytes())
    }
}
