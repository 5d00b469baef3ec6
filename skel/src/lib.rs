//! HeteroVDiff's DSP library: the FastRPC entry and its worker pool.

#![no_std]

#[cfg(target_arch = "hexagon")]
mod entry;
