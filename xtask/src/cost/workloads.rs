//! The kernels that are modelled, called as their users call them.

use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockWeights, Context, Expert, PassInputs, Projection,
};
use hexagon_ops::half::f16;
use hexagon_ops::hvx_hmx_sys::Tile;
use hexagon_ops::hvx_hmx_sys::count::{self, Mode};
use hexagon_ops::hvx_hmx_sys::model::Vtcm;
use hexagon_ops::{Error, Grid, GridMut, Npu, Workers, block, cast, convert, dequant, exp2};

use super::rates::VTCM_BYTES;

/// Tokens in one latent frame of 832x480.
const FRAME_TOKENS: usize = 1560;
/// The side of the square matrix that the element-wise kernels are counted on.
const SIDE: usize = 1536;
/// Values in that matrix.
pub const VALUES: usize = SIDE * SIDE;

/// Wan2.1 1.3B with DCM's adapter.
pub fn wan() -> BlockShape {
    BlockShape::new(12, 128, 8960).with_detail_rank(128)
}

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
pub fn counted<E: std::error::Error + Send + Sync + 'static>(
    mode: Mode,
    workers: &dyn Workers,
    kernel: impl FnOnce(&mut Npu<'_>) -> Result<(), E>,
) -> anyhow::Result<()> {
    let mut vtcm = Vtcm::new(VTCM_BYTES);
    let mut vtcm = vtcm.lock();
    Ok(count::record(mode, || {
        kernel(&mut Npu::new(&mut vtcm, workers))
    })?)
}

/// Buffers are zero pages, which a dry run never touches.
fn with_weights<R>(
    shape: BlockShape,
    work: impl FnOnce(BlockWeights<'_>) -> Result<R, Error>,
) -> Result<R, Error> {
    let layout = BlockLayout::new(shape)?;
    let region = vec![0u32; layout.bytes() / 4];
    work(BlockWeights::new(&layout, bytemuck::cast_slice(&region))?)
}

/// One block, with the projection of its context.
pub fn block(
    npu: &mut Npu<'_>,
    shape: BlockShape,
    expert: Expert,
    tokens: usize,
    context_rows: usize,
) -> Result<(), Error> {
    let zeros = |count: usize| vec![0.0; count];
    let pass = PassInputs {
        tokens,
        expert,
        modulation: &zeros(6 * shape.dim()),
        rope: &zeros(tokens * shape.head_dim as usize),
        context: Context {
            rows: &zeros(context_rows * shape.dim()),
            last_row_count: 1,
        },
    };
    let scratch = &mut vec![0; block::range_scratch_bytes(&shape, tokens, context_rows)];
    let hidden = &mut zeros(tokens * shape.dim());
    with_weights(shape, |weights| {
        block::run_blocks(npu, [weights], &pass, hidden, scratch)
    })
}

fn tiles() -> Vec<Tile> {
    vec![Tile::default(); VALUES / 1024]
}

pub fn exp2(npu: &mut Npu<'_>) -> Result<(), Error> {
    let (from, mut to) = (vec![f16::ZERO; VALUES], vec![f16::ZERO; VALUES]);
    exp2::exp2(npu, Grid::dense(&from, SIDE), GridMut::dense(&mut to, SIDE))
}

/// The cast that a block uses.
pub fn cast(npu: &mut Npu<'_>) -> Result<(), Error> {
    let (from, mut to) = (vec![0f32; VALUES], tiles());
    convert::to_tiles(
        npu,
        Grid::dense(&from, SIDE),
        GridMut::dense(&mut to, SIDE / 32),
    )
}

pub fn exact_cast(npu: &mut Npu<'_>) -> Result<(), Error> {
    let (from, mut to) = (vec![0f32; VALUES], vec![f16::ZERO; VALUES]);
    cast::to_half(npu, Grid::dense(&from, SIDE), GridMut::dense(&mut to, SIDE))
}

pub fn dequant(npu: &mut Npu<'_>) -> Result<(), Error> {
    with_weights(wan(), |weights| {
        let matrix = weights.matrix(Projection::SelfQ);
        dequant::to_tiles(npu, matrix, GridMut::dense(&mut tiles(), SIDE / 32))
    })
}
