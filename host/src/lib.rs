//! Runs ranges of transformer blocks across a GPU and an NPU from one copy of the weights.
//!
//! This crate knows no checkpoint and no command line. A model is a stack of blocks in
//! [`Weights`]; each engine runs a range of them behind [`Executor`], on a hidden state that lies
//! in a shared [`Region`].

// Those macros panic if the stream is closed or full.
#![cfg_attr(not(test), warn(clippy::print_stdout, clippy::print_stderr))]

pub mod decoder;
mod executor;
pub mod gpu;
pub mod memory;
pub mod npu;
pub mod plan;
pub mod remote;
mod runner;
pub mod stream;
mod weights;

pub use executor::{Arithmetic, Executor, Monitor, Unwatched};
#[doc(hidden)]
pub use heterovdiff_device::fork::Bound;
#[doc(inline)]
pub use heterovdiff_device::{Engine, Error, Result};
pub use memory::{Allocator, Arena, Memfd, Region};
pub use weights::Weights;
