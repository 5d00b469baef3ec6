//! Bindings to the parts of FastRPC, QuRT and HAP that HeteroVDiff uses.
//!
//! They are made by bindgen from the short headers in `include/`, so no Hexagon SDK is needed, and
//! they are committed, so no libclang is needed. Nothing is linked: each function is a pointer type
//! named `*_fn`, which the host fills with `dlsym` and the DSP with a weak import.

#![no_std]

#[allow(missing_docs, nonstandard_style, unsafe_code)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;

use core::mem::offset_of;

pub use bindings::*;
use static_assertions::const_assert_eq;

/// The `scalars` of the call by which FastRPC opens a library: two buffers in, one handle out.
pub const OPEN_SCALARS: u32 = scalars(0, 2, 0) | 1;
/// The `scalars` of the call by which FastRPC closes a library: one handle in.
pub const CLOSE_SCALARS: u32 = scalars(1, 0, 0) | 1 << 4;

/// The word that tells FastRPC a call's method and how many buffers go each way.
#[must_use]
pub const fn scalars(method: u32, buffers_in: u8, buffers_out: u8) -> u32 {
    (method & 0x1F) << 24 | (buffers_in as u32) << 16 | (buffers_out as u32) << 8
}

/// The status that a call returns when the DSP raises `code`, one of the `AEE_*` constants.
#[must_use]
pub const fn dsp_error(code: u32) -> i32 {
    (DSP_AEE_EOFFSET + code) as i32
}

const_assert_eq!(OPEN_SCALARS, 0x0002_0001);
const_assert_eq!(CLOSE_SCALARS, 0x0100_0010);
const_assert_eq!(size_of::<remote_arg>(), 2 * size_of::<usize>());
const_assert_eq!(size_of::<remote_dsp_capability>(), 12);
const_assert_eq!(size_of::<remote_rpc_control_latency>(), 8);
const_assert_eq!(size_of::<remote_rpc_control_unsigned_module>(), 8);
const_assert_eq!(size_of::<remote_rpc_thread_params>(), 12);
const_assert_eq!(size_of::<remote_rpc_process_clean_params>(), 4);
const_assert_eq!(size_of::<compute_res_attr_t>(), 256);
const_assert_eq!(size_of::<HAP_power_dcvs_v3_payload>(), 80);
const_assert_eq!(offset_of!(HAP_power_dcvs_v3_payload, sleep_disable), 77);
const_assert_eq!(size_of::<HAP_power_hmx_payload_v2>(), 32);
const_assert_eq!(offset_of!(qurt_thread_attr_t, stack_size), 24);

#[cfg(target_arch = "hexagon")]
mod dsp_layouts {
    use super::*;

    const_assert_eq!(size_of::<HAP_power_request_t>(), 120);
    const_assert_eq!(offset_of!(HAP_power_request_t, payload1), 8);
    const_assert_eq!(size_of::<qurt_thread_attr_t>(), 36);
    const_assert_eq!(offset_of!(qurt_thread_attr_t, stack_addr), 28);
}
