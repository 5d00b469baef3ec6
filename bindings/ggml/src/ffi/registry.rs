//! The plug-in's entry point, and the callbacks of its devices. All that they hand out lasts as long
//! as the process, as ggml expects.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use heterovdiff_device::Backend;

use super::sys::*;
use super::{Node, backend, buffer, c_string, host, logged};
use crate::engine::{self, Engine};
use crate::lower;
use crate::storage::Format;

/// ggml's struct, and what its callbacks need after it.
#[repr(C)]
struct Registry {
    raw: ggml_backend_reg,
    devices: Vec<ggml_backend_dev_t>,
}

/// Likewise.
#[repr(C)]
struct Device {
    raw: ggml_backend_device,
    name: CString,
    description: CString,
    engine: &'static Engine,
    plain: ggml_backend_buffer_type_t,
    /// The type for tiles, and the null that ends the list.
    extra: [ggml_backend_buffer_type_t; 2],
}

/// What ggml calls when it loads the library. Null refuses the host.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> ggml_backend_reg_t {
    static REGISTRY: OnceLock<AtomicPtr<ggml_backend_reg>> = OnceLock::new();
    let register = || {
        let engines = logged(|| host::check().and_then(|()| Engine::offered()));
        AtomicPtr::new(engines.map_or(ptr::null_mut(), new_registry))
    };
    REGISTRY.get_or_init(register).load(Ordering::Relaxed)
}

fn new_registry(engines: Vec<Engine>) -> ggml_backend_reg_t {
    let raw = ggml_backend_reg {
        api_version: GGML_BACKEND_API_VERSION.cast_signed(),
        iface: ggml_backend_reg_i {
            get_name: Some(registry_name),
            get_device_count: Some(device_count),
            get_device: Some(device_at),
            get_proc_address: Some(extension),
        },
        ..Default::default()
    };
    let devices = Vec::new();
    let registry = Box::into_raw(Box::new(Registry { raw, devices }));
    let devices = engines
        .leak()
        .iter()
        .map(|engine| new_device(registry.cast(), engine));
    // SAFETY: nothing else has the new box yet.
    unsafe { (*registry).devices = devices.collect() };
    registry.cast()
}

extern "C" fn registry_name(_: ggml_backend_reg_t) -> *const c_char {
    c"HeteroVDiff".as_ptr()
}

unsafe extern "C" fn device_count(raw: ggml_backend_reg_t) -> usize {
    // SAFETY: `new_registry` made it.
    unsafe { &*raw.cast::<Registry>() }.devices.len()
}

unsafe extern "C" fn device_at(raw: ggml_backend_reg_t, number: usize) -> ggml_backend_dev_t {
    // SAFETY: `new_registry` made it.
    let devices = &unsafe { &*raw.cast::<Registry>() }.devices;
    devices.get(number).copied().unwrap_or_default()
}

unsafe extern "C" fn extension(_: ggml_backend_reg_t, name: *const c_char) -> *mut c_void {
    // SAFETY: it is a string that lasts for the call.
    if unsafe { CStr::from_ptr(name) } == c"ggml_backend_dev_get_extra_bufts" {
        return extra_types as *mut c_void;
    }
    ptr::null_mut()
}

fn new_device(registry: ggml_backend_reg_t, engine: &'static Engine) -> ggml_backend_dev_t {
    let iface = ggml_backend_device_i {
        get_name: Some(name),
        get_description: Some(description),
        get_memory: Some(memory),
        get_type: Some(class),
        get_props: Some(properties),
        init_backend: Some(open),
        get_buffer_type: Some(plain_type),
        supports_op: Some(supports),
        supports_buft: Some(owns),
        ..Default::default()
    };
    let device = Box::into_raw(Box::new(Device {
        raw: ggml_backend_device {
            iface,
            reg: registry,
            ..Default::default()
        },
        name: c_string(&engine.name()),
        description: c_string(&engine.description),
        engine,
        plain: ptr::null_mut(),
        extra: [ptr::null_mut(); 2],
    }));
    let types = [Format::Plain, Format::Tiles]
        .map(|format| buffer::new_type(device.cast(), engine, format));
    // SAFETY: nothing else has the new box yet.
    unsafe { [(*device).plain, (*device).extra[0]] = types };
    device.cast()
}

/// # Safety
/// `raw` must be from [`new_device`].
const unsafe fn device(raw: ggml_backend_dev_t) -> &'static Device {
    // SAFETY: it is never freed or changed.
    unsafe { &*raw.cast() }
}

unsafe extern "C" fn name(raw: ggml_backend_dev_t) -> *const c_char {
    // SAFETY: `new_device` made it.
    unsafe { device(raw) }.name.as_ptr()
}

unsafe extern "C" fn description(raw: ggml_backend_dev_t) -> *const c_char {
    // SAFETY: `new_device` made it.
    unsafe { device(raw) }.description.as_ptr()
}

unsafe extern "C" fn memory(_: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml gives both places.
    unsafe { [*free, *total] = engine::memory() };
}

/// llama.cpp spreads a model over all GPUs, and takes an integrated one only if there is no other.
/// So by default it uses the NPU alone, or else the GPU.
unsafe extern "C" fn class(raw: ggml_backend_dev_t) -> ggml_backend_dev_type {
    // SAFETY: `new_device` made it.
    match unsafe { device(raw) }.engine.backend {
        Backend::Gpu => GGML_BACKEND_DEVICE_TYPE_IGPU,
        _ => GGML_BACKEND_DEVICE_TYPE_GPU,
    }
}

unsafe extern "C" fn properties(raw: ggml_backend_dev_t, properties: *mut ggml_backend_dev_props) {
    // SAFETY: `new_device` made it, and ggml gives the place.
    unsafe {
        let [memory_free, memory_total] = engine::memory();
        *properties = ggml_backend_dev_props {
            memory_free,
            memory_total,
            name: name(raw),
            description: description(raw),
            type_: class(raw),
            ..Default::default()
        };
    }
}

unsafe extern "C" fn open(raw: ggml_backend_dev_t, _: *const c_char) -> ggml_backend_t {
    // SAFETY: `new_device` made it.
    backend::new(raw, unsafe { device(raw) }.engine)
}

unsafe extern "C" fn plain_type(raw: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    // SAFETY: `new_device` made it.
    unsafe { device(raw) }.plain
}

unsafe extern "C" fn extra_types(raw: ggml_backend_dev_t) -> *const ggml_backend_buffer_type_t {
    // SAFETY: `new_device` made it.
    unsafe { device(raw) }.extra.as_ptr()
}

unsafe extern "C" fn supports(_: ggml_backend_dev_t, node: *const ggml_tensor) -> bool {
    // SAFETY: the tensor lasts for the call.
    logged(|| Ok(lower::supports(unsafe { Node::new(node) }))).unwrap_or(false)
}

unsafe extern "C" fn owns(
    raw: ggml_backend_dev_t,
    buffer_type: ggml_backend_buffer_type_t,
) -> bool {
    // SAFETY: every buffer type starts with ggml's struct.
    unsafe { (*buffer_type).device == raw }
}
