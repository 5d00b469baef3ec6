//! The rates that this project's cost figures give a Snapdragon 8 Elite. None was measured on one.

use adreno_kernels::Traffic;
use anyhow::{Context, Result};
use heterovdiff::host::plan::Rates;
use heterovdiff_layout::Expert;

use crate::cli::costs::{NpuCosts, dcm_block};

const ADRENO_PEAK: f64 = Traffic::ADRENO_OPERATIONS_PER_SECOND;
/// What the Adreno profile's blocks reach of an H100's dp4a ceiling, by `bench gpu`.
const SHARE_OF_PEAK: f64 = 0.77;
/// The paper's own kernels, measured on a phone.
const PAPER_GPU_BLOCK: f64 = 13.255;
const FRAMES: usize = 49;

pub struct Modelled {
    pub rates: Rates,
    /// The same, with the GPU no faster than the paper's.
    pub slow_gpu: Rates,
    pub assumptions: Vec<String>,
}

impl Modelled {
    pub const HEADING: &str = "Snapdragon 8 Elite, DCM-Wan2.1, 49 frames of 832x480";

    pub fn new() -> Result<Self> {
        let costs = NpuCosts::read()?;
        let npu = costs.clips.iter().find(|clip| clip.frames == FRAMES);
        let npu = npu.context("the cost figures lack the paper's clip")?;
        let with_gpu = |[block, detail_block]: [f64; 2]| {
            let mut rates = Rates::new(180, block, npu.semantic.block, npu.decode);
            rates.detail_from = 90;
            (rates.gpu.detail_block, rates.npu.detail_block) = (detail_block, npu.detail_block);
            rates
        };
        let seconds = |expert| {
            let operations = dcm_block().operations(expert, npu.semantic.tokens, 512);
            operations as f64 / (SHARE_OF_PEAK * ADRENO_PEAK)
        };
        let mut assumptions = costs.assumptions;
        assumptions.extend([
            format!(
                "a GPU block reaches {:.0}% of Adreno's {} TOP/s, as it does of an H100's dp4a ceiling",
                100.0 * SHARE_OF_PEAK,
                ADRENO_PEAK / 1e12
            ),
            "the engines do not slow each other, and the CPU's part takes no time".into(),
        ]);
        Ok(Self {
            rates: with_gpu(Expert::ALL.map(seconds)),
            slow_gpu: with_gpu([PAPER_GPU_BLOCK; 2]),
            assumptions,
        })
    }
}
