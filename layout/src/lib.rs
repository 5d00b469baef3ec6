//! The data that HeteroVDiff's engines and their callers agree on. It runs nothing.
//!
//! | Part | Holds |
//! |---|---|
//! | [`tile`], [`MatrixLayout`] | How values lie in tiles, and INT8 weights in memory |
//! | [`program`] | Lists of operations on tensors, and their rules |
//! | [`BlockLayout`], [`PassInputs`] | Wan's transformer block |
//! | [`decoder`] | Video decoders: their graph, its planner, and the steps that engines run |
//! | [`message`] | What the host and the DSP library say to each other |

#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;

mod block;
pub mod decoder;
mod error;
mod matrix;
pub mod message;
pub mod program;
pub mod tile;

#[doc(hidden)]
pub use block::program as wan;
pub use block::{
    BlockLayout, BlockShape, BlockVector, BlockWeights, BlockWriter, Context, Expert, PassInputs,
    Projection, REGION_ALIGN,
};
pub use error::LayoutError;
pub use matrix::{MatrixLayout, QuantMatrix};
