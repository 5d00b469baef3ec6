//! The two ways to feed HMX. One operand stays in VTCM while the other streams past it, in stages
//! that overlap with those of [`Results`]. Both give the same bits.
//!
//! Many rows stream past a panel of weights, which is dequantised before they start. If all rows fit
//! VTCM instead, the weights stream, and fetching and dequantising them overlaps HMX too. A decoded
//! token then takes little more than the time to read its weights.

use core::ops::Range;

use hvx_hmx_sys::{Tile, Vector};

use super::column::{self, Column};
use super::epilogue::{Output, StagedFinish};
use super::linear::Linear;
use super::panel::{self, Panel};
use super::plan::STREAMED_COLUMNS;
use super::results::{ResultBlock, Results, Stages};
use crate::arena::Arena;
use crate::dequant::INT8_VECTORS;
use crate::lead::Lead;
use crate::npu::Threads;
use crate::pipeline::{grid, grid_mut, pieces, stages};
use crate::row_set::RowSet;
use crate::tiled::{SIDE, Tiled};
use crate::{Error, GridMut};

/// The left operand: the rows, and beside them their product with an adapter's first factor.
#[derive(Clone, Copy)]
pub(super) struct LeftOperand<'a> {
    pub(super) rows: usize,
    /// The row tiles to multiply.
    pub(super) tiles: RowSet<'a>,
    pub(super) input: Tiled<'a>,
    pub(super) low_rank: Option<Tiled<'a>>,
}

impl<'a> LeftOperand<'a> {
    pub(super) fn new(rows: usize, input: Tiled<'a>) -> Self {
        Self {
            rows,
            tiles: RowSet::all(0..input.row_tiles()),
            input,
            low_rank: None,
        }
    }

    /// Starts to copy the row tiles from `first` on into `to`.
    fn load<'p>(self, lead: &mut Lead<'_, 'p>, first: usize, to: GridMut<'p, Tile>)
    where
        'a: 'p,
    {
        let (left, right) = to.split_columns(self.input.column_tiles());
        self.input.load(lead, first, 0, left);
        if let Some(low_rank) = self.low_rank {
            low_rank.load(lead, first, 0, right);
        }
    }
}

pub(super) struct GemmStream<'a> {
    pub(super) threads: &'a Threads<'a>,
    pub(super) operand: LeftOperand<'a>,
    pub(super) epilogue: StagedFinish<'a>,
    /// Tiles of the streamed rows, or of the streamed columns, in a stage.
    pub(super) per_stage: usize,
}

impl GemmStream<'_> {
    /// Streams all rows past `panel`, which makes `columns` of the result.
    pub(super) fn rows(
        &self,
        mut vtcm: Arena<'_>,
        panel: &Panel<'_>,
        columns: Range<usize>,
        to: &mut Output<'_>,
    ) -> Result<(), Error> {
        let (operand, depth) = (self.operand, panel.depth());
        let (mut vtcm, extent) = (vtcm.lend(), [self.per_stage, columns.len()]);
        let mut inputs = vtcm.take_each::<Tile, 2>(self.per_stage * depth)?;
        let mut results = Results::new(&mut vtcm, self.epilogue, to, operand, extent)?;

        for [load, multiply, finish, store] in operand.tiles.stages(self.per_stage) {
            let [arriving, arrived] = &mut inputs;
            let arrived = grid(arrived, multiply.len(), depth);
            let [multiply, finish, store] = [multiply, finish, store].map(|rows| ResultBlock {
                rows,
                columns: columns.clone(),
            });
            let stages = Stages {
                multiply,
                finish,
                constants: panel.columns(),
                store,
            };
            results.phase(
                self.threads,
                stages,
                to.reborrow(),
                (),
                |lead| operand.load(lead, load.start, grid_mut(arriving, load.len(), depth)),
                |lead, products| panel.multiply(lead, arrived, products),
            );
            inputs.rotate_right(1);
        }
        Ok(())
    }

    /// Streams the weights of `linear` past all rows. No norm can be in the epilogue.
    pub(super) fn weights(
        &self,
        mut vtcm: Arena<'_>,
        linear: &Linear<'_>,
        to: &mut Output<'_>,
    ) -> Result<(), Error> {
        let (threads, operand, per_stage) = (self.threads, self.operand, self.per_stage);
        let (height, depth) = (operand.input.row_tiles(), linear.depth());
        let rows = vtcm.take::<Tile>(height * depth)?;
        threads.phase((), |lead| {
            operand.load(lead, 0, GridMut::dense(rows, depth))
        });
        let rows = grid(rows, height, depth);

        for part in pieces(linear.outputs() / SIDE, STREAMED_COLUMNS) {
            let (mut vtcm, first) = (vtcm.lend(), part.start);
            let linear = &linear.outputs_in(first * SIDE..part.end * SIDE);
            let constants = vtcm.take::<Column>(part.len())?;
            column::prepare(
                threads,
                vtcm.lend(),
                linear,
                self.epilogue.scaling(part),
                constants,
            )?;
            let mut weights = vtcm.take_each::<Tile, 2>(per_stage * depth)?;
            let mut int8 = vtcm.take_each::<Vector, 2>(per_stage * depth * INT8_VECTORS)?;
            let mut results =
                Results::new(&mut vtcm, self.epilogue, to, operand, [height, per_stage])?;

            for [load, convert, multiply, finish, store] in stages(constants.len(), per_stage) {
                let ([arriving, arrived], [fresh, ready]) = (&mut int8, &mut weights);
                let fresh = grid_mut(fresh, convert.len(), depth);
                let jobs = panel::dequantise_jobs(linear, arrived, &constants[convert], fresh);
                let panel = Panel::new(
                    grid(ready, multiply.len(), depth),
                    &constants[multiply.clone()],
                );
                let block = |columns: &Range<usize>| ResultBlock {
                    rows: 0..height,
                    columns: first + columns.start..first + columns.end,
                };
                let stages = Stages {
                    multiply: block(&multiply),
                    finish: block(&finish),
                    constants: &constants[finish],
                    store: block(&store),
                };
                results.phase(
                    threads,
                    stages,
                    to.reborrow(),
                    jobs,
                    |lead| panel::fetch_int8(lead, linear, load, arriving),
                    |lead, products| panel.multiply(lead, rows, products),
                );
                int8.rotate_right(1);
                weights.rotate_right(1);
            }
        }
        Ok(())
    }
}
