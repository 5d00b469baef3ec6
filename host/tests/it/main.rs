//! The host's tests, as one binary.

mod executors;
mod gpu;
mod memory;
mod npu;
mod plan;
mod simulate;
mod stream;
mod support;
