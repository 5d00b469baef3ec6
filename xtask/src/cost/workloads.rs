//! The kernels that are modelled, called as their users call them.

use heterovdiff_layout::program::{self, Builder, Precision, Program, Tensor};
use heterovdiff_layout::wan::{BlockProgram, Part};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert, QuantMatrix};
use heterovdiff_reference::Rng;
use hexagon_ops::half::f16;
use hexagon_ops::hvx_hmx_sys::Tile;
use hexagon_ops::hvx_hmx_sys::count::{self, Mode};
use hexagon_ops::hvx_hmx_sys::model::{Vtcm, declare_clean};
use hexagon_ops::program::{Buffer, Prepared, plan_bytes};
use hexagon_ops::{Error, Grid, GridMut, Npu, Workers, block, cast, convert, dequant, exp2};

use super::published::VTCM_BYTES;
use super::times::block_program;

/// Tokens in one latent frame of 832x480.
const FRAME_TOKENS: usize = 1560;
/// The side of the square matrix that the element-wise kernels are counted on.
const SIDE: usize = 1536;
/// Values in that matrix.
pub const VALUES: usize = SIDE * SIDE;

/// The block of `heterovdiff bench npu --small`.
pub const SMALL: BlockShape = BlockShape::new(2, 64, 160);
pub const SMALL_TOKENS: usize = 70;

pub fn latent_frames(frames: usize) -> usize {
    frames.div_ceil(4)
}

pub fn tokens(frames: usize) -> usize {
    latent_frames(frames) * FRAME_TOKENS
}

/// Runs `kernel` on a V79's VTCM while counting.
pub fn counted<E: Into<anyhow::Error>>(
    mode: Mode,
    precision: Precision,
    workers: &dyn Workers,
    kernel: impl FnOnce(&mut Npu<'_>) -> Result<(), E>,
) -> anyhow::Result<()> {
    let mut vtcm = Vtcm::new(VTCM_BYTES);
    let mut vtcm = vtcm.lock();
    // As the DSP library runs them, after it has cleaned the cache.
    declare_clean(0..usize::MAX);
    let npu = Npu::new(&mut vtcm, workers).bypassing_cache();
    let npu = &mut npu.with_precision(precision);
    count::record(mode, || kernel(npu)).map_err(Into::into)
}

/// Runs `program` on pages of zeros, which a dry run never touches.
pub fn run(
    npu: &mut Npu<'_>,
    program: Program<'_>,
    labels: &[u8],
    lengths: &[usize],
) -> Result<(), program::Error> {
    let mut plan = vec![0; plan_bytes(program)];
    let prepared = Prepared::new(program, &mut plan)?.with_labels(labels);
    let pages = |slot| vec![0_u8; program.buffer_bytes(slot) + Tensor::CACHE_ALIGN];
    let mut pages: Vec<_> = (0..program.slot_uses().count()).map(pages).collect();
    let buffers = pages.iter_mut().map(|bytes| {
        let start = bytes.as_ptr().align_offset(Tensor::CACHE_ALIGN);
        Buffer::writable(&mut bytes[start..])
    });
    let mut buffers: Vec<_> = buffers.collect();
    let scratch = &mut vec![0; prepared.scratch_bytes()];
    prepared.run(npu, &mut &mut buffers[..], lengths, scratch)
}

/// A dense block.
pub fn block(
    npu: &mut Npu<'_>,
    shape: BlockShape,
    expert: Expert,
    tokens: usize,
    context_rows: usize,
) -> anyhow::Result<()> {
    let layout = BlockLayout::new(shape)?;
    let block = BlockProgram {
        expert,
        context_rows,
        ..block_program(&layout, tokens)
    };
    both_parts(npu, &block)
}

/// One block as the host runs it first: the program for its context, then that for the rest.
pub fn both_parts(npu: &mut Npu<'_>, block: &BlockProgram<'_>) -> anyhow::Result<()> {
    for part in [Part::Context, Part::Forward] {
        let mut builder = Builder::new();
        let labels = block::labels(&block.describe(part, &mut builder));
        run(npu, builder.program()?, &labels, &[])?;
    }
    Ok(())
}

/// Gives a dry run scattered lists: for each head and each of so many `groups` of queries, `chosen`
/// of the first `among` groups of keys, drawn afresh. Returns their words.
pub fn plant_lists(heads: usize, groups: usize, chosen: usize, among: usize) -> Vec<Vec<u32>> {
    let mut rng = Rng::new(1);
    let draw = |_| {
        let (mut words, mut left) = (vec![0; groups.div_ceil(32)], Vec::from_iter(0..among));
        for _ in 0..chosen {
            let group = left.swap_remove(rng.below(left.len()));
            words[group / 32] |= 1 << (group % 32);
        }
        words
    };
    let lists: Vec<_> = (0..heads * groups).map(draw).collect();
    let planted = lists.clone();
    count::plant_lists(move |head, group, word| planted[head * groups + group][word]);
    lists
}

fn tiles() -> Vec<Tile> {
    vec![Tile::default(); VALUES / 1024]
}

pub fn exp2(npu: &mut Npu<'_>) -> Result<(), Error> {
    let (from, mut to) = (vec![f16::ZERO; VALUES], vec![f16::ZERO; VALUES]);
    exp2::exp2(npu, Grid::dense(&from, SIDE), GridMut::dense(&mut to, SIDE))
}

/// The cast to tiles.
pub fn cast(npu: &mut Npu<'_>) -> Result<(), Error> {
    let (from, mut to) = (vec![0f32; VALUES], tiles());
    let to = GridMut::dense(&mut to, SIDE / 32);
    convert::to_tiles(npu, Grid::dense(&from, SIDE), to)
}

pub fn exact_cast(npu: &mut Npu<'_>) -> Result<(), Error> {
    let (from, mut to) = (vec![0f32; VALUES], vec![f16::ZERO; VALUES]);
    cast::to_half(npu, Grid::dense(&from, SIDE), GridMut::dense(&mut to, SIDE))
}

pub fn dequant(npu: &mut Npu<'_>) -> Result<(), Error> {
    let matrix = QuantMatrix {
        inputs: SIDE,
        outputs: SIDE,
        tiles: &vec![0; VALUES],
        scales: &[0.0; SIDE],
    };
    dequant::to_tiles(npu, matrix, GridMut::dense(&mut tiles(), SIDE / 32))
}
