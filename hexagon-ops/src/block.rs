//! A whole transformer block: self-attention, cross-attention and a feed-forward layer.
//!
//! These functions write Wan's block into the scratch as a [program](crate::program), and run that.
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

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::program::{self, Builder, Cause, Element, Record, limits};
use heterovdiff_layout::wan::{BlockProgram, Part, Stage, Stages, slot};
use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockWeights, Context, Expert, LayoutError, PassInputs, Projection,
};
use hvx_hmx_sys::Tile;

use crate::arena::{ALIGN, Arena};
use crate::program::{Buffer, Note, Prepared};
use crate::tiled::SIDE;
use crate::{Error, Npu, Operation};

/// The scratch starts with the program and its plan.
const HEADER_BYTES: usize = size_of::<[(Record, Note); BlockProgram::MAX_OPERATIONS]>() + ALIGN;
/// Operations that a size query makes room for at first, in 16 KiB of stack. Only a pass whose
/// feed-forward layer has over 2^29 values needs more.
const USUAL_OPERATIONS: usize = 32;

/// Bytes of scratch for [`project_context`] and [`forward`]: 12.25 KiB a token for Wan2.1 1.3B.
#[must_use]
pub fn scratch_bytes(shape: &BlockShape, tokens: usize, context_rows: usize) -> usize {
    // A run refuses a shape or a size that is out of range, and says why.
    let Ok(layout) = &BlockLayout::new(*shape) else {
        return HEADER_BYTES;
    };
    let most_tokens = limits::END / size_of::<f32>() / shape.dim() / SIDE * SIDE;
    let planned = |expert, part| {
        let block = BlockProgram {
            layout,
            expert,
            tokens: tokens.clamp(1, most_tokens.min(PassInputs::MAX_TOKENS)),
            context_rows: context_rows.clamp(1, Context::MAX_ROWS),
            last_row_count: 1,
            hidden: Element::F32,
            sparsity: None,
        };
        plan_on_stack::<USUAL_OPERATIONS>(&block, part)
            .or_else(|| plan_on_stack::<{ BlockProgram::MAX_OPERATIONS }>(&block, part))
    };
    let all = Expert::ALL
        .map(|expert| planned(expert, Part::Context).max(planned(expert, Part::Forward)));
    HEADER_BYTES.saturating_add(all.into_iter().flatten().max().unwrap_or(0))
}

