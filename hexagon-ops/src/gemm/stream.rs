//! Streams rows past one weight panel. Four stages overlap, each on its own piece of the rows:
//!
//! ```text
//! DMA  inputs in
//! HMX  products        DMA  side rows in
//! HVX  epilogue
//! DMA  results out
//! ```

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector};

use super::epilogue::{Addend, Epilogue, Finish, Gate, Output, Products};
use super::panel::Panel;
use crate::arena::Arena;
use crate::lead::Lead;
use crate::npu::Team;
use crate::pipeline::{grid, grid_mut, rows_of, stages};
use crate::tiled::{SIDE, Tiled};
use crate::{Error, Grid, GridMut};

/// The left operand: the rows, and beside them their product with an adapter's first factor.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub(super) rows: usize,
    pub(super) input: Tiled<'a>,
    pub(super) low_rank: Option<Tiled<'a>>,
}

/// One pass over all rows.
pub(super) struct Stream<'a> {
    pub(super) operand: Operand<'a>,
    pub(super) panel: &'a Panel<'a>,
    /// The column tiles of the result that `panel` makes.
    pub(super) columns: Range<usize>,
    pub(super) epilogue: Epilogue<'a>,
    /// Row tiles in a stage.
    pub(super) step: usize,
}

impl Stream<'_> {
    pub(super) fn run(
        &self,
        team: &Team<'_>,
        mut vtcm: Arena<'_>,
        to: &mut Output<'_>,
    ) -> Result<(), Error> {
        let Operand {
            rows,
            input,
            low_rank,
        } = self.operand;
        let (depth, width) = (self.panel.depth(), self.columns.len());
        let (side_width, side_tiles) = (to.side().vectors(width), to.side().tiles(width));
        let mut inputs = vtcm.take_each::<Tile, 2>(self.step * depth)?;
        let mut products = vtcm.take_each::<Tile, 3>(self.step * width)?;
        let mut sides = vtcm.take_each::<Tile, 3>(self.step * side_tiles)?;

        for [load, multiply, finish, store] in stages(input.row_tiles(), self.step) {
            let [arriving, arrived] = &mut inputs;
            let [fresh, raw, finished] = &mut products;
            let [fresh_side, raw_side, finished_side] = &mut sides;
            let jobs = self.epilogue.jobs(
                team.fault(),
                self.panel.columns(),
                Products {
                    tiles: &mut raw[..finish.len() * width],
                    side: &mut raw_side[..finish.len() * side_tiles],
                    side_width,
                    valid: match to.addend {
                        Addend::Zero => 0,
                        _ => rows_of(&finish, rows).len(),
                    },
                },
            );
            let to = to.reborrow();
            team.phase(jobs, |lead| {
                let (left, right) =
                    grid_mut(arriving, load.len(), depth).split_columns(input.column_tiles());
                input.load(lead, load.start, 0, left);
                if let Some(low_rank) = low_rank {
                    low_rank.load(lead, load.start, 0, right);
                }

                let (loaded, stored) = (rows_of(&multiply, rows), rows_of(&store, rows));
                if let Finish::Gate(Gate { other, .. }) = to.finish {
                    let tiles = grid_mut(fresh_side, multiply.len(), width);
                    other.load(lead, multiply.start, self.columns.start, tiles);
                } else {
                    let side_in = grid_mut(cast_slice_mut(fresh_side), loaded.len(), side_width);
                    let side_out = grid(cast_slice(finished_side), stored.len(), side_width);
                    if let Some(rows) = to.residual {
                        let (side_in, side_out) = ((loaded, side_in), (stored, side_out));
                        self.exchange_residual(lead, to.addend, rows, side_in, side_out);
                    } else if let Some(turns) = to.finish.turns() {
                        lead.copy(turns.row_range(loaded), side_in);
                    }
                }
                if let Some(tiles) = to.tiles {
                    let results = grid(finished, store.len(), width);
                    tiles.store(lead, store.start, self.columns.start, results);
                }

                let out = grid_mut(fresh, multiply.len(), width);
                self.panel
                    .multiply(lead, grid(arrived, multiply.len(), depth), out);
            });
            inputs.rotate_right(1);
            products.rotate_right(1);
            sides.rotate_right(1);
        }
        Ok(())
    }

    /// Starts to fetch what some rows of products are added to, and to store earlier sums.
    fn exchange_residual<'p>(
        &self,
        lead: &mut Lead<'_, 'p>,
        addend: Addend<'p>,
        rows: GridMut<'p, f32>,
        (loaded, side_in): (Range<usize>, GridMut<'p, Vector>),
        (stored, side_out): (Range<usize>, Grid<'p, Vector>),
    ) {
        let values = self.columns.start * SIDE..rows.columns().min(self.columns.end * SIDE);
        let (before, after) = rows.column_range(values.clone()).split_rows(loaded.start);
        match addend {
            Addend::Zero => {}
            Addend::Output => lead.copy(after.row_range(0..loaded.len()).into(), side_in),
            Addend::Rows(rows) => lead.copy(rows.part(loaded, values.clone()), side_in),
        }
        let sums = side_out.cast::<f32>().column_range(0..values.len());
        lead.copy(sums, before.row_range(stored));
    }
}
