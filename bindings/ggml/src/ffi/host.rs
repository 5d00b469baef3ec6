//! Refuses a ggml other than the one that the plug-in was built for.
//!
//! ggml compares only an interface number, which stays the same while operations are renumbered and
//! structs grow. Its version too can stay the same across such a change, so both are probed.

use std::ffi::{CStr, c_char};
use std::mem::offset_of;

use super::sys::*;
use crate::{Error, Result};

const VERSION: &str = env!("GGML_VERSION");

pub(super) fn check() -> Result<()> {
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr(ggml_version()) }.to_string_lossy();
    // A build from a checkout with changes adds a suffix.
    let difference = if version.split('-').next() != Some(VERSION) {
        format!("has ggml {version}")
    } else if let Some(name) = moved_field() {
        format!("lays out `{name}` differently")
    } else if let Some(name) = renumbered_operation() {
        format!("numbers {} differently", name.to_string_lossy())
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "this plug-in was built for ggml {VERSION}, and the program {difference}: \
         build it again, with GGML_DIR in the program's own source"
    )))
}

/// The first struct in which the host's accessor reads another place than ours would.
fn moved_field() -> Option<&'static str> {
    // Each word holds its own offset, and there are more than any of the structs has.
    let mut offsets: [usize; 256] = std::array::from_fn(|word| word * size_of::<usize>());
    let any = offsets.as_mut_ptr();
    macro_rules! probe {
        ($accessor:ident, $struct:ident.$field:ident) => {
            // SAFETY: the accessor returns one word of its argument, and follows no pointer.
            if unsafe { $accessor(any.cast()) } as usize != offset_of!($struct, $field) {
                return Some(stringify!($struct));
            }
        };
    }
    probe!(ggml_get_data, ggml_tensor.data);
    probe!(ggml_graph_nodes, ggml_cgraph.nodes);
    probe!(ggml_backend_get_device, ggml_backend.device);
    probe!(ggml_backend_dev_backend_reg, ggml_backend_device.reg);
    probe!(
        ggml_backend_buft_get_device,
        ggml_backend_buffer_type.device
    );
    probe!(ggml_backend_buffer_get_size, ggml_backend_buffer.size);
    None
}

/// The first operation of ours that has another number in the host.
fn renumbered_operation() -> Option<&'static CStr> {
    type Namer = unsafe extern "C" fn(u32) -> *const c_char;
    let operations: [(Namer, u32, &CStr); _] = [
        (ggml_op_name, GGML_OP_ADD, c"ADD"),
        (ggml_op_name, GGML_OP_MUL, c"MUL"),
        (ggml_op_name, GGML_OP_RMS_NORM, c"RMS_NORM"),
        (ggml_op_name, GGML_OP_MUL_MAT, c"MUL_MAT"),
        (ggml_op_name, GGML_OP_CPY, c"CPY"),
        (ggml_op_name, GGML_OP_SET_ROWS, c"SET_ROWS"),
        (ggml_op_name, GGML_OP_ROPE, c"ROPE"),
        (ggml_op_name, GGML_OP_CLAMP, c"CLAMP"),
        (ggml_op_name, GGML_OP_FLASH_ATTN_EXT, c"FLASH_ATTN_EXT"),
        (ggml_op_name, GGML_OP_UNARY, c"UNARY"),
        (ggml_op_name, GGML_OP_GLU, c"GLU"),
        (ggml_unary_op_name, GGML_UNARY_OP_SILU, c"SILU"),
        (ggml_unary_op_name, GGML_UNARY_OP_GELU_ERF, c"GELU_ERF"),
        (ggml_glu_op_name, GGML_GLU_OP_GEGLU_ERF, c"GEGLU_ERF"),
    ];
    let is_renumbered = |&(namer, ours, name): &(Namer, u32, &CStr)| {
        // SAFETY: every ggml has these names, so the search stops inside the host's table.
        let is_named = |&number: &u32| unsafe { CStr::from_ptr(namer(number)) } == name;
        (0..=ours).find(is_named) != Some(ours)
    };
    operations
        .into_iter()
        .find(is_renumbered)
        .map(|(.., name)| name)
}
