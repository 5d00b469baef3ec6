//! The cost model's times for the NPU, and the networks that they are of.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use heterovdiff_layout::program::Element;
use heterovdiff_layout::wan::{BlockProgram, Sparsity};
use heterovdiff_layout::{BlockLayout, BlockShape, Context, Expert};
use serde::{Deserialize, Serialize};

use super::phase::{Chip, Phase};
use super::rates::{Cases, NpuRates};

/// A block of DCM-Wan2.1 1.3B.
pub fn dcm_block() -> BlockShape {
    BlockShape::WAN.with_detail_rank(128)
}

/// Of the paper's clip: 49 frames of 832x480.
pub const HEADLINE_TOKENS: usize = 20_280;
/// Those tokens in time, height and width.
pub const HEADLINE_GRID: [usize; 3] = [13, 30, 52];
/// Block executions of each expert in a video: three steps of 30 blocks. FastWan has one expert.
pub const EXPERT_BLOCKS: usize = 90;

/// The share of its peak that an Adreno is taken to reach. `docs/evidence.md` gives the basis.
pub const GPU_SHARES: Cases<f64> = Cases::new(0.36, 0.25, 0.15);

/// The seconds of the paper's block of each expert, at `rate` operations a second.
pub fn gpu_blocks(rate: f64) -> [f64; 2] {
    let operations = |expert| dcm_block().operations(expert, HEADLINE_TOKENS, Context::MAX_ROWS);
    Expert::ALL.map(|expert| operations(expert) as f64 / rate)
}

/// A block of the semantic expert, with the longest prompt.
pub fn block_program(layout: &BlockLayout, tokens: usize) -> BlockProgram<'_> {
    BlockProgram {
        layout,
        expert: Expert::Semantic,
        tokens,
        context_rows: Context::MAX_ROWS,
        last_row_count: 1,
        hidden: Element::F32,
        sparsity: None,
    }
}

/// FastWan2.1 1.3B's block for the paper's clip.
pub fn fastwan_block() -> BlockProgram<'static> {
    static LAYOUT: LazyLock<BlockLayout> = LazyLock::new(|| {
        BlockLayout::with_gate(BlockShape::WAN, true).expect("Wan's shape is valid")
    });
    let sparsity = Sparsity::new(HEADLINE_GRID, Sparsity::FASTWAN);
    block_program(&LAYOUT, HEADLINE_TOKENS).with_sparsity(Some(sparsity))
}

/// One value for each part that a video's work may have.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Video<T> {
    pub block: T,
    pub detail_block: T,
    pub decode: T,
    /// In place of DCM's blocks.
    pub fastwan_block: T,
    /// In place of the VAE's decode.
    pub taehv: T,
}

impl<T> Video<T> {
    pub fn map<U>(&self, mut to: impl FnMut(&T) -> U) -> Video<U> {
        Video {
            block: to(&self.block),
            detail_block: to(&self.detail_block),
            decode: to(&self.decode),
            fastwan_block: to(&self.fastwan_block),
            taehv: to(&self.taehv),
        }
    }
}

impl Video<f64> {
    /// A whole video.
    pub fn of(&self, networks: Networks) -> f64 {
        let blocks = &self.blocks(networks)[..networks.experts()];
        EXPERT_BLOCKS as f64 * blocks.iter().sum::<f64>() + self.decoder(networks)
    }

    /// A block of each expert.
    pub fn blocks(&self, networks: Networks) -> [f64; 2] {
        match networks.is_fastwan {
            true => [self.fastwan_block; 2],
            false => [self.block, self.detail_block],
        }
    }

    pub fn decoder(&self, networks: Networks) -> f64 {
        if networks.is_taehv {
            self.taehv
        } else {
            self.decode
        }
    }
}

/// What makes a video: DCM or FastWan, and the VAE or TAEHV.
#[derive(Clone, Copy, Default)]
pub struct Networks {
    pub is_fastwan: bool,
    pub is_taehv: bool,
}

impl Networks {
    pub fn experts(self) -> usize {
        if self.is_fastwan { 1 } else { 2 }
    }

    /// Of a block of each expert, for the paper's clip.
    pub fn operations(self) -> [f64; 2] {
        match self.is_fastwan {
            true => [fastwan_block().operations() as f64; 2],
            false => gpu_blocks(1.0),
        }
    }
}

/// What `cargo xtask cost` writes. That command includes this file, so the two cannot disagree.
#[derive(Deserialize, Serialize)]
pub struct NpuCosts {
    pub assumptions: Vec<String>,
    /// The published rates. Times are those of the central ones, unless they have cases too.
    pub rates: Cases<NpuRates>,
    /// The seconds of the paper's clip, at the default precision as all else here, and at the others.
    pub video: Cases<Video<f64>>,
    pub video_f16: Cases<Video<f64>>,
    pub video_int8: Cases<Video<f64>>,
    pub clips: Vec<ClipCosts>,
    /// FastWan's block for the paper's clip.
    pub fastwan: BlockCosts,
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

/// A few phases, each with how often it counts, that respond to the rates as a whole dry run does.
pub type Digest = Vec<(f64, Phase)>;

/// The paper's clip, ready to be priced at other rates. `cargo xtask cost` writes this too.
#[derive(Deserialize)]
pub struct NpuPhases {
    pub phases: Video<Digest>,
    /// Of the whole dry runs, for a test to compare with.
    #[allow(dead_code, reason = "the test reads the file")]
    pub seconds_at_worst_rates: Video<f64>,
}

impl NpuPhases {
    pub fn read() -> serde_json::Result<Self> {
        serde_json::from_str(include_str!("npu-phases.json"))
    }

    pub fn seconds(&self, chip: &Chip) -> Video<f64> {
        let seconds = |(repeats, phase): &(f64, Phase)| repeats * chip.price(phase).overlapped;
        self.phases.map(|digest| digest.iter().map(seconds).sum())
    }
}
