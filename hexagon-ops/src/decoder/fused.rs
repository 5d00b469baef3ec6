//! A [`Prepare`] and the convolution that it feeds, as one kernel.
//!
//! The value is prepared as its rows arrive, while HMX multiplies the rows before. Only the pair
//! knows both what is done to the value and the weights, so only the pair can fold an upsampling
//! into them, or bound the operand for integer HMX. Operands stay FP16 in memory.

use core::mem;

use heterovdiff_layout::decoder::{Activation, Buffer, Convolve, Format, Prepare, Step, Work};
use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::Tile;

use super::cast_mut;
use super::convolve::{Convolution, Fusion};
use super::prepare::Preparation;
use super::quantise::Quantiser;
use super::shape::Fold;
use crate::tiled::SIDE;
use crate::{Error, GridMut, Npu, Operation};

pub(super) struct Pair<'a> {
    prepare: Prepare,
    /// Pixels in a row of the operand and the target.
    width: usize,
    weights: &'a [u8],
    /// Its newest frame is the source.
    convolution: Convolution<'a>,
    operand: &'a mut [Tile],
    /// Whether a later step may read the operand.
    stores_operand: bool,
    target: &'a mut [Tile],
}

impl<'a> Pair<'a> {
    /// Nothing, if the two steps must run apart. That includes every pair with a fault.
    pub(super) fn new(
        [first, second]: [&Step; 2],
        precision: Precision,
        weights: &'a [u8],
        banks: &'a mut [&mut [u8]],
    ) -> Option<Self> {
        let (Work::Prepare(prepare), Work::Convolve(work)) = (first.work, second.work) else {
            return None;
        };
        let is_sound = |step: &Step| step.check(Format::HalfTiles, weights.len()).is_ok();
        let (kernel, rows_above) = (work.kernel, usize::from(work.row_above));
        let fuses = first.feeds(second)
            && is_sound(first)
            && is_sound(second)
            && (first.width, prepare.channels) == (second.width, kernel.inputs)
            && (prepare.upsample || !prepare.odd_start)
            // The convolution must pass over every row that is prepared.
            && rows_above <= kernel.side / 2
            && first.rows <= rows_above + second.rows + kernel.side / 2;
        let folds = precision != Precision::F16 && can_fold(&prepare, &work, second.rows);
        if !fuses || (prepare.upsample && !folds) {
            return None;
        }
        let mut read = [None, None, None, work.residual];
        read[..3].copy_from_slice(&work.operands);
        read[kernel.time - 1] = Some(prepare.source);
        let ([operand, target], read) = borrow(banks, [first.target, second.target], read)?;
        let mut convolution = Convolution::new(second, &work, weights, read).ok()?;
        if prepare.upsample {
            let shape = &mut convolution.shape;
            shape.lines = prepare.source_row(first.rows - 1) + 1;
            shape.rows_above += usize::from(prepare.odd_start);
            shape.fold = Fold::Rows;
            // Otherwise the pixels of a column are not all first copies, or all second ones.
            if shape.columns == 2 * (first.width / 2).div_ceil(SIDE) {
                (shape.fold, shape.columns) = (Fold::RowsAndColumns, shape.columns / 2);
            }
        }
        Some(Self {
            prepare,
            width: first.width,
            weights,
            convolution,
            operand: cast_mut(operand).ok()?,
            stores_operand: kernel.time > 1 || precision == Precision::F16,
            target: cast_mut(target).ok()?,
        })
    }

