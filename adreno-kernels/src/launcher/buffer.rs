//! Device buffers.

use std::sync::{Arc, OnceLock};
use std::{ffi::c_void, ops::Range, ptr};

use bytemuck::Pod;
use heterovdiff_layout::program::Binding;
use opencl3::types::CL_BLOCKING;
use opencl3::{command_queue as queue, event, memory as cl};

use super::Launcher;
use super::error::{During, Result, ensure};
use super::handle::Handle;

/// An OpenCL buffer. Clones are handles to the same memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// An image over it, made when a kernel first wants one; `None` if the driver refused.
    pub(super) image: Arc<OnceLock<Option<Handle>>>,
    handle: Arc<Handle>,
    pub(super) context: usize,
    /// The `cl_mem` that owns the memory, and the bytes of it that this one covers.
    place: (usize, Range<usize>),
    pub(super) read_only: bool,
}

impl Buffer {
    /// Uses the caller's `cl_mem`, and holds a reference of its own to it.
    ///
    /// # Safety
    /// `memory` must be a valid buffer or sub-buffer.
    ///
    /// # Errors
    /// If it is null or the driver refuses.
    pub unsafe fn from_raw(memory: *mut c_void) -> Result<Self> {
        ensure(!memory.is_null(), "the buffer is null")?;
        super::device::name_android_libraries();
        // SAFETY: the caller vouches for `memory`, and the new reference is handed on.
        unsafe {
            cl::retain_mem_object(memory).during("retain a buffer")?;
            Self::new(Handle::new(memory, Handle::MEMORY))
        }
    }

    fn new(handle: Handle) -> Result<Self> {
        let info = |name| cl::get_mem_object_info(handle.raw(), name).during("describe a buffer");
        let (offset, bytes) = (
            info(cl::CL_MEM_OFFSET)?.to_size(),
            info(cl::CL_MEM_SIZE)?.to_size(),
        );
        let parent = info(cl::CL_MEM_ASSOCIATED_MEMOBJECT)?.to_ptr() as usize;
        let owner = if parent == 0 {
            handle.raw().addr()
        } else {
            parent
        };
        Ok(Self {
            context: info(cl::CL_MEM_CONTEXT)?.to_ptr() as usize,
            place: (owner, offset..offset + bytes),
            read_only: info(cl::CL_MEM_FLAGS)?.to_ulong() & cl::CL_MEM_READ_ONLY != 0,
            image: Arc::default(),
            handle: Arc::new(handle),
        })
    }

    /// The `cl_mem`.
    #[must_use]
    pub fn raw(&self) -> *mut c_void {
        self.handle.raw()
    }

    /// The size.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.place.1.len()
    }

    /// What [`Program::check_run`](heterovdiff_layout::program::Program::check_run) needs to know
    /// of it.
    #[must_use]
    pub fn binding(&self) -> Binding {
        let (owner, bytes) = &self.place;
        Binding::new(*owner as u64, bytes.start, bytes.len(), !self.read_only)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let ((owner, own), (other_owner, other)) = (&self.place, &other.place);
        owner == other_owner && own.start < other.end && other.start < own.end
    }
}

impl Launcher {
    /// A buffer of `bytes` unspecified bytes.
    ///
    /// # Errors
    /// If the device has no room.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        // SAFETY: no host pointer is passed.
        unsafe { self.create(cl::CL_MEM_READ_WRITE, bytes, ptr::null_mut()) }
    }

    /// A buffer with a copy of `values`.
    ///
    /// # Errors
    /// If the device has no room.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.buffer(size_of_val(values))?;
        self.write(&buffer, values)?;
        Ok(buffer)
    }

    /// Copies `values` to the start of `buffer`.
    ///
    /// # Errors
    /// If they do not fit, or the device is lost.
    pub fn write<T: Pod>(&self, buffer: &Buffer, values: &[T]) -> Result<()> {
        self.write_at(buffer, 0, values)
    }

    /// [`write`](Self::write), from byte `offset` of the buffer on.
    ///
    /// # Errors
    /// As for that.
    pub fn write_at<T: Pod>(&self, buffer: &Buffer, offset: usize, values: &[T]) -> Result<()> {
        self.check_not_frozen()?;
        let (bytes, source) = (size_of_val(values), values.as_ptr().cast());
        // SAFETY: the call blocks, so `values` outlives it; the driver checks the buffer's bounds.
        let event = unsafe {
            queue::enqueue_write_buffer(
                self.queue.raw(),
                buffer.raw(),
                CL_BLOCKING,
                offset,
                bytes,
                source,
                0,
                ptr::null(),
            )
        };
        self.complete(event, "write a buffer")
    }

    /// Copies the start of `buffer` to `values`.
    ///
    /// # Errors
    /// If the buffer is shorter, or the device is lost.
    pub fn read<T: Pod>(&self, buffer: &Buffer, values: &mut [T]) -> Result<()> {
        self.read_at(buffer, 0, values)
    }

    /// [`read`](Self::read), from byte `offset` of the buffer on.
    ///
    /// # Errors
    /// As for that.
    pub fn read_at<T: Pod>(&self, buffer: &Buffer, offset: usize, values: &mut [T]) -> Result<()> {
        self.check_not_frozen()?;
        let (bytes, target) = (size_of_val(values), values.as_mut_ptr().cast());
        // SAFETY: as in `write`, and any bytes are a valid `T`.
        let event = unsafe {
            queue::enqueue_read_buffer(
                self.queue.raw(),
                buffer.raw(),
                CL_BLOCKING,
                offset,
                bytes,
                target,
                0,
                ptr::null(),
            )
        };
        self.complete(event, "read a buffer")
    }

    /// A copy of all of `buffer`.
    ///
    /// # Errors
    /// If the device is lost.
    pub fn download<T: Pod>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); buffer.bytes() / size_of::<T>()];
        self.read(buffer, &mut values)?;
        Ok(values)
    }

    /// # Safety
    /// `host` must be what `flags` and `bytes` say, for as long as they say.
    pub(super) unsafe fn create(
        &self,
        flags: u64,
        bytes: usize,
        host: *mut c_void,
    ) -> Result<Buffer> {
        self.check_not_frozen()?;
        let most = self.device.buffer_bytes;
        ensure(
            (1..=most).contains(&bytes),
            format_args!("a buffer of {bytes} bytes is needed, and the device allows 1 to {most}"),
        )?;
        // SAFETY: the caller vouches for `host`, and the new reference is handed on.
        Buffer::new(unsafe {
            let memory = cl::create_buffer(self.context.raw(), flags, bytes, host);
            Handle::new(memory.during("create a buffer")?, Handle::MEMORY)
        })
    }

    /// Takes the event that an `enqueue` call has just returned.
    pub(super) fn event(event: Result<*mut c_void, i32>, action: &'static str) -> Result<Handle> {
        // SAFETY: every caller passes an event that it has no other use for.
        Ok(unsafe { Handle::new(event.during(action)?, Handle::EVENT) })
    }

    /// Waits for the command that an `enqueue` call has just returned.
    pub(super) fn complete(
        &self,
        event: Result<*mut c_void, i32>,
        action: &'static str,
    ) -> Result<()> {
        let event = Self::event(event, action)?;
        let status = event::get_event_info(event.raw(), event::CL_EVENT_COMMAND_EXECUTION_STATUS);
        match status.during(action)?.to_int() {
            event::CL_COMPLETE => Ok(()),
            _ => self.wait_for(vec![event.into()], action),
        }
    }
}
