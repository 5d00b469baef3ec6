//! A device's buffers, and the CPU's access to them.
//!
//! In Rust a run waits for another thread's guard, whose scope is sure to end. Nothing makes C end a
//! mapping, so here whichever of a run and a mapping comes second is refused.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use heterovdiff_device::{self as device, Error, ReadGuard, WriteGuard, fork::Bound};
use hexagon_ops_c::{Message, Status, check_pointer};

use crate::Device;
use crate::edge::{Call, Result, close, export, invalid};

/// A mapping through which the CPU only reads.
pub const HVD_MAP_READ: u32 = 1;
/// A mapping through which the CPU reads and writes.
pub const HVD_MAP_WRITE: u32 = 2;

/// Bytes that programs read and write in place. It is not tied to the device that made it: one from
/// an NPU serves every device.
pub struct DeviceBuffer(Arc<BufferState>);

struct BufferState {
    buffer: Arc<device::Buffer>,
    users: Mutex<Users>,
}

#[derive(Default)]
struct Users {
    mapping: Option<Mapping>,
    runs: usize,
}

/// A guard that outlives the call which took it.
struct Mapping {
    /// Borrows from the buffer, so it comes first and is dropped first.
    guard: Guard,
    _buffer: Arc<device::Buffer>,
}

enum Guard {
    Read(ReadGuard<'static>),
    Write(WriteGuard<'static>),
}

// SAFETY: a guard holds no lock of the system's. It is tied to its thread only so that the thread
// never waits for itself, and `Users` lets nothing wait for this one.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(buffer: &Arc<device::Buffer>, access: u32) -> Result<Self> {
        // SAFETY: the mapping keeps the buffer alive, at this address, for longer than the guard.
        let borrowed = unsafe { &*Arc::as_ptr(buffer) };
        let guard = match access {
            HVD_MAP_READ => Guard::Read(borrowed.read()?),
            HVD_MAP_WRITE => Guard::Write(borrowed.write()?),
            _ => return Err(invalid("access must be HVD_MAP_READ or HVD_MAP_WRITE")),
        };
        let _buffer = Arc::clone(buffer);
        Ok(Self { guard, _buffer })
    }

    fn address(&mut self) -> *mut c_void {
        match &mut self.guard {
            Guard::Read(bytes) => bytes.as_ptr().cast_mut().cast(),
            Guard::Write(bytes) => bytes.as_mut_ptr().cast(),
        }
    }
}

impl BufferState {
    fn users(&self) -> MutexGuard<'_, Users> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps a buffer alive and unmapped during a run.
pub(crate) struct InRun(Arc<BufferState>);

impl InRun {
    /// `None` if the buffer is mapped.
    pub(crate) fn new(DeviceBuffer(shared): &DeviceBuffer) -> Option<Self> {
        let mut users = shared.users();
        users.mapping.is_none().then(|| {
            users.runs += 1;
            Self(Arc::clone(shared))
        })
    }

    pub(crate) fn buffer(&self) -> &device::Buffer {
        &self.0.buffer
    }
}

impl Drop for InRun {
    fn drop(&mut self) {
        self.0.users().runs -= 1;
    }
}

/// The body of a function that makes a buffer.
///
/// # Safety
/// The crate's contract.
unsafe fn make_buffer(
    device: *const Device,
    buffer: *mut *mut DeviceBuffer,
    message: *mut Message,
    make: impl FnOnce(&device::Device) -> Result<device::Buffer>,
) -> Status {
    let work = |call: Call| {
        call.open("buffer", buffer, || {
            let buffer = Arc::new(make(&call.handle("device", device)?.device)?);
            let users = Mutex::default();
            let state = Arc::new(BufferState { buffer, users });
            Ok(Bound::new(DeviceBuffer(state)))
        })
    };
    // SAFETY: the caller's promise.
    unsafe { export(message, work) }
}

/// A buffer of `bytes` zeros, aligned to 4096.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_allocate(
    device: *const Device,
    bytes: usize,
    buffer: *mut *mut DeviceBuffer,
    message: *mut Message,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe { make_buffer(device, buffer, message, |on| Ok(on.allocate(bytes)?)) }
}

/// A buffer that is the first `bytes` of a DMA-BUF or a memfd, with no copy. `fd` is duplicated. A
/// real NPU takes only DMA-BUFs.
///
/// The memory's other users must leave it alone during a run, and must never shorten it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_import_fd(
    device: *const Device,
    fd: i32,
    bytes: usize,
    buffer: *mut *mut DeviceBuffer,
    message: *mut Message,
) -> Status {
    let make = |on: &device::Device| {
        if fd < 0 {
            return Err(invalid("fd is negative"));
        }
        // SAFETY: it is not -1, and only the system looks at it: a closed one gives an error.
        let own = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
        let own = own.map_err(|cause| Error::system("duplicate a descriptor", cause))?;
        Ok(on.import(own, bytes)?)
    };
    // SAFETY: the crate's contract.
    unsafe { make_buffer(device, buffer, message, make) }
}

/// A buffer that is your `cl_mem`, in the context of the device's `cl_queue`. The library retains it.
/// It cannot be mapped here: read and write it through the queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_import_cl_mem(
    device: *const Device,
    memory: *mut c_void,
    buffer: *mut *mut DeviceBuffer,
    message: *mut Message,
) -> Status {
    let make = |on: &device::Device| {
        check_pointer("memory", memory)?;
        // SAFETY: a `cl_mem` that is not null is valid, by the contract.
        Ok(unsafe { on.import_cl_mem(memory) }?)
    };
    // SAFETY: the crate's contract.
    unsafe { make_buffer(device, buffer, message, make) }
}

/// Begins the CPU's `access`, `HVD_MAP_READ` or `HVD_MAP_WRITE`, and gives the first byte in `data`.
/// Nothing is copied, and the address is valid until the buffer is unmapped or closed. For a DMA-BUF,
/// this call and `hvd_device_buffer_unmap` are the bracket of `DMA_BUF_IOCTL_SYNC`.
///
/// It never waits: a buffer that is mapped already, or is in a run, gives `HVD_INVALID`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_buffer_map(
    buffer: *mut DeviceBuffer,
    access: u32,
    data: *mut *mut c_void,
    message: *mut Message,
) -> Status {
    let work = |call: Call| {
        call.answer("data", data, ptr::null_mut())?;
        let DeviceBuffer(shared) = call.handle("buffer", buffer)?;
        let mut users = shared.users();
        if users.mapping.is_some() {
            return Err(invalid("the buffer is mapped already"));
        } else if users.runs > 0 {
            return Err(invalid("the buffer is in a run"));
        }
        let mapping = users.mapping.insert(Mapping::new(&shared.buffer, access)?);
        call.answer("data", data, mapping.address())
    };
    // SAFETY: the crate's contract.
    unsafe { export(message, work) }
}

/// Ends the CPU's access, from any thread. Null, and a buffer that is not mapped, are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_buffer_unmap(buffer: *mut DeviceBuffer) {
    let work = |call: Call| {
        call.handle("buffer", buffer)?.0.users().mapping = None;
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { export(ptr::null_mut(), work) };
}

/// Null is ignored. A mapped buffer is unmapped first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_buffer_close(buffer: *mut DeviceBuffer) {
    // SAFETY: the crate's contract.
    unsafe { close(buffer) }
}
