//! HeteroVDiff for C, on a host. The header is `include/heterovdiff.h`.
//!
//! The library exports the NPU's kernels of [`hexagon_ops_c`], on the instruction model, and adds
//! the GPU's kernels and the pipeline.
//!
//! # Safety
//!
//! Every function has the contract of [`hexagon_ops_c`]. Beyond it, a handle is null or came from
//! its `open` function and has not been closed, and a string is null or ends with a zero.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod edge;
mod generate;
mod gpu;
mod model;
mod pipeline;

pub use self::{generate::*, gpu::*, model::*, pipeline::*};
