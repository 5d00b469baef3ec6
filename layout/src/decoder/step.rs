//! The three kernels that an engine provides.

use core::ops::Range;

use super::{Buffer, Format};
use crate::{LayoutError, MatrixLayout, tile};

/// The most channels that a value may have.
pub const MAX_CHANNELS: usize = 512;
/// The most pixels that a frame may have on a side.
pub const MAX_SIDE: usize = 16_384;

/// What happens to each pixel before a convolution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    /// Nothing.
    #[default]
    None,
    /// `gain * x / rms(x)` over the channels; a pixel of zeros stays zero.
    Norm,
    /// [`Activation::Norm`], then SiLU.
    NormSilu,
}

/// The extent of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// Frames seen, the current one included: 1 to 3.
    pub time: usize,
    /// Pixels seen along each axis: 1 or 3.
    pub side: usize,
    /// Input channels.
    pub inputs: usize,
    /// Output channels.
    pub outputs: usize,
}

impl Kernel {
    /// The pixels that one output pixel sees.
    #[must_use]
    pub const fn taps(&self) -> usize {
        self.time * self.side * self.side
    }

    /// The matrix at `offset` of the weight region. Its inputs are ordered `[time][y][x][channel]`,
    /// oldest frame first, with the channels padded to a multiple of 32.
    #[must_use]
    pub const fn matrix(&self, offset: usize) -> MatrixLayout {
        MatrixLayout {
            offset,
            inputs: self.taps() * tile::padded(self.inputs),
            outputs: tile::padded(self.outputs),
        }
    }

    /// The bytes of the FP32 bias that follows the matrix at `offset`.
    #[must_use]
    pub const fn bias(&self, offset: usize) -> Range<usize> {
        channel_floats(self.matrix(offset).scales().end, self.outputs)
    }

    pub(super) fn is_valid(&self) -> bool {
        (1..=3).contains(&self.time)
            && matches!(self.side, 1 | 3)
            && is_channel_count(self.inputs)
            && is_channel_count(self.outputs)
    }
}

/// The bytes of one FP32 number for each of `channels`, padding included.
pub(super) const fn channel_floats(offset: usize, channels: usize) -> Range<usize> {
    offset..offset + tile::padded(channels) * size_of::<f32>()
}

pub(super) fn is_channel_count(channels: usize) -> bool {
    (1..=MAX_CHANNELS).contains(&channels)
}

/// Turns rows of a value into rows of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prepare {
    /// Channels of a pixel.
    pub channels: usize,
    /// What happens to each pixel.
    pub activation: Activation,
    /// Where a norm's gain lies in the weight region.
    pub gain: usize,
    /// Whether each source pixel becomes 2x2.
    pub upsample: bool,
    /// Whether the first row written is the second copy of its source row.
    pub odd_start: bool,
    /// The value's rows.
    pub source: Buffer,
}

impl Prepare {
    /// The source row or pixel that `index` of the target shows, for a target that starts evenly.
    #[must_use]
    pub const fn shrink(&self, index: usize) -> usize {
        index >> self.upsample as usize
    }

    /// The row of `source` that row `row` of the target shows.
    #[must_use]
    pub const fn source_row(&self, row: usize) -> usize {
        self.shrink(row + self.odd_start as usize)
    }

    /// The bytes of the FP32 gain in the weight region.
    #[must_use]
    pub const fn gain_bytes(&self) -> Range<usize> {
        channel_floats(self.gain, self.channels)
    }
}

/// Computes rows of a value: the convolution, plus the bias, plus the residual, then the ReLU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolve {
    /// The extent.
    pub kernel: Kernel,
    /// Where the matrix lies in the weight region.
    pub weights: usize,
    /// Which of the frames that the operation makes from one is this: 0 or 1.
    pub part: usize,
    /// The operand under each time tap, oldest first. A frame before the clip is `None`: all zero.
    pub operands: [Option<Buffer>; 3],
    /// Rows in each operand. Any row before or after them is zero.
    pub operand_rows: usize,
    /// Whether the operands begin one row above the target.
    pub row_above: bool,
    /// A value of the target's shape to add.
    pub residual: Option<Buffer>,
    /// Whether negative results become zero.
    pub relu: bool,
}

impl Convolve {
    /// The operand row under kernel row `tap` for target row `row`, unless it is zero padding.
    #[must_use]
    pub fn operand_row(&self, row: usize, tap: usize) -> Option<usize> {
        (row + tap + usize::from(self.row_above))
            .checked_sub(self.kernel.side / 2)
            .filter(|&found| found < self.operand_rows)
    }
}

/// One head of attention among all the pixels of a frame, scaled by `1 / sqrt(channels)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attend {
    /// Channels of the head.
    pub channels: usize,
    /// The query, key and value, each a value of the target's shape.
    pub sources: [Buffer; 3],
}

