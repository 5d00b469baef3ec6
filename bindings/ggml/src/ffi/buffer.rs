//! The callbacks of buffer types and of their buffers.

use std::ffi::{CString, c_char, c_void};
use std::{ptr, slice};

use heterovdiff_device::program::Matrix;

use super::sys::*;
use super::{Node, c_string, logged};
use crate::Result;
use crate::engine::Engine;
use crate::storage::{self, Format, Storage};

/// The address that ggml is given for the start of every buffer. It must not be null.
pub(super) const BASE: usize = 4096;

/// ggml starts another buffer at this size, so that the NPU maps each one whole.
const BUFFER_BYTES: usize = 256 << 20;

/// Its address tells our buffer types from others, whose contexts are not ours to read.
static MARK: u8 = 0;

/// ggml's struct, and what its callbacks need after it.
#[repr(C)]
struct BufferType {
    raw: ggml_backend_buffer_type,
    name: CString,
    engine: &'static Engine,
    format: Format,
}

/// A buffer type, which lasts as long as the process.
pub(super) fn new_type(
    device: ggml_backend_dev_t,
    engine: &'static Engine,
    format: Format,
) -> ggml_backend_buffer_type_t {
    let iface = ggml_backend_buffer_type_i {
        get_name: Some(name),
        alloc_buffer: Some(allocate),
        get_alignment: Some(alignment),
        get_max_size: Some(largest),
        get_alloc_size: (format == Format::Tiles).then_some(tiled_size),
        ..Default::default()
    };
    let context = ptr::from_ref(&MARK).cast_mut().cast();
    let suffix = if format == Format::Tiles { "-INT8" } else { "" };
    let buffer_type = BufferType {
        raw: ggml_backend_buffer_type {
            iface,
            device,
            context,
        },
        name: c_string(&(engine.name() + suffix)),
        engine,
        format,
    };
    Box::into_raw(Box::new(buffer_type)).cast()
}

pub(super) fn format_of(buffer: &ggml_backend_buffer) -> Option<Format> {
    // SAFETY: a buffer's type outlives it, and only a `BufferType` has the mark.
    unsafe {
        let is_ours = ptr::addr_eq((*buffer.buft).context, &MARK);
        is_ours.then(|| (*buffer.buft.cast::<BufferType>()).format)
    }
}

pub(super) fn storage_of(buffer: &ggml_backend_buffer) -> Option<&Storage> {
    format_of(buffer)?;
    // SAFETY: a tensor's buffer of our type is from `allocate`, or is ggml's empty one, with no context.
    unsafe { buffer.context.cast::<Storage>().as_ref() }
}

unsafe extern "C" fn name(raw: ggml_backend_buffer_type_t) -> *const c_char {
    // SAFETY: `new_type` made it.
    unsafe { &*raw.cast::<BufferType>() }.name.as_ptr()
}

extern "C" fn alignment(_: ggml_backend_buffer_type_t) -> usize {
    Matrix::ALIGN
}

extern "C" fn largest(_: ggml_backend_buffer_type_t) -> usize {
    BUFFER_BYTES
}

unsafe extern "C" fn tiled_size(
    _: ggml_backend_buffer_type_t,
    tensor: *const ggml_tensor,
) -> usize {
    // SAFETY: the tensor lasts for the call.
    storage::tiled_size(unsafe { Node::new(tensor) })
}

unsafe extern "C" fn allocate(
    raw: ggml_backend_buffer_type_t,
    bytes: usize,
) -> ggml_backend_buffer_t {
    // SAFETY: `new_type` made it.
    let BufferType { engine, format, .. } = unsafe { &*raw.cast() };
    let Ok(storage) = logged(|| Storage::new(engine.device()?, *format, bytes)) else {
        return ptr::null_mut();
    };
    let iface = ggml_backend_buffer_i {
        free_buffer: Some(free),
        get_base: Some(base),
        init_tensor: Some(add),
        memset_tensor: Some(fill),
        set_tensor: Some(write),
        get_tensor: Some(read),
        clear: Some(clear),
        ..Default::default()
    };
    // SAFETY: it only stores its arguments. `free` takes the box back.
    unsafe { ggml_backend_buffer_init(raw, iface, Box::into_raw(Box::new(storage)).cast(), bytes) }
}

unsafe extern "C" fn free(buffer: ggml_backend_buffer_t) {
    // SAFETY: `allocate` made the box, and ggml frees a buffer once.
    drop(unsafe { Box::from_raw((*buffer).context.cast::<Storage>()) });
}

extern "C" fn base(_: ggml_backend_buffer_t) -> *mut c_void {
    ptr::without_provenance_mut(BASE)
}

/// Does `work` on the storage of a buffer from `allocate`. A failure spoils it.
unsafe fn with_storage(
    buffer: ggml_backend_buffer_t,
    work: impl FnOnce(&Storage) -> Result<()>,
) -> bool {
    // SAFETY: `allocate` gave it this context.
    let storage = unsafe { &*(*buffer).context.cast::<Storage>() };
    logged(|| work(storage))
        .inspect_err(|error| storage.spoil(error))
        .is_ok()
}

unsafe extern "C" fn add(buffer: ggml_backend_buffer_t, tensor: *mut ggml_tensor) -> ggml_status {
    // SAFETY: both last for the call.
    if unsafe { with_storage(buffer, |storage| storage.add(Node::new(tensor))) } {
        GGML_STATUS_SUCCESS
    } else {
        GGML_STATUS_ALLOC_FAILED
    }
}

unsafe extern "C" fn fill(
    buffer: ggml_backend_buffer_t,
    tensor: *mut ggml_tensor,
    byte: u8,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the bytes last for the call.
    unsafe {
        write(
            buffer,
            tensor,
            vec![byte; bytes].as_ptr().cast(),
            offset,
            bytes,
        )
    };
}

unsafe extern "C" fn write(
    buffer: ggml_backend_buffer_t,
    tensor: *mut ggml_tensor,
    data: *const c_void,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: all last for the call, and `data` has so many bytes, which are never none.
    unsafe {
        let data = slice::from_raw_parts(data.cast(), bytes);
        with_storage(buffer, |storage| {
            storage.write(Node::new(tensor), offset, data)
        });
    }
}

unsafe extern "C" fn read(
    buffer: ggml_backend_buffer_t,
    tensor: *const ggml_tensor,
    data: *mut c_void,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: as for `write`. The bytes are set first, since they may never have been. These are
    // NaN in every float type, so a read that fails cannot pass for a result.
    unsafe {
        data.write_bytes(0xff, bytes);
        let data = slice::from_raw_parts_mut(data.cast(), bytes);
        with_storage(buffer, |storage| {
            storage.read(Node::new(tensor), offset, data)
        });
    }
}

unsafe extern "C" fn clear(buffer: ggml_backend_buffer_t, byte: u8) {
    // SAFETY: it lasts for the call.
    unsafe { with_storage(buffer, |storage| storage.clear(byte)) };
}
