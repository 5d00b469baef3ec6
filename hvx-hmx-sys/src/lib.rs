//! Typed Hexagon HVX, HMX and DMA instructions, on silicon or modelled.
//!
//! A kernel written over this crate has one source and three backends:
//!
//! | Built for | Integer HVX | Float HVX, HMX, DMA |
//! |---|---|---|
//! | Hexagon | real | real |
//! | Hexagon, feature `qemu` | real | [`model`] |
//! | Hexagon without HVX, or any host | [`model`] | [`model`] |
//!
//! Only instructions that V73 to V81 all have are offered. Vector loads and stores are ordinary
//! reads and writes of a [`Vector`].
//!
//! ```
//! use hvx_hmx_sys::{Vector, hvx};
//!
//! let product = hvx::vqf16_vmpy_vhfvhf(Vector::splat_hf(1.5), Vector::splat_hf(4.0));
//! assert_eq!(hvx::vhf_equals_vqf16(product), Vector::splat_hf(6.0));
//! ```

#![no_std]
#![allow(unsafe_code)]
#![cfg_attr(
    target_feature = "hvx",
    allow(internal_features),
    feature(
        abi_unadjusted,
        asm_experimental_arch,
        core_intrinsics,
        f16,
        link_llvm_intrinsics,
        macro_metavar_expr_concat,
        repr_simd,
        simd_ffi,
        stdarch_hexagon
    )
)]

#[cfg(not(target_arch = "hexagon"))]
extern crate std;

pub mod check;
pub mod count;
mod dma;
mod hmx;
pub mod hvx;
pub mod model;
#[doc(hidden)]
pub mod raw;
#[cfg(target_feature = "hvx")]
mod silicon;
mod units;
mod vector;

pub use dma::{Descriptor, Dma, Transfer, clean, prefetch};
pub use hmx::integer::{Convert, NarrowTile, Weights, WideTile};
pub use hmx::{Bias, Hmx, Tile};
pub use units::fence;
pub use vector::{Pair, Pred, Vector};

cfg_select! {
    all(target_feature = "hvx", not(feature = "qemu")) => {
        pub use silicon::qfloat::{Qf16, Qf32, Qf32Pair};
    }
    _ => {
        pub use model::qfloat::{Qf16, Qf32, Qf32Pair};
    }
}
