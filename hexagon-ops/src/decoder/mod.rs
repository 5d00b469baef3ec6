//! The video decoder's three kernels, on rows in [`Format::HalfTiles`].
//!
//! | | |
//! |---|---|
//! | Layout | That of [`heterovdiff_layout::decoder`], whose planner makes the steps |
//! | Alignment | 2048 bytes for each bank, 4 for the weights |
//! | Scratch | None beyond the banks. 4 MiB of VTCM serves Wan's VAE up to 3,584 pixels wide |
//! | Error | That of FP16: each value is rounded once, or twice with a residual |

mod attend;
mod convolve;
mod gather;
mod norm;
mod prepare;
mod tiling;

use bytemuck::Pod;
use heterovdiff_layout::LayoutError;
use heterovdiff_layout::decoder::{Buffer, Format, Record, Sources, Step, Work};
use hvx_hmx_sys::Tile;

use crate::tiled::SIDE;
use crate::{Error, Npu, Operation};

const MISALIGNED: LayoutError = LayoutError::Misaligned("a decoder buffer");

/// Runs the steps in `records`, which are those of [`Step::to_record`], in order.
///
/// # Errors
/// If the records are cut short, or as for [`run_step`].
pub fn run(
    npu: &mut Npu<'_>,
    records: &[u8],
    weights: &[u8],
    banks: &mut [&mut [u8]],
) -> Result<(), Error> {
    let (records, rest) = records.as_chunks::<{ size_of::<Record>() }>();
    Error::unless(rest.is_empty(), "decoder steps must be whole records")?;
    records.iter().try_for_each(|record| {
        let step = Step::from_record(&bytemuck::pod_read_unaligned(record))?;
        run_step(npu, &step, weights, banks)
    })
}

/// Runs one step on the banks of an arena.
///
/// # Errors
/// If the step does not fit the banks or the weights, VTCM is short, or a value overflows FP16.
pub fn run_step(
    npu: &mut Npu<'_>,
    step: &Step,
    weights: &[u8],
    banks: &mut [&mut [u8]],
) -> Result<(), Error> {
    step.check(Format::HalfTiles, weights.len())?;
    let (target, sources) = step.target.split(banks)?;
    let target = bytemuck::try_cast_slice_mut(target).map_err(|_| MISALIGNED)?;
    let call = StepInputs {
        rows: step.rows,
        width: step.width,
        weights,
        sources,
    };
    match &step.work {
        Work::Prepare(work) => npu.scope(Operation::DecoderPrepare, |npu| {
            prepare::run(npu, &call, work, target)
        }),
        Work::Convolve(work) => npu.scope(Operation::DecoderConvolve, |npu| {
            convolve::run(npu, &call, work, target)
        }),
        Work::Attend(work) => npu.scope(Operation::DecoderAttention, |npu| {
            attend::run(npu, &call, work, target)
        }),
    }
}

/// What a checked step reads.
struct StepInputs<'a, 'b> {
    rows: usize,
    width: usize,
    weights: &'a [u8],
    sources: Sources<'a, 'b>,
}

impl<'a> StepInputs<'a, '_> {
    /// Columns of tiles in a row.
    fn columns(&self) -> usize {
        self.width.div_ceil(SIDE)
    }

    fn tiles(&self, buffer: Buffer) -> Result<&'a [Tile], Error> {
        cast(self.sources.get(buffer)?)
    }
}

fn cast<T: Pod>(bytes: &[u8]) -> Result<&[T], Error> {
    Ok(bytemuck::try_cast_slice(bytes).map_err(|_| MISALIGNED)?)
}
