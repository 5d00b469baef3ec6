//! GEMM on integer HMX, which reads the stored INT8 tiles as they are, 64 columns a step.
//!
//! Rows and results are FP16 in memory, as for the FP16 GEMM. They are integers only in VTCM,
//! between two more stages of its pipeline, so quantising makes no pass through memory:
//!
//! ```text
//! DMA in -> HVX quantises -> HMX multiplies -> HVX rescales -> HVX epilogue -> DMA out
//! ```
//!
//! [`quantise`] gives each row a scale, [`window`] proves that 16 bits of each sum are enough, and
//! [`rescale`] turns those into FP16. Its guard rejects the row tiles that came out too coarse, which
//! the caller then makes again with more bits.

mod octet;
mod panel;
mod plan;
mod quantise;
mod rescale;
#[cfg(test)]
mod tests;
mod weights;
mod window;

use core::mem;
use core::ops::Range;

use heterovdiff_layout::program::Precision;
use hvx_hmx_sys::Tile;

use self::octet::OCTETS;
pub(crate) use self::panel::IntegerPanel;
use self::plan::Extent;
use self::quantise::{RowScales, quantise_jobs};
use self::rescale::{Rescale, SAMPLE};
use self::weights::Resident;
use super::epilogue::{Addend, Finish, Output};
use super::linear::Linear;
use super::plan::Side;
use super::results::{ResultBlock, Results, Stages};
use super::stream::{GemmStream, LeftOperand};
use crate::arena::Arena;
use crate::jobs::Jobs;
use crate::lead::Lead;
use crate::pipeline::{grid, grid_mut, pieces, rows_of};
use crate::tiled::{SIDE, Tiled};
use crate::{Error, Npu};

/// The error of 16-bit sums grows as the root of the inputs. Here it is 0.08%.
const MOST_INPUTS: usize = 4608;
/// An adapter's products are FP16, so a larger one would leave little to gain.
const MOST_RANK: usize = 1024;
/// A layer of at most so many weights and rows takes tens of microseconds in any arithmetic. It takes
/// integers even at a loss, so that small models and the self-test run what large models do.
const SMALL: [usize; 2] = [5 << 16, 2048];
/// By default it must also have at most so many inputs, or so many outputs. That leaves out the
/// smallest published language and vision models, whose users did not ask for that loss.
const THIN: [usize; 2] = [256, 128];

/// Of each activation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bits {
    Eight,
    Sixteen,
}

impl Bits {
    /// Those to try in turn, for a layer of `rows` rows. It must not depend on VTCM.
    pub(super) fn to_try(
        precision: Precision,
        linear: &Linear<'_>,
        output: &Output<'_>,
        rows: usize,
    ) -> &'static [Self] {
        // Reading and writing a residual takes as long as 16 bits do. And such a layer's inputs, an
        // activation's or attention's results, have the long tails that 8 bits hold worst.
        let adds = output.residual.is_some() && !matches!(output.addend, Addend::Zero);
        let tries: &[Self] = match precision {
            _ if !suits(linear) => return &[],
            Precision::Int8 if !adds => &[Self::Eight, Self::Sixteen],
            Precision::Int8 | Precision::Int16 => &[Self::Sixteen],
            _ => return &[],
        };
        let (inputs, outputs) = (linear.inputs(), linear.outputs());
        let is_thin = inputs <= THIN[0] || outputs <= THIN[1];
        let is_small =
            inputs.saturating_mul(outputs) <= SMALL[0] && (SIDE + 1..=SMALL[1]).contains(&rows);
        let pays = Extent::to(linear, output).pays(tries[0], rows.div_ceil(SIDE));
        if pays || (is_small && (is_thin || precision == Precision::Int8)) {
            tries
        } else {
            &[]
        }
    }

    /// The relative error of a row that the guard lets pass. It sees only a sample of the row, so
    /// a row tile passes only if its rows are well under this.
    fn largest_error(self, finish: &Finish<'_>) -> f32 {
        match (self, finish) {
            (Self::Sixteen, _) => 0.0016,
            // An activation keeps the error, but often only a small part of the values.
            (Self::Eight, Finish::Activate(_) | Finish::Gated(_)) => 0.017,
            (Self::Eight, _) => 0.024,
        }
    }
}

fn suits(linear: &Linear<'_>) -> bool {
    linear.inputs() <= MOST_INPUTS
        && linear.rank_tiles() * SIDE <= MOST_RANK
        && linear.outputs() >= SAMPLE * SIDE
}

/// The least VTCM for `linear`, or 0 if it never takes integers.
pub(super) fn least_bytes(linear: &Linear<'_>, side: Side) -> usize {
    match suits(linear) {
        true => Extent::of(linear, side).least_bytes(),
        false => 0,
    }
}

/// The least VTCM that holds the whole matrix as one panel.
pub(super) fn whole_bytes(linear: &Linear<'_>, side: Side) -> usize {
    let extent = Extent::of(linear, side);
    extent.bytes(extent.columns)
}

