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

const OUTLIER: f32 = 100.0;
/// On both queries and keys, it makes scores too large for INT8.
const LARGE_GAIN: f32 = 8.0;

/// Checks the sizes before anything slow is done.
pub fn layout(shape: BlockShape, has_gate: bool, tokens: &[usize]) -> Result<BlockLayout> {
    let most = PassInputs::MAX_TOKENS;
    ensure!(
        tokens.iter().all(|tokens| (1..=most).contains(tokens)),
        "--tokens must be 1 to {most}"
    );
    Ok(BlockLayout::with_gate(shape, has_gate)?)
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

/// Makes every remedy active, given the [`hardest_pass`]: each GEMM's input is full of
/// outliers, and each query fails attention's guard.
fn hardest(mut block: FloatBlock) -> FloatBlock {
    use BlockVector::*;
    use Projection::{CrossV, FfnUp, SelfV};
    let shape = *block.shape();
    for bias in [CrossNormBias, Bias(SelfV), Bias(CrossV), Bias(FfnUp)] {
        let row = block.vector_mut(bias);
        set_outliers(row, row.len(), OUTLIER);
    }
    // The norms' shifts.
    for row in block
        .vector_mut(Modulation)
        .chunks_mut(shape.dim())
        .step_by(3)
    {
        set_outliers(row, shape.dim(), OUTLIER);
    }
    // No weight reads an outlier, so that the other values stay ordinary.
    for projection in Projection::ALL {
        let (inputs, _) = shape.extent(projection);
        set_outliers(block.matrix_mut(projection), inputs, 0.0);
    }
    for gain in [SelfQGain, SelfKGain, CrossQGain, CrossKGain] {
        block.vector_mut(gain).fill(LARGE_GAIN);
    }
    block
}

pub fn hardest_pass(weights: &Weights, mut pass: SyntheticPass) -> SyntheticPass {
    set_outliers(&mut pass.context, weights.layout().shape().dim(), OUTLIER);
    pass
}

/// Sets as many values of each row as a GEMM can list. It would list none of any more.
fn set_outliers(rows: &mut [f32], width: usize, value: f32) {
    let count = (width / 32).clamp(8, 96);
    for row in rows.chunks_mut(width) {
        (0..count).for_each(|number| row[number * (width / count)] = value);
    }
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

#[cfg(test)]
mod tests {
    use adreno_kernels::{Element, Gemm};
    use heterovdiff::host::gpu::{Gpu, Options};
    use heterovdiff_layout::MatrixLayout;
    use heterovdiff_reference::{Rng, metrics::relative_l2, ops};

    use super::*;

    /// A listed outlier costs its row no accuracy, so the error shows whether it was listed.
    #[test]
    fn the_outliers_fill_a_rows_list_exactly() {
        let (gpu, mut rng) = (Gpu::open(&Options::default()).unwrap(), Rng::new(1));
        let session = &mut *gpu.session();
        for inputs in [BlockShape::WAN.dim(), BlockShape::WAN.ffn as usize] {
            let [mut rows, mut weights] = [4, 32].map(|n| rng.gaussians(n * inputs, 0.0, 1.0));
            set_outliers(&mut rows, inputs, OUTLIER);
            set_outliers(&mut weights, inputs, 0.0);
            weights.chunks_mut(inputs).for_each(|row| row[1] = 0.0);
            let matrix = MatrixLayout {
                offset: 0,
                inputs,
                outputs: 32,
            };
            let mut region = vec![0_u32; matrix.scales().end / 4];
            let region = bytemuck::cast_slice_mut(&mut region);
            matrix.quantise(region, &weights, inputs).unwrap();
            let expected = ops::matmul(&rows, &weights, inputs);
            for (one_more, is_listed) in [(0.0, true), (OUTLIER, false)] {
                rows.chunks_mut(inputs).for_each(|row| row[1] = one_more);
                let gemm = Gemm::new(4, matrix, Element::F32);
                let found = (session.launcher).multiply(&session.kernels, &gemm, &rows, region);
                let error = relative_l2(&found.unwrap(), &expected);
                assert_eq!(error < Gemm::ERROR_BOUND, is_listed, "{inputs}: {error}");
            }
        }
    }
}
