//! FlashAttention, GEMM and their companions for Hexagon's HVX and HMX units.

#![no_std]

mod arena;
pub mod attention;
pub mod decoder;
mod error;
pub mod exp2;
mod grid;
mod jobs;
mod workers;

pub use error::{Error, Operation};
pub use grid::{Grid, GridMut};
pub use workers::{Serial, Workers};