/// Streams the operand past each panel. Its row tiles are on trial, and the results of those that
/// the guard rejects mean nothing. Their FP32 rows are not written.
pub(super) fn sweep(
    npu: &mut Npu<'_>,
    bits: Bits,
    operand: LeftOperand<'_>,
    linear: &Linear<'_>,
    mut output: Output<'_>,
) -> Result<(), Error> {
    let extent = Extent::to(linear, &output);
    let (threads, mut vtcm) = npu.parts();
    let epilogue = output.stage(&threads, &mut vtcm)?;
    vtcm.require(extent.least_bytes())?;
    let (room, height) = (vtcm.remaining(), operand.tiles.len());
    let plan = match output.norm_bytes() {
        Some(_) => extent.plan_of(bits, 1, room, height).0,
        None => extent.plan(bits, room, height),
    };
    let stream = GemmStream {
        threads: &threads,
        operand,
        epilogue: match bits {
            Bits::Sixteen => epilogue,
            Bits::Eight => epilogue.coarser(),
        },
        per_stage: plan.rows,
    };
    for columns in pieces(extent.columns, plan.columns).take_while(|_| operand.tiles.len() > 0) {
        let mut vtcm = vtcm.lend();
        let part = linear.outputs_in(columns.start * SIDE..columns.end * SIDE);
        let scaling = epilogue.scaling(columns.clone());
        let error = bits.largest_error(&output.finish);
        let panel = Resident::load(&threads, &mut vtcm, bits, error, &part, scaling)?;
        stream.integer_rows(vtcm, bits, &panel, columns, &mut output)?;
    }
    Ok(())
}

impl GemmStream<'_> {
    /// Streams the rows past `panel`, which makes `columns` of the result.
    fn integer_rows(
        &self,
        mut vtcm: Arena<'_>,
        bits: Bits,
        panel: &Resident<'_>,
        columns: Range<usize>,
        to: &mut Output<'_>,
    ) -> Result<(), Error> {
        let (operand, height, width) = (self.operand, self.per_stage, columns.len());
        let depth = operand.input.column_tiles();
        let rank = operand.low_rank.map_or(0, |rows| rows.column_tiles());
        let term_width = width * usize::from(rank > 0);
        let mut vtcm = vtcm.lend();
        let mut inputs = vtcm.take_each::<Tile, 3>(height * depth)?;
        let mut low_ranks = vtcm.take_each::<Tile, 2>(height * rank)?;
        let mut terms = vtcm.take_each::<Tile, 2>(height * term_width)?;
        let mut sums = vtcm.take::<Tile>(height * width)?;
        let mut results = Results::new(&mut vtcm, self.epilogue, to, operand, [height, width])?;
        let mut scales = vtcm.take_each::<RowScales, 3>(height / 2 * OCTETS)?;

        for [load, quantise, multiply, rescale, finish, store] in operand.tiles.stages(height) {
            let ([arriving, arrived, quantised], [new_scales, _, old_scales]) =
                (&mut inputs, &mut scales);
            let ([next_low_rank, low_rank], [new_terms, old_terms]) = (&mut low_ranks, &mut terms);
            let valid = rows_of(&quantise, operand.rows).len();
            let arrived = &mut arrived[..even(&quantise) * depth];
            let rescaling = Rescale {
                bits,
                windows: panel.windows,
                rows: operand.tiles,
                piece: [rescale.start, rescale.end],
                is_first: columns.start == 0,
                has_residual: to.residual.is_some(),
                fault: self.threads.fault(),
            };
            let jobs = quantise_jobs(bits, arrived, depth, valid, new_scales).and(rescaling.jobs(
                &mut sums[..even(&rescale) * width],
                &mut old_terms[..even(&rescale) * term_width],
                old_scales,
            ));
            // For the later stages, rescaling stands where FP16's product does.
            let [rescale, finish, store] = [rescale, finish, store].map(|rows| ResultBlock {
                rows,
                columns: columns.clone(),
            });
            let stages = Stages {
                multiply: rescale,
                finish,
                constants: panel.columns,
                store,
            };
            let (new_sums, rows) = (results.take_fresh(), even(&multiply));
            results.phase(
                self.threads,
                stages,
                to.reborrow(),
                jobs,
                |lead| {
                    load_even(lead, operand.input, &load, arriving);
                    if let Some(low_rank) = operand.low_rank {
                        load_even(lead, low_rank, &quantise, next_low_rank);
                    }
                },
                |lead, _| {
                    let quantised = grid(quantised, rows, depth);
                    panel.multiply(lead, quantised, grid_mut(new_sums, rows, width));
                    if let Some(up) = panel.adapter.as_ref().filter(|_| rows > 0) {
                        lead.clear();
                        let terms = grid_mut(new_terms, rows, width);
                        up.multiply(lead, grid(low_rank, rows, rank), terms);
                    }
                },
            );
            results.give_fresh(mem::replace(&mut sums, new_sums));
            inputs.rotate_right(1);
            scales.rotate_right(1);
            low_ranks.rotate_right(1);
            terms.rotate_right(1);
        }
        Ok(())
    }
}

/// The row tiles that a piece takes in VTCM.
fn even(piece: &Range<usize>) -> usize {
    piece.len().next_multiple_of(2)
}

/// Starts to copy `piece` into `to`. The last tile of an odd number comes again, as padding.
fn load_even<'p>(
    lead: &mut Lead<'_, 'p>,
    from: Tiled<'p>,
    piece: &Range<usize>,
    to: &'p mut [Tile],
) {
    let (rows, padding) = grid_mut(to, even(piece), from.column_tiles()).split_rows(piece.len());
    from.load(lead, piece.start, 0, rows);
    if padding.rows() > 0 {
        from.load(lead, piece.end - 1, 0, padding);
    }
}
