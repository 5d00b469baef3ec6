//! Tests that cross crates or run the command, as one binary.

mod checkpoints;
mod cli;
mod decode;
mod demo;
mod gpu;
mod npu;
#[allow(dead_code)]
mod support;
