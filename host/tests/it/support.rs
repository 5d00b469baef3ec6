//! Small models, and running them on any executor.

use std::sync::LazyLock;

use heterovdiff_host::gpu::{Gpu, Options};
use heterovdiff_host::memory::Kind;
use heterovdiff_host::{Error, Executor, Memfd, Region, Result, Unwatched, Weights};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert};
use heterovdiff_reference::{SyntheticPass, block::FloatBlock, metrics::update_error};

/// The best OpenCL device.
pub static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::open(&Options::default()).unwrap());

/// Seeded blocks, and a pass over them.
pub struct Stack {
    pub floats: Vec<FloatBlock>,
    pub pass: SyntheticPass,
}

impl Stack {
    pub fn new(shape: BlockShape, blocks: u64, tokens: usize) -> Self {
        let layout = BlockLayout::new(shape).unwrap();
        let floats = (0..blocks).map(|seed| FloatBlock::synthetic(&layout, seed));
        Self {
            floats: floats.collect(),
            pass: SyntheticPass::new(&shape, tokens, 9, 7),
        }
    }

    pub fn small(blocks: u64) -> Self {
        let shape = BlockShape::new(2, 128, 224).with_detail_rank(32);
        Self::new(shape, blocks, 77)
    }

    pub fn weights(&self) -> Weights {
        let layout = BlockLayout::new(*self.floats[0].shape()).unwrap();
        let fill = |block: usize, region: &mut [u8]| Ok(self.floats[block].write(region)?);
        Weights::load::<Error>(&Memfd, layout, self.floats.len(), fill).unwrap()
    }

    /// The hidden state after every block.
    pub fn all(&self, executor: &mut dyn Executor, expert: Expert) -> Result<Vec<f32>> {
        run(executor, &self.pass, expert, &[0, self.floats.len()])
    }

    /// The error of what the first block made of the pass.
    pub fn error(&self, found: &[f32], expert: Expert) -> f64 {
        let expected = self.floats[0].forward(&self.pass.inputs(expert), &self.pass.hidden);
        update_error(&self.pass.hidden, found, &expected)
    }
}

/// The hidden state after the ranges of blocks from each of `edges` to the next.
pub fn run(
    executor: &mut dyn Executor,
    pass: &SyntheticPass,
    expert: Expert,
    edges: &[usize],
) -> Result<Vec<f32>> {
    let hidden = region_of(&pass.hidden);
    for edge in edges.windows(2) {
        executor.run_blocks(edge[0]..edge[1], &pass.inputs(expert), &hidden, &Unwatched)?;
    }
    Ok(hidden.read()?.floats().to_vec())
}

pub fn region_of(values: &[f32]) -> Region {
    let region = Region::new(&Memfd, "test", size_of_val(values)).unwrap();
    region.write().unwrap().floats_mut().copy_from_slice(values);
    region
}

/// Demands that `text` has each of `parts`.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}

/// The pages of `region` under guards of their own, so that no engine hears of a write to them.
pub fn twin(region: &Region, kind: Kind) -> Region {
    let fd = region.fd().unwrap().try_clone_to_owned().unwrap();
    Region::from_fd(fd, kind, region.bytes()).unwrap()
}
