//! Some columns of a layer, dequantised into VTCM.

use core::ops::Range;

use hvx_hmx_sys::{Tile, Vector};

use super::column::{self, Column, Scaling};
use super::linear::Linear;
use crate::arena::Arena;
use crate::dequant::{INT8_VECTORS, Multiplier, dequantise};
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Threads;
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

    /// Fetches and dequantises `linear`. Of an adapter only the second factor is read. The INT8
    /// values pass through the rest of `vtcm`, which must hold one more column, and one more row, of tiles.
    pub(crate) fn load(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
        scaling: Scaling<'_>,
    ) -> Result<Self, Error> {
        let (depth, width) = (linear.depth(), linear.outputs() / SIDE);
        let mut weights = GridMut::dense(vtcm.take::<Tile>(width * depth)?, depth);
        let columns = vtcm.take::<Column>(width)?;
        column::prepare(threads, vtcm.lend(), linear, scaling, columns)?;
        let mut staging = vtcm.lend();
        let room = staging.remaining() / (depth * size_of::<Tile>());
        let per_stage = room.min(TILES_PER_PHASE.div_ceil(depth)).max(1);
        let mut int8 = staging.take_each::<Vector, 2>(per_stage * depth * INT8_VECTORS)?;

        for [load, convert] in stages(width, per_stage) {
            let [arriving, arrived] = &mut int8;
            let tiles = weights.reborrow().row_range(convert.clone());
            let jobs = dequantise_jobs(linear, arrived, &columns[convert], tiles);
            threads.phase(jobs, |lead| fetch_int8(lead, linear, load, arriving));
            int8.rotate_right(1);
        }
        Ok(Self::new(weights.into(), columns))
    }

    /// Fetches weights that are FP16 already.
    pub(super) fn copy(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        from: Grid<'_, Tile>,
    ) -> Result<Self, Error> {
        let mut weights = GridMut::dense(vtcm.take(from.rows() * from.columns())?, from.columns());
        let columns = vtcm.take::<Column>(from.rows())?;
        let to = weights.reborrow();
        threads.phase(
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

/// Starts to copy the INT8 values of some column tiles into `to`, as `[column tile][depth]`.
pub(super) fn fetch_int8<'p>(
    lead: &mut Lead<'_, 'p>,
    linear: &Linear<'p>,
    columns: Range<usize>,
    to: &'p mut [Vector],
) {
    let to = grid_mut(to, columns.len(), linear.depth() * INT8_VECTORS);
    let (left, right) = to.split_columns(linear.base.input_tiles() * INT8_VECTORS);
    lead.copy(linear.base.int8.row_range(columns.clone()), left);
    if let Some(up) = linear.up() {
        lead.copy(up.int8.row_range(columns), right);
    }
}

/// Turns what [`fetch_int8`] brought into `tiles`, a row for each of `columns`.
pub(super) fn dequantise_jobs<'a>(
    linear: &Linear<'_>,
    int8: &'a [Vector],
    columns: &'a [Column],
    tiles: GridMut<'a, Tile>,
) -> impl Jobs + use<'a> {
    let (base, depth) = (linear.base.input_tiles(), linear.depth());
    let int8 = grid(int8, columns.len(), depth * INT8_VECTORS);
    let (left, right) = tiles.split_columns(base);
    let adapter = int8.column_range(base * INT8_VECTORS..depth * INT8_VECTORS);
    factor_jobs(int8, left, |at| &columns[at].base)
        .and(factor_jobs(adapter, right, |at| &columns[at].adapter))
}

fn factor_jobs<'m>(
    int8: Grid<'_, Vector>,
    tiles: GridMut<'_, Tile>,
    multiplier: impl Fn(usize) -> &'m Multiplier + Sync,
) -> impl Jobs {
    jobs(
        tiles.blocks(1, TILES_PER_JOB),
        move |(column, first, tiles)| {
            let int8 = &int8.row(column)[first * INT8_VECTORS..];
            dequantise(int8, multiplier(column), tiles.cast().into_row(0));
        },
    )
}
