//! Some columns of a layer, dequantised into VTCM.

use core::ops::Range;

use hvx_hmx_sys::{Tile, Vector};

use super::column::{self, Column, Scaling};
use super::linear::Linear;
use crate::arena::Arena;
use crate::dequant::{LEVELS, Multiplier, dequantise};
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Team;
use crate::pipeline::{grid, grid_mut, stages};
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut};

/// Tiles that arrive in one phase, if VTCM has room: 7 microseconds of DMA on a V79.
const TILES_PER_PHASE: usize = 400;
const TILES_PER_JOB: usize = 32;

/// FP16 weight tiles: for each column tile, the base matrix's, then the adapter's.
pub(crate) struct Panel<'v> {
    weights: Grid<'v, Tile>,
    columns: &'v [Column],
}

impl<'v> Panel<'v> {
    /// `weights` has a row for each of `columns`.
    pub(super) fn new(weights: Grid<'v, Tile>, columns: &'v [Column]) -> Self {
        Self { weights, columns }
    }

    /// Fetches and dequantises `linear`. Of an adapter only the second factor is read. The levels
    /// pass through the rest of `vtcm`, which must hold one more column, and one more row, of tiles.
    pub(crate) fn load(
        team: &Team<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
        scaling: Scaling<'_>,
    ) -> Result<Self, Error> {
        let (depth, width) = (linear.depth(), linear.outputs() / SIDE);
        let mut weights = GridMut::dense(vtcm.take::<Tile>(width * depth)?, depth);
        let columns = vtcm.take::<Column>(width)?;
        column::prepare(team, vtcm.lend(), linear, scaling, columns)?;
        let mut staging = vtcm.lend();
        let room = staging.remaining() / (depth * size_of::<Tile>());
        let step = room.min(TILES_PER_PHASE.div_ceil(depth)).max(1);
        let mut levels = staging.take_each::<Vector, 2>(step * depth * LEVELS)?;

        for [load, convert] in stages(width, step) {
            let [arriving, arrived] = &mut levels;
            let tiles = weights.reborrow().row_range(convert.clone());
            let jobs = dequantise_jobs(linear, arrived, &columns[convert], tiles);
            team.phase(jobs, |lead| fetch_levels(lead, linear, load, arriving));
            levels.rotate_right(1);
        }
        Ok(Self::new(weights.into(), columns))
    }

    /// Fetches weights that are FP16 already.
    pub(super) fn copy(
        team: &Team<'_>,
        vtcm: &mut Arena<'v>,
        from: Grid<'_, Tile>,
    ) -> Result<Self, Error> {
        let mut weights = GridMut::dense(vtcm.take(from.rows() * from.columns())?, from.columns());
        let columns = vtcm.take::<Column>(from.rows())?;
        let to = weights.reborrow();
        team.phase(
            jobs([&mut *columns].into_iter(), column::set_identity),
            |lead| lead.copy(from, to),
        );
        Ok(Self::new(weights.into(), columns))
    }

    /// `[column tile][depth]`.
    pub(crate) fn weights(&self) -> Grid<'v, Tile> {
        self.weights
    }

    pub(crate) fn columns(&self) -> &'v [Column] {
        self.columns
    }

    /// Tiles in a column.
    pub(crate) fn depth(&self) -> usize {
        self.weights.columns()
    }

    /// `products = rows x panel`, on HMX.
    pub(crate) fn multiply(
        &self,
        lead: &mut Lead<'_, '_>,
        rows: Grid<'_, Tile>,
        mut products: GridMut<'_, Tile>,
    ) {
        if rows.rows() == 0 {
            return;
        }
        for (at, (weights, column)) in self.weights.iter().zip(self.columns).enumerate() {
            lead.bias(&column.bias);
            for (row, activations) in rows.iter().enumerate() {
                lead.accumulate(activations, weights);
                lead.store(&mut products.row(row)[at]);
            }
        }
    }
}

/// Starts to copy the levels of some column tiles into `to`, as `[column tile][depth]`.
pub(super) fn fetch_levels<'p>(
    lead: &mut Lead<'_, 'p>,
    linear: &Linear<'p>,
    columns: Range<usize>,
    to: &'p mut [Vector],
) {
    let to = grid_mut(to, columns.len(), linear.depth() * LEVELS);
    let (left, right) = to.split_columns(linear.base.input_tiles() * LEVELS);
    lead.copy(linear.base.levels.row_range(columns.clone()), left);
    if let Some(up) = linear.up() {
        lead.copy(up.levels.row_range(columns), right);
    }
}

/// Turns what [`fetch_levels`] brought into `tiles`, a row for each of `columns`.
pub(super) fn dequantise_jobs<'a>(
    linear: &Linear<'_>,
    levels: &'a [Vector],
    columns: &'a [Column],
    tiles: GridMut<'a, Tile>,
) -> impl Jobs + use<'a> {
    let (base, depth) = (linear.base.input_tiles(), linear.depth());
    let levels = grid(levels, columns.len(), depth * LEVELS);
    let (left, right) = tiles.split_columns(base);
    let adapter = levels.column_range(base * LEVELS..depth * LEVELS);
    factor_jobs(levels, left, |at| &columns[at].base)
        .and(factor_jobs(adapter, right, |at| &columns[at].adapter))
}

fn factor_jobs<'m>(
    levels: Grid<'_, Vector>,
    tiles: GridMut<'_, Tile>,
    multiplier: impl Fn(usize) -> &'m Multiplier + Sync,
) -> impl Jobs {
    jobs(
        tiles.blocks(1, TILES_PER_JOB),
        move |(column, first, tiles)| {
            let levels = &levels.row(column)[first * LEVELS..];
            dequantise(levels, multiplier(column), tiles.cast().into_row(0));
        },
    )
}
