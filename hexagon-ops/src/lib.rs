//! FlashAttention, GEMM and their companions for Hexagon's HVX and HMX units.
//!
//! The caller owns all memory, VTCM and threads, and lends them through an [`Npu`]. Nothing here
//! allocates. On other targets than Hexagon, the same code runs on the instruction model of
//! [`hvx_hmx_sys`].
//!
//! | Module | Kernel |
//! |---|---|
//! | [`program`] | Whole programs: any list of GEMMs, attention and row operations, fused |
//! | [`attention`] | FlashAttention |
//! | [`gemm`] | FP16 activations times INT8 weights, with a bias and an adapter |
//! | [`exp2`], [`cast`], [`dequant`] | Element-wise kernels |
//! | [`convert`] | Between row-major matrices and tiles |
//! | [`block`] | Whole transformer blocks |
//! | [`decoder`] | The video decoder |

#![no_std]

mod activation;
mod area;
mod arena;
pub mod attention;
pub mod block;
pub mod cast;
pub mod convert;
pub mod decoder;
pub mod dequant;
mod error;
pub mod exp2;
mod fault;
pub mod gemm;
mod grid;
mod groups;
mod jobs;
mod lanes;
mod lead;
mod ledger;
mod map;
mod norm;
mod npu;
mod parameter;
mod pipeline;
mod precision;
#[doc(hidden)]
pub mod probe;
pub mod program;
mod row_set;
mod rows;
mod tiled;
mod workers;

pub use error::{Error, Operation};
pub use grid::{Grid, GridMut};
#[doc(hidden)]
pub use ledger::Ledger;
pub use npu::Npu;
pub use precision::CheckedPrecision;
pub use workers::{Serial, Workers};
// Their types appear in this crate's interface.
pub use {half, heterovdiff_layout as layout, hvx_hmx_sys};
