//! A device that runs programs.

use std::ffi::{CString, c_char, c_void};
use std::mem::offset_of;

use heterovdiff_device::{self as device, Backend, fork::Bound, program::Precision};
use hexagon_ops_c::{
    Failure, Growing, Message, Status, element_code, precision_code, precision_of,
};
use static_assertions::assert_eq_size;

use crate::GpuOptions;
use crate::edge::{Call, Result, close, export, invalid, peek};

/// An open engine. The runs of its programs take turns.
pub struct Device {
    pub(crate) device: device::Device,
    description: CString,
}

/// How a device is opened.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DeviceOptions {
    /// `sizeof(hvd_device_options)`.
    pub size: usize,
    /// For "gpu". Null for the defaults.
    pub gpu: *const GpuOptions,
    /// For "gpu": null, or your in-order `cl_command_queue`, which then chooses the context and the
    /// device. The library retains it. A run follows what is queued already.
    pub cl_queue: *mut c_void,
    /// For an NPU: an `HVD_PRECISION_` constant, or zero for `HVD_PRECISION_INT16`.
    pub npu_precision: u32,
}

assert_eq_size!(DeviceOptions, [usize; 4]);

impl Growing for DeviceOptions {
    const FIRST_BYTES: usize = offset_of!(Self, npu_precision);
}

impl Device {
    fn new(device: device::Device) -> Bound<Self> {
        Bound::new(Self {
            description: CString::new(device.describe()).unwrap_or_default(),
            device,
        })
    }
}

/// What a field `npu_precision` asks for.
pub(crate) fn precision_or_default(code: u32) -> Result<Precision> {
    match code {
        0 => Ok(Precision::default()),
        _ => Ok(precision_of("npu_precision", code)?),
    }
}

fn open(call: Call, name: *const c_char, given: *const DeviceOptions) -> Result<device::Device> {
    let backend: Backend = call.text(name).ok_or(Failure::Null("name"))?.parse()?;
    if given.is_null() {
        return Ok(device::Device::open(backend)?);
    }
    let given = call.loans().growing("options", given)?;
    let mut options = device::Options::default();
    options.gpu = GpuOptions::read(call, given.gpu)?;
    options.npu_precision = precision_or_default(given.npu_precision)?;
    if given.cl_queue.is_null() {
        Ok(device::Device::open_with(backend, &options)?)
    } else if backend == Backend::Gpu {
        // SAFETY: a queue that is not null is valid, by the contract.
        Ok(unsafe { device::Device::on_cl_queue(given.cl_queue, &options) }?)
    } else {
        Err(invalid("only the device `gpu` takes a `cl_queue`"))
    }
}

/// Opens the device of this `name`, and never another in its place. `options` may be null.
///
/// "fastrpc" is the real NPU. "qemu" and "model" emulate it. "gpu" is an OpenCL device, and "cpu"
/// works in FP32. Gives `HVD_UNAVAILABLE` if the machine lacks it.
///
/// The first two put the DSP library's folder first in `DSP_LIBRARY_PATH` and `ADSP_LIBRARY_PATH`. If
/// another thread may be using the environment, do that yourself beforehand.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_open(
    name: *const c_char,
    options: *const DeviceOptions,
    device: *mut *mut Device,
    message: *mut Message,
) -> Status {
    let make = |call| open(call, name, options).map(Device::new);
    // SAFETY: the crate's contract.
    unsafe { export(message, |call| call.open("device", device, || make(call))) }
}

/// Gives another handle to the same device, whose programs run at `precision`, an `HVD_PRECISION_`
/// constant. Programs that are prepared already keep theirs, and buffers serve both. Only an NPU
/// heeds it. Close each handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_with_npu_precision(
    device: *const Device,
    precision: u32,
    other: *mut *mut Device,
    message: *mut Message,
) -> Status {
    let make = |call: Call| {
        let device = &call.handle("device", device)?.device;
        let precision = precision_of("precision", precision)?;
        Ok(Device::new(device.with_npu_precision(precision)?))
    };
    // SAFETY: the crate's contract.
    unsafe { export(message, |call| call.open("other", other, || make(call))) }
}

/// The precision that its programs really get. That is `HVD_PRECISION_F16`, whatever was asked, on a
/// chip that fails the integer known answer. Null, and a device that is no NPU, give zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_npu_precision(device: *const Device) -> u32 {
    // SAFETY: the crate's contract.
    let device = unsafe { peek(device) };
    let precision = device.and_then(|device| device.device.npu_precision());
    precision.map_or(0, precision_code)
}

/// The device in one line, which says so if it is an emulator. The text lasts until the device is
/// closed. Null gives an empty one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_describe(device: *const Device) -> *const c_char {
    // SAFETY: the crate's contract.
    let device = unsafe { peek(device) };
    device.map_or(c"", |device| &device.description).as_ptr()
}

/// The type in which a key-value cache loses nothing here: `HVD_F32` on "cpu", else `HVD_F16`. Null
/// gives zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_cache_element(device: *const Device) -> u32 {
    // SAFETY: the crate's contract.
    let device = unsafe { peek(device) };
    device.map_or(0, |device| element_code(device.device.cache_element()))
}

/// Gives up the NPU's VTCM, HMX and clocks now, and not only once it has been idle for a while. The
/// next run takes them again; buffers and prepared programs stay as they are. It waits for a run
/// that has begun, and does nothing on other engines.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_release_hardware(
    device: *const Device,
    message: *mut Message,
) -> Status {
    let work = |call: Call| Ok(call.handle("device", device)?.device.release_hardware()?);
    // SAFETY: the crate's contract.
    unsafe { export(message, work) }
}

/// Null is ignored. Its buffers and prepared programs stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_device_close(device: *mut Device) {
    // SAFETY: the crate's contract.
    unsafe { close(device) }
}
