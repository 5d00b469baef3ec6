//! The C interface of [`hexagon_ops`]. Its header is `include/heterovdiff_kernels.h`.
//!
//! For Hexagon it is built as a static library that links into any skel. For other targets it is a
//! Rust library that runs the same kernels on the instruction model, and a C library that depends
//! on it exports the same functions.
//!
//! # Safety
//!
//! Every function has one contract. A pointer is null, or valid for the bytes that go with it until
//! the call returns; and no other thread writes those bytes meanwhile, or reads what the call
//! writes. All else is checked: null, misaligned, short and overlapping buffers give a [`Status`].

#![no_std]
#![allow(unsafe_code, clippy::missing_safety_doc)]

#[cfg(not(target_arch = "hexagon"))]
extern crate std;

mod attention;
mod buffers;
mod elementwise;
mod gemm;
mod npu;
mod operation;
mod precision;
mod program;
mod status;
mod tensor;

pub use self::{
    attention::*, buffers::*, elementwise::*, gemm::*, npu::*, operation::*, precision::*,
    program::*, status::*, tensor::*,
};

/// Nothing can unwind on the DSP. Arguments are checked first, so only a DMA fault or a bug in the
/// kernels leads here.
#[cfg(target_arch = "hexagon")]
#[panic_handler]
fn stop(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
