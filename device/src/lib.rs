//! Runs [programs](program) of tensor operations on a Hexagon NPU, an OpenCL GPU or the CPU.
//!
//! Open a [`Device`], put your data in its [`Buffer`]s, prepare a program once, and run it as often
//! as you like. Each engine is a Cargo feature: `npu`, `gpu` and `cpu`.

mod backend;
mod buffer;
#[cfg(feature = "cpu")]
mod cpu;
mod device;
mod engine;
mod error;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod gpu;
#[doc(hidden)]
pub mod memory;
#[cfg(feature = "npu")]
#[doc(hidden)]
#[allow(missing_docs, reason = "only `heterovdiff-host` uses it")]
pub mod npu;
mod prepared;
mod selftest;

pub use backend::{Backend, Engine};
pub use buffer::Buffer;
#[cfg(feature = "cpu")]
#[doc(hidden)]
pub use cpu::math;
pub use device::{Device, Options};
#[doc(hidden)]
pub use engine::Counts;
pub use error::{Error, Result};
#[cfg(feature = "gpu")]
#[doc(inline)]
pub use gpu::Options as GpuOptions;
pub use heterovdiff_layout::program;
#[doc(inline)]
pub use memory::{ReadGuard, WriteGuard};
pub use prepared::Prepared;
pub use selftest::{Check, SelfTest, SelfTestOptions};
