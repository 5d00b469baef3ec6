//! HeteroVDiff's DSP library: the FastRPC entry, the dispatcher behind it and its worker pool.
//!
//! The [`Dispatcher`] and the [`Pool`] know no operating system. On Hexagon they run on QuRT; the
//! host runs the same two on its own threads, over the instruction model.

#![no_std]
#![cfg_attr(
    target_arch = "hexagon",
    feature(asm_experimental_arch, core_intrinsics, linkage),
    allow(internal_features)
)]

mod dispatch;
mod failure;
mod measure;
mod pool;
mod program;
mod progress;
#[cfg(target_arch = "hexagon")]
mod qurt;
mod regions;
mod sharing;
mod window;
mod work;

pub use dispatch::{Dispatcher, Platform, Resources, Task};
pub use failure::Failure;
pub use pool::{Crash, Pool, Threads};
#[doc(hidden)]
pub use {program::work_bytes, window::Mapper};

/// The version, then `+` and a digest of the DSP's sources when built from a checkout.
pub const BUILD_ID: &str = env!("HETEROVDIFF_BUILD_ID");
