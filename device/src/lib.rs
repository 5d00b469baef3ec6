//! Runs [programs](program) of tensor operations on a Hexagon NPU, an OpenCL GPU or the CPU.
//!
//! Open a [`Device`], put your data in its [`Buffer`]s, prepare a program once, and run it as often
//! as you like. Each engine is a Cargo feature: `npu`, `gpu` and `cpu`.
//!
//! ```
//! # #[cfg(feature = "cpu")] {
//! use heterovdiff_device::Device;
//! use heterovdiff_device::program::{Builder, Element, Op, Shape, Size, Tensor};
//!
//! // x = x * x, on up to 100 rows of two values, in the buffer of slot 0.
//! let x = Tensor::new(0, Element::F32, Shape::rows(Size::variable(0, 100), 2));
//! let mut builder = Builder::new();
//! builder.write(Op::Multiply(x, x), x);
//!
//! let device = Device::open("cpu".parse()?)?;
//! let mut prepared = device.prepare(builder.program()?)?;
//! let buffer = device.allocate(4 * size_of::<f32>())?;
//! buffer.write()?.floats_mut().copy_from_slice(&[1.0, 2.0, 3.0, 4.0]);
//! prepared.run(&[&buffer], &[2])?;
//! assert_eq!(buffer.read()?.floats(), [1.0, 4.0, 9.0, 16.0]);
//! # }
//! # Ok::<(), heterovdiff_device::Error>(())
//! ```

// Those macros panic if the stream is closed or full.
#![cfg_attr(not(test), warn(clippy::print_stdout, clippy::print_stderr))]

mod backend;
mod buffer;
#[cfg(feature = "cpu")]
mod cpu;
#[cfg(any(feature = "gpu", feature = "npu"))]
#[doc(hidden)]
pub mod decoder;
mod device;
mod engine;
mod error;
#[doc(hidden)]
pub mod fork;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod gpu;
mod input;
#[doc(hidden)]
pub mod ipc;
#[doc(hidden)]
pub mod memory;
#[cfg(feature = "npu")]
#[doc(hidden)]
#[allow(missing_docs, reason = "only `heterovdiff-host` uses it")]
pub mod npu;
mod patience;
mod prepared;
mod selftest;

#[doc(hidden)]
pub use backend::NpuBackend;
pub use backend::{Backend, Engine};
pub use buffer::Buffer;
#[cfg(feature = "cpu")]
#[doc(hidden)]
pub use cpu::{Bytes, math, run_on_slices};
pub use device::{Device, Options};
#[doc(hidden)]
pub use engine::Counts;
pub use error::{Error, Result};
#[cfg(feature = "gpu")]
#[doc(inline)]
pub use gpu::{FoundGpu, Options as GpuOptions};
pub use heterovdiff_layout::program;
#[doc(hidden)]
pub use input::Input;
#[doc(inline)]
pub use memory::{ReadGuard, WriteGuard};
pub use prepared::Prepared;
pub use selftest::{Check, SelfTest, SelfTestOptions};
