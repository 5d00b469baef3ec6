//! Plain FP64 oracles, the error bounds and the seeded cases that every fast path is held to.
//!
//! Nothing here is tuned, and nothing needs `std`, so the same cases run in tests and on a phone.

#![no_std]

extern crate alloc;

pub mod attention;
pub mod block;
pub mod bounds;
pub mod decoder;
pub mod metrics;
pub mod ops;
pub mod program;
mod rng;
mod synthetic;

pub use rng::Rng;
pub use synthetic::SyntheticPass;
