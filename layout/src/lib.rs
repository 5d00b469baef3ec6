//! What HeteroVDiff's engines agree on: tile addressing, the weight region of a transformer block,
//! the inputs of one pass, programs, decoder programs and host-to-DSP messages. It knows no engine.

#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;

mod block;
pub mod decoder;
mod error;
mod matrix;
pub mod message;
mod pass;
pub mod program;
mod shape;
pub mod tile;

pub use block::{BlockLayout, BlockVector, BlockWeights, BlockWriter, REGION_ALIGN};
pub use error::LayoutError;
pub use matrix::{MatrixLayout, QuantMatrix};
pub use pass::{Context, PassInputs};
pub use shape::{BlockShape, Expert, Projection};
