//! A whole transformer block: self-attention, cross-attention and a feed-forward layer.
//!
//! The hidden state is FP32, row-major, and updated in place. Everything between two updates stays
//! in FP16 tiles. No bit of the result depends on the workers, on the size of VTCM or on what the
//! scratch held.
//!
//! | | |
//! |---|---|
//! | Layout | [`BlockWeights`] and [`PassInputs`] |
//! | Alignment | That of the element types |
//! | Scratch | [`scratch_bytes`] or [`range_scratch_bytes`]. 4 MiB of VTCM is enough for any shape |
//! | Error | Relative L2 of the update against FP64: 0.3% on the same INT8 weights, and 2% on the normally distributed weights that they were made from |

mod inputs;
mod layers;
mod scratch;

use heterovdiff_layout::{BlockShape, BlockVector, BlockWeights, PassInputs, Projection};
use hvx_hmx_sys::Tile;

use self::inputs::Block;
use self::layers::Layers;
use self::scratch::Scratch;
use crate::arena::{ALIGN, Arena};
use crate::gemm::{Finish, Output};
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut, Npu, Operation, convert};

/// Bytes of scratch for [`project_context`] and [`forward`]: 12.25 KiB a token for Wan2.1 1.3B.
#[must_use]
pub fn scratch_bytes(shape: &BlockShape, tokens: usize, context_rows: usize) -> usize {
    Scratch::bytes(shape, tokens.max(context_rows))
}

/// Bytes of scratch for [`run_blocks`].
#[must_use]
pub fn range_scratch_bytes(shape: &BlockShape, tokens: usize, context_rows: usize) -> usize {
    scratch_bytes(shape, tokens, context_rows).saturating_add(context_bytes(shape, context_rows))
}

/// Runs `blocks` in order on `hidden`: [`project_context`], then [`forward`], for each.
///
/// # Errors
/// As those two.
pub fn run_blocks<'w>(
    npu: &mut Npu<'_>,
    blocks: impl IntoIterator<Item = BlockWeights<'w>>,
    pass: &PassInputs<'_>,
    hidden: &mut [f32],
    scratch: &mut [u8],
) -> Result<(), Error> {
    blocks.into_iter().try_for_each(|weights| {
        let block = Block::new(&weights, pass)?;
        let (shape, rows) = (block.shape, block.context_rows());
        let (needed, found) = (range_scratch_bytes(shape, pass.tokens, rows), scratch.len());
        if found < needed {
            return Err(Error::Scratch { needed, found });
        }
        let (keys_values, scratch) = scratch.split_at_mut(context_bytes(shape, rows));
        project_context(npu, &weights, pass, keys_values, scratch)?;
        forward(npu, &weights, pass, keys_values, hidden, scratch)
    })
}

/// Bytes of one block's cross-attention keys and values.
#[must_use]
pub fn context_bytes(shape: &BlockShape, context_rows: usize) -> usize {
    let row_tiles = context_rows.div_ceil(SIDE);
    let row_bytes = (shape.dim() / SIDE).saturating_mul(2 * size_of::<Tile>());
    row_tiles.saturating_mul(row_bytes).saturating_add(ALIGN)
}

/// Makes the keys and values that [`forward`] attends to.
///
/// They depend only on the block, the expert and the context, so they can be kept from step to
/// step. `keys_values` has [`context_bytes`] bytes. It may be moved only by multiples of 2,048.
///
/// # Errors
/// If a buffer does not suit the shape, VTCM is short, a value is not finite or a result overflows
/// FP16.
pub fn project_context(
    npu: &mut Npu<'_>,
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    keys_values: &mut [u8],
    scratch: &mut [u8],
) -> Result<(), Error> {
    let block = Block::new(weights, pass)?;
    let context = Grid::dense(pass.context.rows, block.dim);
    let (rows, op) = (context.rows(), Operation::Context);
    let start = block.context_start(keys_values)?;
    let [keys, values] = Arena::new(&mut keys_values[start..]).take_each(block.tiles(rows))?;
    let scratch = Scratch::new(block.shape, rows, scratch)?;

    let mut tiles = block.plain(scratch.normalised, rows);
    npu.scope(op, |npu| {
        convert::tile(npu, context, tiles.reborrow().into_plain())
    })?;
    let norm = block.rms_norm(BlockVector::CrossKGain, None);
    for (projection, to, finish) in [
        (Projection::CrossK, keys, norm),
        (Projection::CrossV, values, Finish::Transpose),
    ] {
        let product = block.product(projection, tiles.as_tiled(), rows);
        let output = Output::tiles(block.by_head(to, rows), finish);
        product.run(npu, op, output, scratch.low_rank)?;
    }
    Ok(())
}

/// Runs one block on `hidden`, `[tokens][dim]`.
///
/// `keys_values` comes from [`project_context`], with the same weights, expert and context.
///
/// # Errors
/// If a buffer does not suit the shape, which changes nothing. If VTCM is short, a value is not
/// finite or a result overflows FP16, which may leave `hidden` partly updated.
pub fn forward(
    npu: &mut Npu<'_>,
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    keys_values: &[u8],
    hidden: &mut [f32],
    scratch: &mut [u8],
) -> Result<(), Error> {
    let block = Block::new(weights, pass)?;
    Error::check_len("hidden state", pass.tokens * block.dim, hidden.len())?;
    let context_bytes = 2 * block.tiles(block.context_rows()) * size_of::<Tile>();
    let start = block.context_start(keys_values)?;
    let context = bytemuck::cast_slice(&keys_values[start..][..context_bytes]);
    let scratch = Scratch::new(block.shape, pass.tokens, scratch)?;
    let (attention, feed_forward) = (block.modulation(0), block.modulation(3));

    let mut layers = Layers {
        block,
        hidden: GridMut::dense(hidden, block.dim),
        normalised: block.plain(scratch.normalised, pass.tokens),
        wide: scratch.wide,
        low_rank: scratch.low_rank,
    };
    layers.self_attention(npu, attention)?;
    layers.cross_attention(npu, context, feed_forward.norm)?;
    layers.feed_forward(npu, feed_forward.gate)
}
