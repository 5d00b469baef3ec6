//! The cost model's times for the NPU, and the network that they are of.

use std::collections::BTreeMap;

use heterovdiff_layout::BlockShape;
use serde::{Deserialize, Serialize};

/// A block of DCM-Wan2.1 1.3B.
pub fn dcm_block() -> BlockShape {
    BlockShape::WAN.with_detail_rank(128)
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
