//! Seeded weights and inputs of the size being measured.

use adreno_kernels::launcher::{Buffer, Launcher};
use anyhow::{Result, ensure};
use half::{f16, slice::HalfFloatSliceExt};
use heterovdiff::host::gpu::Session;
use heterovdiff::host::{Memfd, Weights};
use heterovdiff_layout::wan::slot;
use heterovdiff_layout::{BlockLayout, BlockShape, PassInputs};
use heterovdiff_reference::SyntheticPass;
use heterovdiff_reference::block::FloatBlock;

/// A prompt of 63 tokens, and the row that stands for its padding.
const CONTEXT_ROWS: usize = 64;

/// Checks the sizes before anything slow is done.
pub fn layout(shape: BlockShape, tokens: &[usize]) -> Result<BlockLayout> {
    let most = PassInputs::MAX_TOKENS;
    ensure!(
        tokens.iter().all(|tokens| (1..=most).contains(tokens)),
        "--tokens must be 1 to {most}"
    );
    Ok(BlockLayout::new(shape)?)
}

/// One seeded block, stored anew for each block of the stack.
pub fn weights(layout: BlockLayout, blocks: usize) -> Result<Weights> {
    let mut first = Vec::new();
    Weights::load(&Memfd, layout, blocks, |block, region| {
        if block == 0 {
            FloatBlock::synthetic(&layout, 1).write(region)?;
            first = region.to_vec();
        }
        region.copy_from_slice(&first);
        Ok(())
    })
}

pub fn pass(weights: &Weights, tokens: usize) -> SyntheticPass {
    SyntheticPass::new(weights.layout().shape(), tokens, CONTEXT_ROWS, 2)
}

/// A block's buffers on the device.
pub struct Resident {
    /// The hidden state that each run starts from.
    start: Vec<f16>,
    /// By [`slot`].
    buffers: [Buffer; 5],
}

impl Resident {
    pub fn new(session: &mut Session, weights: &Weights, pass: &SyntheticPass) -> Result<Self> {
        let mut start = vec![f16::ZERO; pass.hidden.len()];
        start.convert_from_f32_slice(&pass.hidden);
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
