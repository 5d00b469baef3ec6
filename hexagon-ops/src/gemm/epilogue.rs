//! What HVX does to the products while they are still in VTCM.

use core::ops::Range;

use bytemuck::cast_slice_mut;
use heterovdiff_layout::program::Activation;
use hvx_hmx_sys::{Tile, Vector, hot};

use super::column::{Column, Scaling};
use super::plan::Side;
use crate::activation;
use crate::arena::{ALIGN, Arena};
use crate::fault::{Fault, Peaks};
use crate::jobs::{Jobs, jobs};
use crate::lanes::{self, WORDS};
use crate::norm::{Norm, Staged};
use crate::npu::Threads;
use crate::parameter::Parameter;
use crate::pipeline::{RowPair, StagedRows, clear_rows, grid_mut, rows_of};
use crate::row_set::RowSet;
use crate::tiled::{SIDE, Tiled, TiledMut, transpose};
use crate::{Error, Grid, GridMut, Npu};

const TILES_PER_JOB: usize = 16;

/// How tiles are finished. Each way also looks for saturation.
#[derive(Clone, Copy)]
pub(crate) enum Finish<'a> {
    Check,
    /// Each tile, in place.
    Transpose,
    Activate(Activation),
    Gated(Gated<'a>),
    /// With the RoPE table, if RoPE follows.
    RmsNorm(Norm<'a>, Option<Grid<'a, f32>>),
    /// The residual's norm replaces the products.
    LayerNorm(Norm<'a>),
}

/// A gated activation, of which the products are one operand.
#[derive(Clone, Copy)]
pub(crate) struct Gated<'a> {
    pub(crate) function: Activation,
    /// The other operand.
    pub(crate) other: Tiled<'a>,
    /// Whether the function is applied to the other operand, and not to the products.
    pub(crate) activates_other: bool,
}

/// What the products are added to, on their way to FP32 rows.
#[derive(Clone, Copy)]
pub(crate) enum Addend<'a> {
    /// The rows may then end inside a tile. No norm may follow.
    Zero,
    /// What the rows held.
    Output,
    Rows(Grid<'a, f32>),
}

/// One stage's products in VTCM, with what was fetched for them.
pub(super) struct Products<'a> {
    pub(super) tiles: &'a mut [Tile],
    /// Tiles, or FP32 rows of `side_width` vectors.
    pub(super) side: &'a mut [Tile],
    pub(super) side_width: usize,
    /// FP32 rows that were fetched. The others count as zeros.
    pub(super) valid: usize,
}

/// Where products go.
pub(crate) struct Output<'a> {
    pub(super) tiles: Option<TiledMut<'a>>,
    pub(super) residual: Option<GridMut<'a, f32>>,
    pub(super) addend: Addend<'a>,
    gate: Option<&'a [f32]>,
    pub(super) finish: Finish<'a>,
}

impl<'a> Output<'a> {
    pub(crate) fn tiles(tiles: TiledMut<'a>, finish: Finish<'a>) -> Self {
        Self {
            tiles: Some(tiles),
            residual: None,
            addend: Addend::Output,
            gate: None,
            finish,
        }
    }

    /// Writes `addend` plus the products, times `gate`, to `rows`. With a `norm`, also writes that
    /// of the sum to its tiles.
    pub(crate) fn residual(
        rows: GridMut<'a, f32>,
        addend: Addend<'a>,
        gate: Option<&'a [f32]>,
        norm: Option<(Norm<'a>, TiledMut<'a>)>,
    ) -> Self {
        let (norm, tiles) = norm.unzip();
        Self {
            tiles,
            residual: Some(rows),
            addend,
            gate,
            finish: norm.map_or(Finish::Check, Finish::LayerNorm),
        }
    }

