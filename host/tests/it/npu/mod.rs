//! The dispatcher, the pool and the executor, on the instruction model.

mod dispatcher;
mod executor;
mod faulty;
mod sharing;

use heterovdiff_device::npu::{self as session, model::Machine, model::Model};
use heterovdiff_host::npu::{Npu, NpuExecutor};
use heterovdiff_host::{Arena, Error, Executor, Memfd, Region, Result, Unwatched, Weights};
use heterovdiff_layout::{BlockShape, Expert, program::Precision};
use heterovdiff_reference::SyntheticPass;

use crate::support::{self, Stack, region_of};

const BLOCKS: usize = 3;
const MODEL_VTCM_BYTES: usize = 8 << 20;

fn shape() -> BlockShape {
    BlockShape::new(2, 64, 96).with_detail_rank(32)
}

fn weights() -> Weights {
    Stack::new(shape(), BLOCKS as u64, 1).weights()
}

fn pass(tokens: usize, context_rows: usize, seed: u64) -> SyntheticPass {
    SyntheticPass::new(&shape(), tokens, context_rows, seed)
}

fn model() -> Npu {
    Npu(session::Npu::open_model(2, MODEL_VTCM_BYTES, Precision::default()).unwrap())
}

fn executor(npu: &Npu) -> NpuExecutor {
    let arena = Arena::new(npu.allocator());
    npu.executor(weights(), arena).unwrap()
}

/// What a new executor on the instruction model makes of `pass`.
fn expected(pass: &SyntheticPass, expert: Expert) -> Vec<f32> {
    run(&mut executor(&model()), pass, expert).unwrap()
}

/// The hidden state after every block.
fn run(executor: &mut NpuExecutor, pass: &SyntheticPass, expert: Expert) -> Result<Vec<f32>> {
    support::run(executor, pass, expert, &[0, BLOCKS])
}
