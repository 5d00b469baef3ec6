//! The last three stages of a GEMM, each on its own block of the result:
//!
//! ```text
//! HMX  products        DMA  what the epilogue needs beside them
//! HVX  epilogue
//! DMA  results out
//! ```

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector};

use super::column::Column;
use super::epilogue::{Addend, Finish, Gated, Output, Products, StagedFinish};
use super::stream::LeftOperand;
use crate::arena::Arena;
use crate::jobs::Jobs;
use crate::lead::Lead;
use crate::npu::Threads;
use crate::pipeline::{grid, grid_mut, rows_of};
use crate::row_set::RowSet;
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut};

/// Tiles of the result. It is empty while the pipeline fills or drains.
pub(super) struct ResultBlock {
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}

impl ResultBlock {
    fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// What one phase does. Blocks follow one another down the rows or along the columns.
pub(super) struct Stages<'a> {
    pub(super) multiply: ResultBlock,
    pub(super) finish: ResultBlock,
    /// The column constants of the `finish` block.
    pub(super) constants: &'a [Column],
    pub(super) store: ResultBlock,
}

/// The buffers of these stages in VTCM, the newest first.
pub(super) struct Results<'v> {
    products: [&'v mut [Tile]; 3],
    sides: [&'v mut [Tile]; 3],
    epilogue: StagedFinish<'v>,
    /// Rows of the whole result.
    rows: usize,
    /// The row tiles whose FP32 rows may be written.
    kept: RowSet<'v>,
}

impl<'v> Results<'v> {
    /// For blocks of up to `height` by `width` tiles.
    pub(super) fn new(
        vtcm: &mut Arena<'v>,
        epilogue: StagedFinish<'v>,
        to: &Output<'_>,
        operand: LeftOperand<'v>,
        [height, width]: [usize; 2],
    ) -> Result<Self, Error> {
        Ok(Self {
            products: vtcm.take_each(height * width)?,
            sides: vtcm.take_each(height * to.side().tiles(width))?,
            epilogue,
            rows: operand.rows,
            kept: operand.tiles,
        })
    }

    /// Takes the tiles that the next phase would give HMX, which then gets none.
    pub(super) fn take_fresh(&mut self) -> &'v mut [Tile] {
        core::mem::take(&mut self.products[2])
    }

    /// After that phase, puts as many tiles in their place, which hold its products.
    pub(super) fn give_fresh(&mut self, products: &'v mut [Tile]) {
        self.products[0] = products;
    }

    /// Runs one phase, with the `jobs` and the copies that `fetch` starts for the earlier stages.
    /// `multiply` is given the tiles that HMX is to fill.
    pub(super) fn phase<'p>(
        &'p mut self,
        threads: &Threads<'_>,
        stages: Stages<'_>,
        to: Output<'p>,
        jobs: impl Jobs,
        fetch: impl FnOnce(&mut Lead<'_, 'p>),
        multiply: impl FnOnce(&mut Lead<'_, 'p>, GridMut<'p, Tile>),
    ) {
        self.products.rotate_right(1);
        self.sides.rotate_right(1);
        let [fresh, raw, finished] = &mut self.products;
        let [fresh_side, raw_side, finished_side] = &mut self.sides;
        let (rows, side, finish) = (self.rows, to.side(), &stages.finish);
        let kept = self.kept;
        let products = Products {
            tiles: &mut raw[..finish.len()],
            side: &mut raw_side[..finish.rows.len() * side.tiles(finish.columns.len())],
            side_width: side.vectors(finish.columns.len()),
            valid: match to.addend {
                Addend::Zero => 0,
                _ => rows_of(&finish.rows, rows).len(),
            },
        };
        let finishing = (finish.len() > 0).then(|| {
            self.epilogue
                .jobs(threads.fault(), stages.constants, products)
        });

        threads.phase((finishing, jobs), |lead| {
            fetch(lead);
            let (next, done) = (&stages.multiply, &stages.store);
            if let Finish::Gated(Gated { other, .. }) = to.finish {
                let tiles = grid_mut(fresh_side, next.rows.len(), next.columns.len());
                other.load(lead, next.rows.start, next.columns.start, tiles);
            } else {
                let [loaded, stored] = [next, done].map(|block| ResultBlock {
                    rows: rows_of(&block.rows, rows),
                    columns: block.columns.start * SIDE..block.columns.end * SIDE,
                });
                let [wide_in, wide_out] =
                    [next, done].map(|block| side.vectors(block.columns.len()));
                let side_in = grid_mut(cast_slice_mut(fresh_side), loaded.rows.len(), wide_in);
                let side_out = grid(cast_slice(finished_side), stored.rows.len(), wide_out);
                if let Some(sums) = to.residual {
                    let kept = kept.runs(done.rows.clone()).map(|run| rows_of(&run, rows));
                    exchange(
                        lead,
                        to.addend,
                        sums,
                        (loaded, side_in),
                        (stored, side_out),
                        kept,
                    );
                } else if let Finish::RmsNorm(_, Some(rope)) = to.finish {
                    lead.copy(rope.row_range(loaded.rows), side_in);
                }
            }
            if let Some(tiles) = to.tiles {
                let results = grid(finished, done.rows.len(), done.columns.len());
                tiles.store(lead, done.rows.start, done.columns.start, results);
            }
            let rows = if fresh.is_empty() { 0 } else { next.rows.len() };
            multiply(lead, grid_mut(fresh, rows, next.columns.len()));
        });
    }
}

/// Starts to fetch what one block of products is added to, and to store the sums of an earlier one.
/// These blocks count values, and not tiles. Only the `kept` runs of rows are stored.
fn exchange<'p>(
    lead: &mut Lead<'_, 'p>,
    addend: Addend<'p>,
    sums: GridMut<'p, f32>,
    (loaded, side_in): (ResultBlock, GridMut<'p, Vector>),
    (stored, side_out): (ResultBlock, Grid<'p, Vector>),
    kept: impl Iterator<Item = Range<usize>>,
) {
    let width = sums.columns();
    let within = |columns: &Range<usize>| width.min(columns.start)..width.min(columns.end);
    let columns = within(&loaded.columns);
    // The two blocks lie side by side or one above the other, so the rows can be split between them.
    let (before, after) = if stored.columns.end <= loaded.columns.start {
        let (before, after) = sums.split_columns(columns.start);
        (before, after.part(loaded.rows.clone(), 0..columns.len()))
    } else {
        let (before, after) = sums.split_rows(loaded.rows.start);
        (before, after.part(0..loaded.rows.len(), columns))
    };
    match addend {
        Addend::Zero => {}
        Addend::Output => lead.copy(after.into(), side_in),
        Addend::Rows(rows) => lead.copy(rows.part(loaded.rows, loaded.columns), side_in),
    }
    let columns = within(&stored.columns);
    let values = side_out.cast::<f32>().column_range(0..columns.len());
    let (mut rest, mut passed) = (before.column_range(columns), 0);
    for run in kept {
        let rows;
        (rows, rest) = rest.split_rows(run.end - passed);
        let from = values.row_range(run.start - stored.rows.start..run.end - stored.rows.start);
        lead.copy(from, rows.row_range(run.start - passed..run.end - passed));
        passed = run.end;
    }
}
