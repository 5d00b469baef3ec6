//! Carries out, for a library built for silicon, the instructions that QEMU lacks.
//!
//! `cargo xtask opcode` replaces each such instruction by a trap that ends here, with a [`Call`]
//! naming the registers that the compiler chose.

#![no_std]
#![cfg_attr(target_arch = "hexagon", allow(unsafe_code))]
#![cfg_attr(target_arch = "hexagon", feature(asm_experimental_arch))]

#[cfg(target_arch = "hexagon")]
mod execute;
#[cfg(target_arch = "hexagon")]
mod services;

use bytemuck::{Pod, Zeroable};
use hvx_hmx_sys::Vector;
use hvx_hmx_sys::raw::Register;

/// The imports that the instruction model must hear of. Each has a wrapper here, `opcode_NAME`.
pub const WRAPPED_IMPORTS: [&str; 5] = [
    "HAP_mmap",
    "compute_resource_attr_get_vtcm_ptr_v2",
    "compute_resource_hmx_lock",
    "compute_resource_hmx_unlock",
    "qurt_thread_create",
];

/// What passes between one thread's registers and the instruction model. `gp` points to it.
#[derive(Zeroable)]
#[repr(C)]
pub struct Frame {
    /// The scalar registers before the packet.
    pub scalars: [u32; 32],
    /// The vector registers before the packet.
    pub vectors: [Vector; 32],
    /// The predicate registers before the packet.
    pub predicates: [Vector; 4],
    /// What goes into each vector register afterwards.
    pub vector_results: [Vector; 32],
    /// What goes into each predicate register, as bytes of 0 or 255.
    pub predicate_results: [Vector; 4],
    /// A qfloat has more bits than its register, so it lives here.
    pub qfloats: [Register; 32],
    /// Whether a qfloat instruction was the last to write each register.
    pub holds_qfloat: [bool; 32],
    /// What goes into a scalar register.
    pub scalar_result: u32,
}

/// One instruction, or HMX's pair of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    /// An index into `hvx_hmx_sys::raw::OPERATIONS`, or see [`Call::FIRST_UNIT`].
    pub operation: u32,
    /// In the order of the text, with a pair's low register first.
    pub sources: [Operand; 4],
    /// Likewise.
    pub results: [Operand; 2],
}

impl Call {
    /// The number of the first of `hvx_hmx_sys::raw::PACKETS`, which are for HMX and DMA.
    pub const FIRST_UNIT: u32 = 1 << 16;
}

/// One register. All zeros is no operand.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    /// One of the constants below.
    pub kind: u8,
    /// Its number.
    pub register: u8,
    /// See [`Operand::LOADED`].
    pub offset: i16,
}

impl Operand {
    /// A vector register with plain bits.
    pub const VECTOR: u8 = 1;
    /// A vector register read or written as qfloat.
    pub const QFLOAT: u8 = 2;
    /// A vector that the same packet loads, from `offset` vectors past a scalar register.
    pub const LOADED: u8 = 3;
    /// A vector predicate.
    pub const PREDICATE: u8 = 4;
    /// A scalar register.
    pub const SCALAR: u8 = 5;
}
