//! As much of a DSP's operating system as the DSP library needs, as a program for `qemu-hexagon`.
//!
//! It loads the library as a phone does, gives it QuRT's and HAP's functions over Linux's system
//! calls, and passes on the calls that the stand-in `libcdsprpc.so` sends. It knows nothing of the
//! kernels, nor of how the library carries out the instructions that QEMU lacks.

#![no_std]
#![cfg_attr(target_arch = "hexagon", feature(asm_experimental_arch, linkage))]
#![cfg_attr(target_arch = "hexagon", allow(unsafe_code))]

#[cfg(target_arch = "hexagon")]
mod linux;
#[cfg(target_arch = "hexagon")]
mod loader;
#[cfg(target_arch = "hexagon")]
mod regions;
#[cfg(target_arch = "hexagon")]
mod resources;
#[cfg(target_arch = "hexagon")]
mod server;
#[cfg(target_arch = "hexagon")]
mod services;
pub mod wire;

#[cfg(target_arch = "hexagon")]
pub use regions::each_mapping;
