//! Working on the caller's own OpenCL queue and buffers.

#![allow(unsafe_code)]

use std::ffi::c_void;

use adreno_kernels::launcher::{self, Launcher};

use super::Gpu;
use crate::buffer::Memory;
use crate::{Backend, Buffer, Device, Error, Options, Result};

impl Device {
    /// Opens the GPU on the caller's in-order `cl_command_queue`, with its context and device, and
    /// holds references of its own to them. A run follows what is queued already.
    ///
    /// # Safety
    /// `queue` must be a valid queue of the system's OpenCL library.
    ///
    /// # Errors
    /// If it is null or out of order, or its device cannot run the kernels correctly.
    pub unsafe fn on_cl_queue(queue: *mut c_void, options: &Options) -> Result<Self> {
        super::first_use::claim()?;
        // SAFETY: the caller vouches for the queue.
        let launcher = options
            .gpu
            .with_cache(unsafe { Launcher::on_queue(queue) }?);
        Gpu::start(launcher, &options.gpu).map(Self::from)
    }

    /// A buffer that is the caller's `cl_mem`, in the context of [`on_cl_queue`](Self::on_cl_queue).
    /// It holds a reference of its own, and has no guards: read and write it through the queue.
    ///
    /// # Safety
    /// `memory` must be a valid buffer or sub-buffer.
    ///
    /// # Errors
    /// If it is null, or this device is not a GPU.
    pub unsafe fn import_cl_mem(&self, memory: *mut c_void) -> Result<Buffer> {
        if self.backend() != Backend::Gpu {
            return Err(Error::Invalid("only a GPU takes a `cl_mem`".into()));
        }
        // SAFETY: the caller vouches for the buffer.
        Buffer::new(Memory::OpenCl(unsafe {
            launcher::Buffer::from_raw(memory)
        }?))
    }
}