    pub(super) fn run(mut self, npu: &mut Npu<'_>) -> Result<(), Error> {
        let shape = self.convolution.shape;
        if shape.fold == Fold::Rows {
            return self.widen_first(npu);
        }
        // With one tile of outputs or one tap, the epilogue would cost what the steps save.
        let wants_integers = npu.precision() != Precision::F16
            && self.prepare.activation == Activation::NormSilu
            && shape.fold == Fold::None
            && shape.side > 1
            && shape.outputs > 1;
        npu.scope(Operation::DecoderConvolve, |npu| {
            let (threads, mut vtcm) = npu.parts();
            let width = self.prepare.shrink(self.width);
            let preparation =
                Preparation::load(&threads, &mut vtcm, &self.prepare, self.weights, width)?;
            let quantiser = wants_integers
                .then(|| Quantiser::new(&threads, preparation.gain(), self.prepare.channels))
                .flatten();
            self.convolution.shape.is_integer = quantiser.is_some();
            let fusion = Fusion {
                preparation,
                operand: self.stores_operand.then_some(self.operand),
                quantiser,
            };
            (self.convolution).run(&threads, vtcm, Some(fusion), self.target)
        })
    }

    /// Doubles the pixels of each row into the operand's memory, and leaves only the rows to fold.
    fn widen_first(self, npu: &mut Npu<'_>) -> Result<(), Error> {
        let mut convolution = self.convolution;
        let shape = convolution.shape;
        let lines = &mut self.operand[..shape.lines * shape.columns * shape.depth];
        npu.scope(Operation::DecoderPrepare, |npu| {
            let (threads, mut vtcm) = npu.parts();
            let preparation =
                Preparation::load(&threads, &mut vtcm, &self.prepare, self.weights, self.width)?;
            let to = GridMut::dense(lines, shape.columns * shape.depth);
            preparation.widen(&threads, vtcm, convolution.frames[0], to)
        })?;
        convolution.frames[0] = lines;
        npu.scope(Operation::DecoderConvolve, |npu| {
            let (threads, vtcm) = npu.parts();
            convolution.run(&threads, vtcm, None, self.target)
        })
    }
}

/// Whether the kernel is 3x3 on one frame, and no zero padding parts the two copies of a row.
fn can_fold(prepare: &Prepare, work: &Convolve, rows: usize) -> bool {
    let ends_on_second_copy =
        (work.operand_rows + usize::from(prepare.odd_start)).is_multiple_of(2);
    (work.kernel.time, work.kernel.side) == (1, 3)
        && (work.row_above || !prepare.odd_start)
        && (work.operand_row(rows - 1, 2).is_some() || ends_on_second_copy)
}

type Borrowed<'a> = ([&'a mut [u8]; 2], [Option<&'a [u8]>; 4]);

/// Nothing, if a buffer is outside `banks` or overlaps another that is written.
fn borrow<'a>(
    banks: &'a mut [&mut [u8]],
    written: [Buffer; 2],
    read: [Option<Buffer>; 4],
) -> Option<Borrowed<'a>> {
    let (mut targets, mut sources): Borrowed<'a> = Default::default();
    let mut lend = |bank: usize, start: usize, bytes: &'a [u8]| {
        for (source, buffer) in sources.iter_mut().zip(read) {
            if let Some(buffer) = buffer.filter(|it| it.bank == bank && it.offset >= start) {
                *source = source.or(bytes.get(buffer.offset - start..buffer.bytes().end - start));
            }
        }
    };
    let is_reversed = usize::from(written[0].offset > written[1].offset);
    for (bank, bytes) in banks.iter_mut().enumerate() {
        let (mut start, mut rest) = (0, &mut **bytes);
        for index in [is_reversed, 1 - is_reversed] {
            let buffer = written[index];
            if buffer.bank == bank {
                let gap = buffer.offset.checked_sub(start)?;
                let (before, after) = mem::take(&mut rest).split_at_mut_checked(gap)?;
                lend(bank, start, before);
                (targets[index], rest) = after.split_at_mut_checked(buffer.len)?;
                start = buffer.bytes().end;
            }
        }
        lend(bank, start, rest);
    }
    let is_whole = targets.iter().all(|target| !target.is_empty())
        && sources.map(|it| it.is_some()) == read.map(|it| it.is_some());
    is_whole.then_some((targets, sources))
}
