//! Generated OpenCL dp4a GEMM and attention for Adreno GPUs.
//!
//! The crate can be used in two ways.
//!
//! * **Source and launch plan only.** [`Gemm`], [`Attention`] and [`Block`] describe work, and
//!   [`Kernels`] says which variants do it. Their `plan` methods are pure functions that return a
//!   [`Plan`]: OpenCL C, buffer sizes and dispatches, for any runtime to carry out.
//!   [`Lowered`] does the same for any [program](heterovdiff_layout::program) of operations.
//! * **Launched.** With the feature `launcher`, `launcher::Launcher` runs plans on a device of its
//!   choice or on the caller's own context, queue and buffers, and can pick the fastest variants.
//!
//! ```
//! use adreno_kernels::{Attention, DotProduct, Element, Kernels, Profile};
//!
//! let kernels = Kernels::new(Profile::Adreno, DotProduct::Khronos);
//! let plan = Attention::new(20_280, 20_280, 12, 128, Element::F16).plan(&kernels)?;
//! assert!(plan.scratch_bytes() < 178 << 20);
//! for dispatch in plan.dispatches() {
//!     let program = &plan.programs()[dispatch.program];
//!     assert!(program.source.contains(dispatch.kernel));
//! }
//! # Ok::<(), adreno_kernels::PlanError>(())
//! ```
//!
//! On one device, every variant and every dot product gives the same bits.

// Those macros panic if the stream is closed or full.
#![cfg_attr(not(test), warn(clippy::print_stdout, clippy::print_stderr))]

mod attention;
mod block;
mod cast;
pub mod decoder;
mod dot;
mod gemm;
mod groups;
#[cfg(feature = "launcher")]
pub mod launcher;
mod lower;
mod plan;
mod probe;
mod rows;
mod source;
mod strided;
mod tensor;
mod traffic;
mod variant;

pub use attention::{Attention, AttentionVariant, Mixing};
pub use block::{Block, Scales};
pub use cast::Cast;
pub use dot::DotProduct;
pub use gemm::{Epilogue, Gemm};
pub use lower::Lowered;
pub use plan::{Argument, BufferNeed, Dispatch, Plan, PlanError, Role};
pub use source::Program;
pub use tensor::{Element, Tensor};
pub use traffic::Traffic;
pub use variant::{GemmVariant, Kernels, Profile};