    pub(super) fn reborrow(&mut self) -> Output<'_> {
        Output {
            tiles: self.tiles.as_mut().map(TiledMut::reborrow),
            residual: self.residual.as_mut().map(GridMut::reborrow),
            addend: self.addend,
            gate: self.gate,
            finish: self.finish,
        }
    }

    pub(super) fn side(&self) -> Side {
        match self.finish {
            _ if self.residual.is_some() => Side::Residual,
            Finish::Gated(_) => Side::Tiles,
            Finish::RmsNorm(_, Some(rope)) => Side::Fixed(rope.columns() / WORDS),
            _ => Side::Fixed(0),
        }
    }

    /// The VTCM that the parameters take, if there is a norm.
    pub(super) fn norm_bytes(&self) -> Option<usize> {
        match self.finish {
            Finish::RmsNorm(norm, _) => Some(norm.gain.bytes() + ALIGN),
            // The gate, the gain and the bias.
            Finish::LayerNorm(norm) => Some(3 * norm.gain.bytes() + ALIGN),
            _ => None,
        }
    }

    /// The VTCM that the gate takes.
    pub(super) fn gate_bytes(&self) -> usize {
        self.gate.map_or(0, |gate| size_of_val(gate) + ALIGN)
    }

    pub(super) fn without_norm(self) -> Self {
        if self.norm_bytes().is_none() {
            return self;
        }
        let tiles = self.tiles.filter(|_| self.residual.is_none());
        Self {
            tiles,
            finish: Finish::Check,
            ..self
        }
    }

    /// Runs the norm that [`Output::without_norm`] left out, on `set`. It gives the same bits.
    pub(super) fn normalise(
        self,
        npu: &mut Npu<'_>,
        rows: usize,
        set: RowSet<'_>,
    ) -> Result<(), Error> {
        match (self.finish, self.residual, self.tiles) {
            (Finish::RmsNorm(norm, rope), _, Some(tiles)) => {
                norm.run_on_tiles(npu, tiles, rows, set, rope)
            }
            (Finish::LayerNorm(norm), Some(sums), Some(tiles)) => {
                let mut tiles = tiles.into_plain();
                set.runs(0..tiles.rows()).try_for_each(|run| {
                    let sums = sums.as_grid().row_range(rows_of(&run, rows));
                    norm.run_on_rows(npu, sums, tiles.reborrow().row_range(run))
                })
            }
            _ => Ok(()),
        }
    }

    /// Brings the parameters into VTCM.
    pub(super) fn stage<'v>(
        &self,
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
    ) -> Result<StagedFinish<'v>, Error> {
        let gate = self
            .gate
            .map(|gate| Parameter::Plain(gate).stage(threads, vtcm))
            .transpose()?;
        Ok(match self.finish {
            Finish::LayerNorm(norm) => {
                StagedFinish::Residual(gate, Some(norm.stage(threads, vtcm)?))
            }
            _ if self.residual.is_some() => StagedFinish::Residual(gate, None),
            Finish::RmsNorm(norm, _) => StagedFinish::RmsNorm(norm.stage(threads, vtcm)?),
            Finish::Check => StagedFinish::Check,
            Finish::Transpose => StagedFinish::Transpose,
            Finish::Activate(function) => StagedFinish::Activate(function),
            Finish::Gated(op) => StagedFinish::Gated(op.function, op.activates_other),
        })
    }
}

/// A [`Finish`] whose parameters are in VTCM.
#[derive(Clone, Copy)]
pub(super) enum StagedFinish<'v> {
    Check,
    Transpose,
    Activate(Activation),
    CoarseGelu(Activation),
    /// As [`Gated`].
    Gated(Activation, bool),
    RmsNorm(Staged<'v>),
    /// With its gate and its layer norm.
    Residual(Option<&'v [Vector]>, Option<Staged<'v>>),
}

impl<'v> StagedFinish<'v> {
    /// As accurate as the products of 8-bit activations need.
    pub(super) fn coarser(self) -> Self {
        match self {
            Self::Activate(gelu @ (Activation::Gelu | Activation::GeluTanh)) => {
                Self::CoarseGelu(gelu)
            }
            _ => self,
        }
    }

