//! The host's tests, as one binary.

mod gpu;
mod memory;
mod pages;
mod plan;
mod simulate;
mod stream;