/// Which kernel a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Value to operand.
    Prepare(Prepare),
    /// Operands to value.
    Convolve(Convolve),
    /// Values to value.
    Attend(Attend),
}

/// One kernel run. It writes all of `target`, which overlaps nothing that it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The index of the program's operation that this is a part of.
    pub op: usize,
    /// Rows written.
    pub rows: usize,
    /// Pixels in each.
    pub width: usize,
    /// Where they go.
    pub target: Buffer,
    /// What they are.
    pub work: Work,
}

impl Step {
    /// Arithmetic operations in the step's matrix products, a multiply-add counting as two.
    #[must_use]
    pub fn operations(&self) -> u64 {
        let pixels = self.rows as u64 * self.width as u64;
        match self.work {
            Work::Prepare(_) => 0,
            Work::Convolve(Convolve { kernel, .. }) => {
                2 * pixels * (kernel.taps() * kernel.inputs * kernel.outputs) as u64
            }
            Work::Attend(attend) => 4 * pixels * pixels * attend.channels as u64,
        }
    }

    /// Whether this step prepares the newest operand of `next`. The NPU runs such a pair as one
    /// kernel, whose bits differ from those of the two, so nothing may come between them.
    #[doc(hidden)]
    #[must_use]
    pub fn feeds(&self, next: &Self) -> bool {
        let (Work::Prepare(_), Work::Convolve(work)) = (self.work, next.work) else {
            return false;
        };
        work.operands.into_iter().flatten().last() == Some(self.target)
    }

    /// The target, then every buffer that it reads.
    pub fn buffers(&self) -> impl Iterator<Item = Buffer> + use<> {
        let ([a, b, c], d) = match self.work {
            Work::Prepare(work) => ([None; 3], Some(work.source)),
            Work::Convolve(work) => (work.operands, work.residual),
            Work::Attend(work) => (work.sources.map(Some), None),
        };
        [Some(self.target), a, b, c, d].into_iter().flatten()
    }

    /// Checks that every buffer has the size that the shape implies and that the weights are within
    /// a region of `weights_len` bytes, so that a kernel may index them without overflow.
    ///
    /// # Errors
    /// If not.
    pub fn check(&self, format: Format, weights_len: usize) -> Result<(), LayoutError> {
        let is_side = |side| (1..=MAX_SIDE).contains(&side);
        let holds = |buffer: &Buffer, rows: usize, row_bytes: usize| {
            buffer.offset.is_multiple_of(128) && rows.checked_mul(row_bytes) == Some(buffer.len)
        };
        let is_value = |buffer: &Buffer, channels| {
            holds(buffer, self.rows, format.value_row(self.width, channels))
        };
        let is_operand = |buffer: &Buffer, rows, channels| {
            holds(buffer, rows, format.operand_row(self.width, channels))
        };
        let in_weights = |offset: usize, len: usize| {
            offset.is_multiple_of(128) && offset <= weights_len && len <= weights_len - offset
        };
        let valid = is_side(self.rows)
            && is_side(self.width)
            && match &self.work {
                Work::Prepare(work) => {
                    is_channel_count(work.channels)
                        && (!work.upsample || self.width.is_multiple_of(2))
                        && is_operand(&self.target, self.rows, work.channels)
                        && holds(
                            &work.source,
                            work.source_row(self.rows - 1) + 1,
                            format.value_row(work.shrink(self.width), work.channels),
                        )
                        && (work.activation == Activation::None
                            || in_weights(work.gain, channel_floats(0, work.channels).end))
                }
                Work::Convolve(work) => {
                    let Kernel {
                        time,
                        inputs,
                        outputs,
                        ..
                    } = work.kernel;
                    work.kernel.is_valid()
                        && in_weights(work.weights, work.kernel.bias(0).end)
                        && is_value(&self.target, outputs)
                        && work.residual.iter().all(|buffer| is_value(buffer, outputs))
                        && work.operands[time - 1].is_some()
                        && work.operands[..time].is_sorted_by_key(Option::is_some)
                        && work.operands[time..].iter().all(Option::is_none)
                        && is_side(work.operand_rows)
                        && work
                            .operand_row(self.rows - 1, work.kernel.side / 2)
                            .is_some()
                        && (work.operands.iter().flatten())
                            .all(|buffer| is_operand(buffer, work.operand_rows, inputs))
                }
                Work::Attend(work) => {
                    is_channel_count(work.channels)
                        && holds(
                            &self.target,
                            self.rows * format.attention_room(),
                            format.value_row(self.width, work.channels),
                        )
                        && work
                            .sources
                            .iter()
                            .all(|buffer| is_value(buffer, work.channels))
                }
            };
        valid.then_some(()).ok_or(LayoutError::Shape(
            "a decoder step must agree with its buffers and weights",
        ))
    }
}