    pub(super) fn scaling(&self, columns: Range<usize>) -> Scaling<'v> {
        match self {
            Self::Residual(gate, _) => Scaling::Deferred(gate.map(|gate| &gate[columns])),
            _ => Scaling::Whole,
        }
    }

    pub(super) fn jobs(&self, fault: &Fault, columns: &[Column], stage: Products<'_>) -> impl Jobs {
        if let Self::RmsNorm(_) | Self::Residual(..) = self {
            let height = stage.tiles.len() / columns.len() * SIDE;
            let rows = StagedRows {
                plain: grid_mut(cast_slice_mut(stage.side), height, stage.side_width),
                valid: stage.valid,
                tiles: stage.tiles,
                column_tiles: columns.len(),
            };
            let by_pair = rows.jobs(fault, |pair, peaks| self.finish_pair(pair, columns, peaks));
            return (None, Some(by_pair));
        }
        // Only a gated activation has tiles beside the products.
        let mut others = stage.side.chunks_mut(TILES_PER_JOB);
        let both = stage.tiles.chunks_mut(TILES_PER_JOB);
        let both = both.map(move |tiles| (tiles, others.next().unwrap_or_default()));
        let by_tile = jobs(both, |(tiles, other)| {
            self.finish_tiles(tiles, other, fault)
        });
        (Some(by_tile), None)
    }

    fn finish_tiles(&self, tiles: &mut [Tile], other: &mut [Tile], fault: &Fault) {
        if let Self::CoarseGelu(function) = *self {
            return activation::coarse_gelu(function, cast_slice_mut(tiles), fault);
        }
        fault.check_tiles(tiles);
        match *self {
            Self::Transpose => transpose(tiles),
            Self::Activate(function) => activation::activate(function, cast_slice_mut(tiles)),
            Self::Gated(function, activates_other) => {
                let argument = if activates_other {
                    &mut *other
                } else {
                    &mut *tiles
                };
                activation::activate(function, cast_slice_mut(argument));
                activation::multiply(cast_slice_mut(tiles), cast_slice_mut(other));
                fault.check_tiles(tiles);
            }
            _ => {}
        }
    }

    fn finish_pair(&self, mut pair: RowPair<'_>, columns: &[Column], peaks: &mut Peaks) {
        match self {
            Self::RmsNorm(norm) => norm.rms(pair, peaks),
            Self::Residual(_, norm) => {
                add_to_residual(&mut pair, columns, peaks);
                if let Some(norm) = norm {
                    clear_rows(&mut pair.plain, pair.valid);
                    let rows = pair.plain.as_grid();
                    norm.layer([rows.row(0), rows.row(1)], pair.vectors, peaks);
                }
            }
            _ => {}
        }
    }
}

/// Finishes the scaling that HMX deferred, and adds the result to the FP32 rows.
#[inline(never)]
fn add_to_residual(pair: &mut RowPair<'_>, columns: &[Column], peaks: &mut Peaks) {
    let [even, odd] = pair.plain.reborrow().into_pair();
    let (mut stored, mut sums) = (peaks.halves, peaks.floats);
    let inputs = columns.iter().zip(pair.vectors.reborrow().into_iter());
    for ((even, odd), (column, &mut products)) in hot!(64, even.iter_mut().zip(odd).zip(inputs)) {
        stored = lanes::half_peak_of(stored, products);
        let (before, products) = ([*even, *odd], lanes::widen(products));
        let add = |row: usize| {
            lanes::add(
                before[row],
                lanes::mul_add(products[row], column.gain, column.offset),
            )
        };
        let after = [add(0), add(1)];
        [*even, *odd] = after;
        // Before V79, qfloat has no NaN: a sum need not show that an operand was one.
        sums = lanes::peak_of(lanes::peak_of(sums, before), after);
    }
    (peaks.halves, peaks.floats) = (stored, sums);
}
