//! The cost model's times for the NPU, and the network that they are of.

use std::collections::BTreeMap;

use heterovdiff_layout::BlockShape;
use serde::{Deserialize, Serialize};

/// A block of DCM-Wan2.1 1.3B.
pub fn dcm_block() -> BlockShape {
    BlockShape::WAN.with_detail_rank(128)
}

/// The length of the paper's clip, at 832x480.
pub const HEADLINE_FRAMES: usize = 49;
/// Block executions of each expert in a video: three steps of 30 blocks.
pub const EXPERT_BLOCKS: usize = 90;

/// One value for each part of a video's work.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Video<T> {
    pub block: T,
    pub detail_block: T,
    pub decode: T,
}

impl<T> Video<T> {
    pub fn map<U>(&self, mut to: impl FnMut(&T) -> U) -> Video<U> {
        Video {
            block: to(&self.block),
            detail_block: to(&self.detail_block),
            decode: to(&self.decode),
        }
    }
}

impl Video<f64> {
    pub fn total(&self) -> f64 {
        EXPERT_BLOCKS as f64 * (self.block + self.detail_block) + self.decode
    }
}

/// What `cargo xtask cost` writes. That command includes this file, so the two cannot disagree.
#[derive(Deserialize, Serialize)]
pub struct NpuCosts {
    pub assumptions: Vec<String>,
    pub clips: Vec<ClipCosts>,
    /// The block of `bench npu --small`.
    pub small: BlockCosts,
}

/// The seconds of one clip's work.
#[derive(Deserialize, Serialize)]
pub struct ClipCosts {
    pub frames: usize,
    #[serde(flatten)]
    pub semantic: BlockCosts,
    pub detail_block: f64,
    pub decode: f64,
}

/// The seconds of one block, and of each of its kernels by name.
#[derive(Deserialize, Serialize)]
pub struct BlockCosts {
    pub tokens: usize,
    pub block: f64,
    pub kernels: BTreeMap<String, f64>,
}

impl NpuCosts {
    pub fn read() -> serde_json::Result<Self> {
        serde_json::from_str(include_str!("npu-cost.json"))
    }
}
