//! Value to operand: upsampling, the norm over each pixel's channels, SiLU, and zeros past the width.

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::decoder::{Activation, Prepare};
use hvx_hmx_sys::{Tile, Vector};

use super::gather::{Pairs, Place, copy_lanes, gather, keep_lanes};
use super::norm::Norm;
use super::{StepInputs, cast};
use crate::activation::silu;
use crate::arena::Arena;
use crate::map::Map;
use crate::npu::Threads;
use crate::parameter::Parameter;
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut, Npu};

pub(super) fn run(
    npu: &mut Npu<'_>,
    call: &StepInputs<'_, '_>,
    work: &Prepare,
    target: &mut [Tile],
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let preparation = Preparation::load(&threads, &mut vtcm, work, call.weights, call.width)?;
    let (columns, depth) = (call.columns(), preparation.depth);
    let source = call.tiles(work.source)?;
    if !work.upsample {
        let (from, to) = (Grid::dense(source, depth), GridMut::dense(target, depth));
        return Map::new(from, to, [1; 2]).run(&threads, vtcm, |unit, from, to| {
            let (column, lanes) = (
                cast_slice_mut(to.into_row(0)),
                preparation.lanes(unit % columns),
            );
            copy_lanes(cast_slice(from.row(0)), column, lanes);
            preparation.activate(column);
        });
    }

    let (row, source_row) = (columns * depth, preparation.half_columns() * depth);
    // Every second row of the target shows consecutive rows of the source.
    for start in 0..call.rows.min(2) {
        let count = (call.rows - start).div_ceil(2);
        let from = &source[work.source_row(start) * source_row..][..count * source_row];
        let to = GridMut::new(&mut target[start * row..], count, row, 2 * row)?;
        preparation.widen(&threads, vtcm.lend(), from, to)?;
    }
    Ok(())
}

/// What is done to the columns of rows that are `width` pixels wide.
pub(super) struct Preparation<'a> {
    activation: Activation,
    norm: Norm<'a>,
    width: usize,
    columns: usize,
    depth: usize,
}

impl<'a> Preparation<'a> {
    pub(super) fn load(
        threads: &Threads<'a>,
        vtcm: &mut Arena<'a>,
        work: &Prepare,
        weights: &[u8],
        width: usize,
    ) -> Result<Self, Error> {
        let gain = match work.activation {
            Activation::None => &[],
            _ => cast(&weights[work.gain_bytes()])?,
        };
        Ok(Self {
            activation: work.activation,
            norm: Norm {
                gain: Parameter::Plain(gain).stage(threads, vtcm)?,
                share: 1.0 / work.channels as f32,
                fault: threads.fault(),
            },
            width,
            columns: width.div_ceil(SIDE),
            depth: work.channels.div_ceil(SIDE),
        })
    }

    pub(super) fn gain(&self) -> &'a [Vector] {
        self.norm.gain
    }

    pub(super) fn has_norm(&self) -> bool {
        self.activation != Activation::None
    }

    /// Whether some lanes are past the width.
    pub(super) fn is_ragged(&self) -> bool {
        !self.width.is_multiple_of(SIDE)
    }

    /// Prepares column `index` of a row in place.
    pub(super) fn apply(&self, column: &mut [Pairs], index: usize) {
        if self.is_ragged() {
            keep_lanes(column, self.lanes(index));
        }
        self.activate(column);
    }

    /// Prepares each row of `target` from a row of `source`, which is half as wide.
    pub(super) fn widen(
        &self,
        threads: &Threads<'_>,
        vtcm: Arena<'_>,
        source: &[Tile],
        target: GridMut<'_, Tile>,
    ) -> Result<(), Error> {
        let (columns, source_columns, depth) = (self.columns, self.half_columns(), self.depth);
        let source = Grid::dense(source, source_columns * depth);
        Map::new(source, target, [1; 2]).run(threads, vtcm, |_, from, to| {
            let (from, row): (&[Pairs], _) =
                (cast_slice(from.row(0)), cast_slice_mut(to.into_row(0)));
            for (index, column) in row.chunks_mut(depth).enumerate() {
                if columns == 2 * source_columns {
                    // Each pixel keeps its lane.
                    copy_lanes(&from[index / 2 * depth..], column, self.lanes(index));
                } else {
                    gather(from, column, |lane| {
                        let x = lane * columns + index;
                        (x < self.width).then(|| Place::of(x / 2, source_columns, depth))
                    });
                }
                self.activate(column);
            }
        })
    }

    /// Columns in a row of half the width.
    fn half_columns(&self) -> usize {
        (self.width / 2).div_ceil(SIDE)
    }

    /// The first columns have one pixel more than the others, unless the width is whole tiles.
    fn lanes(&self, index: usize) -> usize {
        self.width / self.columns + usize::from(index < self.width % self.columns)
    }

    fn activate(&self, column: &mut [Pairs]) {
        if self.has_norm() {
            self.norm.apply(column);
        }
        if self.activation == Activation::NormSilu {
            silu::activate(cast_slice_mut(column));
        }
    }
}
