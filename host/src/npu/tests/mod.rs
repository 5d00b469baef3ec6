//! The dispatcher, the pool and the executor, on the model.

mod dispatcher;
mod executor;
mod faulty;

use heterovdiff_device::npu::model::{Machine, Model};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert};
use heterovdiff_reference::{SyntheticPass, block::FloatBlock};

use super::*;
use crate::{Executor, Memfd, Unwatched};

const BLOCKS: usize = 3;
const MODEL_VTCM_BYTES: usize = 8 << 20;

fn weights() -> Weights {
    let layout = BlockLayout::new(BlockShape::new(2, 64, 96).with_detail_rank(32)).unwrap();
    let fill = |block, region: &mut [u8]| {
        FloatBlock::synthetic(&layout, block as u64)
            .write(region)
            .map_err(Error::from)
    };
    Weights::load(&Memfd, layout, BLOCKS, fill).unwrap()
}

fn pass(tokens: usize, context_rows: usize, seed: u64) -> SyntheticPass {
    SyntheticPass::new(&BlockShape::new(2, 64, 96), tokens, context_rows, seed)
}

fn region_of(values: &[f32]) -> Region {
    let region = Region::new(&Memfd, "test", size_of_val(values)).unwrap();
    region.write().unwrap().floats_mut().copy_from_slice(values);
    region
}

fn model() -> Npu {
    Npu(session::Npu::open_model(2, MODEL_VTCM_BYTES).unwrap())
}

fn executor(npu: &Npu) -> NpuExecutor {
    npu.executor(weights(), Arena::new(npu.allocator()))
        .unwrap()
}

/// The hidden state after every block.
fn run(executor: &mut NpuExecutor, pass: &SyntheticPass, expert: Expert) -> Result<Vec<f32>> {
    let hidden = region_of(&pass.hidden);
    executor.run_blocks(0..BLOCKS, &pass.inputs(expert), &hidden, &Unwatched)?;
    Ok(hidden.read()?.floats().to_vec())
}
