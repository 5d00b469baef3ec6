//! The video decoder's three kernels, on rows in [`Format::HalfTiles`].
//!
//! | | |
//! |---|---|
//! | Layout | That of [`heterovdiff_layout::decoder`], whose planner makes the steps |
//! | Alignment | 2048 bytes for each bank, 4 for the weights |
//! | Scratch | None beyond the banks. 4 MiB of VTCM serves Wan's VAE up to 3,584 pixels wide |
//! | Error | That of FP16: each value is rounded once, or twice with a residual. An integer operand is also rounded, to 2^-10 of the norm's mean gain or better |

mod arrival;
mod attend;
mod convolve;
mod fold;
mod fused;
mod gather;
mod halves;
mod integers;
mod norm;
mod prepare;
mod quantise;
mod shape;
mod sweep;
mod tiling;

use bytemuck::Pod;
use heterovdiff_layout::LayoutError;
use heterovdiff_layout::decoder::{Buffer, Format, Record, Sources, Step, Work};
use hvx_hmx_sys::Tile;

use self::convolve::Convolution;
use self::fused::Pair;
use crate::tiled::SIDE;
use crate::{Error, Npu, Operation};

const MISALIGNED: LayoutError = LayoutError::Misaligned("a decoder buffer");

/// Runs the steps in `records`, which are those of [`Step::to_record`], in order.
///
/// A step that prepares an operand and the convolution straight after it run as one kernel, which
/// is much faster. Unless the [precision](Npu::precision) is FP16, such a pair:
///
/// - folds an upsampling into the weights, and multiplies 16-bit integers after a norm and SiLU, so
///   its bits differ from those of two calls;
/// - needs older operands that were prepared with the same gain, as a plan's are;
/// - does not store the operand of a kernel of one frame, which a plan never reads again.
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
    let mut steps = records.iter().map(read).peekable();
    while let Some(step) = steps.next().transpose()? {
        if let Some(Ok(next)) = steps.peek()
            && let Some(pair) = Pair::new([&step, next], npu.precision(), weights, banks)
        {
            pair.run(npu)?;
            steps.next();
        } else {
            run_step(npu, &step, weights, banks)?;
        }
    }
    Ok(())
}

/// Cuts `records` wherever that changes nothing that [`run`] does. Records that are cut short stay
/// together, to be refused before any runs.
#[doc(hidden)]
pub fn pieces(records: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (whole, rest) = records.as_chunks::<{ size_of::<Record>() }>();
    let (whole, damaged) = match rest {
        [] => (whole, None),
        _ => (&[][..], Some(records)),
    };
    let pairs = whole.chunk_by(|a, b| matches!([a, b].map(read), [Ok(a), Ok(b)] if a.feeds(&b)));
    pairs.map(<[_]>::as_flattened).chain(damaged)
}

fn read(record: &[u8; size_of::<Record>()]) -> Result<Step, LayoutError> {
    Step::from_record(&bytemuck::pod_read_unaligned(record))
}

/// Runs one step on the banks of an arena. A convolution by itself is FP16 at every precision.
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
    let target = cast_mut(target)?;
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
            let [a, b, c] = work.operands;
            let mut read = [None; 4];
            for (bytes, buffer) in read.iter_mut().zip([a, b, c, work.residual]) {
                *bytes = buffer.map(|buffer| sources.get(buffer)).transpose()?;
            }
            let (threads, vtcm) = npu.parts();
            Convolution::new(step, work, weights, read)?.run(&threads, vtcm, None, target)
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

fn cast_mut<T: Pod>(bytes: &mut [u8]) -> Result<&mut [T], Error> {
    Ok(bytemuck::try_cast_slice_mut(bytes).map_err(|_| MISALIGNED)?)
}
