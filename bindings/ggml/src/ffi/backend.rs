//! The callbacks of a back end, which is ggml's word for one stream of graphs on a device.

use std::ffi::c_char;
use std::ptr;

use super::sys::*;
use super::{Graph, Level, log, logged};
use crate::engine::Engine;
use crate::lower;
use crate::runner::Runner;

/// Tells our back ends from others. ggml only reads it.
static GUID: ggml_guid = *b"HeteroVDiff.ggml";

/// ggml's struct, and what its callbacks need after it.
#[repr(C)]
struct Backend {
    raw: ggml_backend,
    runner: Runner,
}

/// Null if the device does not open.
pub(super) fn new(device: ggml_backend_dev_t, engine: &Engine) -> ggml_backend_t {
    let Ok(runner) = logged(|| Ok(Runner::new(engine.device()?.clone()))) else {
        return ptr::null_mut();
    };
    let raw = ggml_backend {
        guid: ptr::from_ref(&GUID).cast_mut(),
        iface: ggml_backend_i {
            get_name: Some(name),
            free: Some(free),
            graph_compute: Some(compute),
            ..Default::default()
        },
        device,
        ..Default::default()
    };
    Box::into_raw(Box::new(Backend { raw, runner })).cast()
}

unsafe extern "C" fn name(raw: ggml_backend_t) -> *const c_char {
    // SAFETY: `new` gave it a device, which lasts as long as the process.
    unsafe { ggml_backend_dev_name((*raw).device) }
}

unsafe extern "C" fn free(raw: ggml_backend_t) {
    // SAFETY: `new` made the box, and ggml frees a back end once.
    let backend = unsafe { Box::from_raw(raw.cast::<Backend>()) };
    if let Some(summary) = backend.runner.summary() {
        log(Level::Info, summary);
    }
}

unsafe extern "C" fn compute(raw: ggml_backend_t, graph: *mut ggml_cgraph) -> ggml_status {
    // SAFETY: `new` made the back end, which one thread uses at a time. The graph lasts for the call.
    let (runner, graph) = unsafe { (&mut (*raw.cast::<Backend>()).runner, Graph::new(&*graph)) };
    logged(|| lower::compute(&graph, runner)).map_or(GGML_STATUS_FAILED, |()| GGML_STATUS_SUCCESS)
}
