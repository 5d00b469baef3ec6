//! Owned OpenCL objects.

use std::ffi::c_void;

use opencl3::{command_queue, context::context, event, kernel, memory, program};

type Release = unsafe fn(*mut c_void) -> Result<(), i32>;

/// One reference to an OpenCL object. opencl3's own wrappers panic if a release fails, as it may once
/// the device is lost.
#[derive(Debug)]
pub(super) struct Handle {
    raw: *mut c_void,
    release: Release,
}

// SAFETY: OpenCL objects may be used from any thread. The exception, setting a kernel's arguments,
// happens only behind `&mut Launcher`.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    pub const CONTEXT: Release = context::release_context;
    pub const QUEUE: Release = command_queue::release_command_queue;
    pub const MEMORY: Release = memory::release_mem_object;
    pub const PROGRAM: Release = program::release_program;
    pub const KERNEL: Release = kernel::release_kernel;
    pub const EVENT: Release = event::release_event;

    /// # Safety
    /// `raw` must be an object of the kind that `release` takes, and its reference becomes this one's.
    pub const unsafe fn new(raw: *mut c_void, release: Release) -> Self {
        Self { raw, release }
    }

    pub const fn raw(&self) -> *mut c_void {
        self.raw
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: `new` was given this reference, and nothing can use it after the drop.
        let _ = unsafe { (self.release)(self.raw) };
    }
}