/// The scratch of `part`, if it has at most `N` operations.
#[inline(never)]
fn plan_on_stack<const N: usize>(block: &BlockProgram<'_>, part: Part) -> Option<usize> {
    // As one tuple, both would be built and then copied, in twice the stack.
    let mut records = [Record::EMPTY; N];
    let mut notes = [Note::default(); N];
    let mut builder = Builder::in_place(&mut records);
    block.describe(part, &mut builder);
    Some(Prepared::with_notes(builder.program().ok()?, &mut notes).scratch_bytes())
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
    let mut checked = None;
    blocks.into_iter().try_for_each(|weights| {
        let (shape, rows) = (weights.layout().shape(), context_rows(&weights, pass)?);
        // Sizing the scratch plans four programs, so neighbours of one shape share the check.
        if checked.replace(*shape) != Some(*shape) {
            let (needed, found) = (range_scratch_bytes(shape, pass.tokens, rows), scratch.len());
            if found < needed {
                return Err(Error::Scratch { needed, found });
            }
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
/// They depend only on the block, the expert and the context, so they can be kept from one sampling
/// step to the next. `keys_values` has [`context_bytes`] bytes. It may be moved only by multiples
/// of 2,048.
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
    let cache = cache_within(weights, pass, keys_values)?;
    let cache = Buffer::writable(&mut keys_values[cache]);
    run(npu, Part::Context, weights, pass, cache, &mut [], scratch)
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
    let cache = Buffer::read_only(&keys_values[cache_within(weights, pass, keys_values)?]);
    let values = pass.tokens * weights.layout().shape().dim();
    Error::check_len("hidden state", values, hidden.len())?;
    run(npu, Part::Forward, weights, pass, cache, hidden, scratch)
}

/// Also checks `pass`.
fn context_rows(weights: &BlockWeights<'_>, pass: &PassInputs<'_>) -> Result<usize, Error> {
    let shape = weights.layout().shape();
    pass.validate(shape)?;
    Ok(pass.context.rows.len() / shape.dim())
}

/// The bytes of `keys_values` that are aligned for tiles. Also checks `pass`.
fn cache_within(
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    keys_values: &[u8],
) -> Result<Range<usize>, Error> {
    let needed = context_bytes(weights.layout().shape(), context_rows(weights, pass)?);
    let found = keys_values.len().min(needed);
    Error::check_len("context keys and values", needed, found)?;
    Ok(keys_values.as_ptr().addr().wrapping_neg() % ALIGN..needed)
}

fn run(
    npu: &mut Npu<'_>,
    part: Part,
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    cache: Buffer<'_>,
    hidden: &mut [f32],
    scratch: &mut [u8],
) -> Result<(), Error> {
    let outcome = plan_and_run(npu, part, weights, pass, cache, hidden, scratch);
    // The program and its plan were stored there, and the next kernel's DMA may be given those lines.
    npu.clean(&scratch[..HEADER_BYTES.min(scratch.len())]);
    outcome
}

fn plan_and_run(
    npu: &mut Npu<'_>,
    part: Part,
    weights: &BlockWeights<'_>,
    pass: &PassInputs<'_>,
    cache: Buffer<'_>,
    hidden: &mut [f32],
    scratch: &mut [u8],
) -> Result<(), Error> {
    let (block, found) = (BlockProgram::new(weights.layout(), pass), scratch.len());
    let short = |_| Error::Scratch {
        needed: scratch_bytes(block.layout.shape(), block.tokens, block.context_rows),
        found,
    };
    let mut arena = Arena::new(scratch);
    // So that the program shares no cache line with a buffer before the scratch.
    arena.align();
    let records = arena.take(BlockProgram::MAX_OPERATIONS).map_err(short)?;
    let notes = arena.take(BlockProgram::MAX_OPERATIONS).map_err(short)?;
    let mut builder = Builder::in_place(records);
    let labels = &labels(&block.describe(part, &mut builder));
    let program = builder.program().map_err(|stop| error(labels, stop))?;
    let prepared = Prepared::with_notes(program, notes).with_labels(labels);
    let scratch = arena.take(prepared.scratch_bytes()).map_err(short)?;

    let mut buffers = [(); slot::CACHE + 1].map(|()| Buffer::read_only(&[]));
    buffers[slot::WEIGHTS] = Buffer::read_only(weights.region());
    buffers[slot::HIDDEN] = Buffer::writable(cast_slice_mut(hidden));
    buffers[slot::MODULATION] = Buffer::read_only(cast_slice(pass.modulation));
    buffers[slot::ROPE] = Buffer::read_only(cast_slice(pass.rope));
    buffers[slot::CONTEXT] = Buffer::read_only(cast_slice(pass.context.rows));
    buffers[slot::CACHE] = cache;
    let outcome = prepared.run(npu, &mut buffers, &[], scratch);
    outcome.map_err(|stop| error(labels, stop))
}

/// What [`Prepared::with_labels`] takes for a block's program.
#[doc(hidden)]
#[must_use]
pub fn labels(stages: &Stages) -> [u8; BlockProgram::MAX_OPERATIONS] {
    use Projection::*;
    // A norm is fused into the projection before it, so it counts as part of that.
    stages.map(|stage| match stage {
        Stage::Norm(CrossQ) | Stage::Projection(SelfOut) => Operation::SelfOut,
        Stage::Norm(FfnUp) | Stage::Projection(CrossOut) => Operation::CrossOut,
        Stage::Norm(_) => Operation::SelfNorm,
        Stage::Projection(SelfQ) => Operation::SelfQ,
        Stage::Projection(SelfK) => Operation::SelfK,
        Stage::Projection(SelfV) => Operation::SelfV,
        Stage::SelfAttention => Operation::SelfAttention,
        Stage::Selection => Operation::SelfSelection,
        Stage::Coarse => Operation::SelfCoarse,
        Stage::Projection(CrossQ) => Operation::CrossQ,
        Stage::Projection(CrossK | CrossV) => Operation::Context,
        Stage::CrossAttention => Operation::CrossAttention,
        Stage::Projection(FfnUp) => Operation::FfnUp,
        Stage::Projection(FfnDown) => Operation::FfnDown,
    } as u8)
}

/// Why a block's program stopped, with the stage's name in place of the operation's number.
fn error(labels: &[u8], stop: program::Error) -> Error {
    let stage = Operation::labelled(labels, stop.operation).unwrap_or(Operation::Rows);
    match stop.cause {
        Cause::Overflow => Error::Overflow(stage),
        Cause::NotFinite => Error::NotFinite(stage),
        Cause::Short {
            what: "VTCM",
            needed,
            found,
        } => Error::Vtcm { needed, found },
        Cause::Short { needed, found, .. } => Error::Scratch { needed, found },
        // The checks of a pass leave no other rule of programs to break.
        _ => LayoutError::Shape("the hidden state must have under 2 GiB").into(),
    }
}
