//! Unrolls a graph over a clip into steps, in bands that fit a memory limit, and feeds them to an engine.

mod arena;
mod assembly;
mod driver;
mod plan;
mod unroll;

pub use driver::{Decoding, Engine, Progress};
pub use plan::Plan;
