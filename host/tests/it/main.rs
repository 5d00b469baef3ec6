//! The host's tests, as one binary.

mod gpu;
mod memory;
mod npu;
mod plan;
mod simulate;
