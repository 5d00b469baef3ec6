//! The GPU, through OpenCL.
//!
//! [`Gpu::open`] finds a device and picks its kernels. A [`GpuExecutor`] then runs one model's blocks on
//! it, reading the shared weight pages in place wherever the device can.

mod executor;

pub use adreno_kernels::Scales;
pub use executor::GpuExecutor;
#[doc(hidden)]
pub use heterovdiff_device::gpu::Session;
#[doc(inline)]
pub use heterovdiff_device::gpu::{Gpu, Options, devices};
