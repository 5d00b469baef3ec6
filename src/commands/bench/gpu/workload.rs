//! Seeded weights and inputs of the size being measured.

use adreno_kernels::launcher::{Buffer, Launcher};
use anyhow::{Result, ensure};
use heterovdiff::host::gpu::Session;
use heterovdiff::host::{Memfd, Weights};
use heterovdiff_layout::wan::slot;
use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, PassInputs, Projection};
use heterovdiff_reference::SyntheticPass;
use heterovdiff_reference::block::FloatBlock;

/// A prompt of 63 tokens, and the row that stands for its padding.
const CONTEXT_ROWS: usize = 64;

/// One value in so many is the most outliers that a GEMM's row can have.
const OUTLIER_STEP: usize = 32;
const OUTLIER: f32 = 100.0;
/// On both queries and keys, it makes scores too large for INT8.
const LARGE_GAIN: f32 = 8.0;

/// Checks the sizes before anything slow is done.
pub fn layout(shape: BlockShape, tokens: &[usize]) -> Result<BlockLayout> {
    let most = PassInputs::MAX_TOKENS;
    ensure!(
        tokens.iter().all(|tokens| (1..=most).contains(tokens)),
        "--tokens must be 1 to {most}"
    );
    Ok(BlockLayout::new(shape)?)
}

/// One seeded block, stored anew for each block of the stack, and its [`hardest`] form.
pub fn weights(layout: BlockLayout, blocks: usize) -> Result<[Weights; 2]> {
    let store = |floats: &FloatBlock, blocks| {
        let mut first = Vec::new();
        Weights::load::<anyhow::Error>(&Memfd, layout, blocks, |block, region| {
            if block == 0 {
                floats.write(region)?;
                first = region.to_vec();
            }
            region.copy_from_slice(&first);
            Ok(())
        })
    };
    let floats = FloatBlock::synthetic(&layout, 1);
    Ok([store(&floats, blocks)?, store(&hardest(floats), 1)?])
}

/// Makes every remedy active, given a context [`with_outliers`]: each GEMM's input is full of
/// outliers, and each query fails attention's guard.
fn hardest(mut block: FloatBlock) -> FloatBlock {
    use BlockVector::*;
    use Projection::{CrossV, FfnUp, SelfV};
    for bias in [CrossNormBias, Bias(SelfV), Bias(CrossV), Bias(FfnUp)] {
        with_outliers(block.vector_mut(bias));
    }
    let dim = block.shape().dim();
    let shifts = block.vector_mut(Modulation).chunks_mut(dim).step_by(3);
    shifts.for_each(with_outliers);
    // No weight reads an outlier, so that the other values stay ordinary.
    for projection in Projection::ALL {
        let weights = block.matrix_mut(projection).iter_mut();
        weights.step_by(OUTLIER_STEP).for_each(|one| *one = 0.0);
    }
    for gain in [SelfQGain, SelfKGain, CrossQGain, CrossKGain] {
        block.vector_mut(gain).fill(LARGE_GAIN);
    }
    block
}

pub fn with_outliers(rows: &mut [f32]) {
    let outliers = rows.iter_mut().step_by(OUTLIER_STEP);
    outliers.for_each(|value| *value = OUTLIER);
}

pub fn pass(weights: &Weights, tokens: usize) -> SyntheticPass {
    SyntheticPass::new(weights.layout().shape(), tokens, CONTEXT_ROWS, 2)
}

/// A block's buffers on the device.
pub struct Resident {
    /// The hidden state that each run starts from.
    start: Vec<f32>,
    /// By [`slot`].
    buffers: [Buffer; 5],
}

impl Resident {
    pub fn new(session: &mut Session, weights: &Weights, pass: &SyntheticPass) -> Result<Self> {
        let start = pass.hidden.clone();
        let buffers = [
            session.share(&weights.blocks()[0])?,
            session.launcher.upload(&start)?,
            session.launcher.upload(&pass.modulation)?,
            session.launcher.upload(&pass.rope)?,
            session.launcher.upload(&pass.context)?,
        ];
        Ok(Self { start, buffers })
    }

    /// The buffers, with the hidden state as it was at first.
    pub fn reset(&self, launcher: &Launcher) -> Result<[Option<&Buffer>; 5]> {
        launcher.write(&self.buffers[slot::HIDDEN], &self.start)?;
        Ok(self.buffers.each_ref().map(Some))
    }
}
