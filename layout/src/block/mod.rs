//! Wan's transformer block: its sizes, its weight region, the inputs of a pass, and its program.

mod pass;
pub mod program;
mod region;
mod shape;
mod sparsity;

pub use pass::{Context, PassInputs};
pub(crate) use region::MAX_REGION;
pub use region::{BlockLayout, BlockVector, BlockWeights, BlockWriter, REGION_ALIGN};
pub use shape::{BlockShape, Expert, Projection};
