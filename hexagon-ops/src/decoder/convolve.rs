//! Convolution as an implicit GEMM on HMX.
//!
//! A row of the picture is stored as `S` *columns* of tiles, with pixel `x` in tile row (*lane*)
//! `x / S` of column `x % S`. For 96 pixels:
//!
//! ```text
//!          left edge | column 0  column 1  column 2 | right edge
//! lane 0     zero    |    0         1         2     |     3
//! lane 1       2     |    3         4         5     |     6
//! ```
//!
//! A pixel's left and right neighbours are thus in the same lane of the adjacent columns. So the
//! three taps of one kernel row are one run of consecutive tiles, and no window is ever copied.
//! Each edge is a copy of the column at the other end, shifted by one lane. HMX accumulates a run
//! for each kernel row of each frame, and its store applies the weights' scales and the bias.
//!
//! A panel of weights stays in VTCM while a strip of columns streams past, one row a phase through
//! five stages: DMA in, the shift of the edges, HMX, the epilogue (residual and ReLU), DMA out.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::decoder::{Convolve, Kernel};
use hvx_hmx_sys::{Qf32Pair, Tile, Vector, hot, hvx};

use super::gather::{Pairs, shift_earlier, shift_later};
use super::tiling::{EARLY_ROWS, RESIDUAL_ROWS, RESULT_ROWS, Tiling};
use super::{StepInputs, cast};
use crate::arena::Arena;
use crate::fault::Fault;
use crate::gemm::{Linear, Panel, Scaling};
use crate::jobs::{Jobs, jobs};
use crate::lanes;
use crate::lead::Lead;
use crate::npu::Threads;
use crate::pipeline::pieces;
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut, Npu};

const MAX_SIDE: usize = 3;
const TILES_PER_JOB: usize = 16;

pub(super) fn run(
    npu: &mut Npu<'_>,
    call: &StepInputs<'_, '_>,
    work: &Convolve,
    target: &mut [Tile],
) -> Result<(), Error> {
    let (threads, mut vtcm) = npu.parts();
    let kernel = work.kernel;
    let linear = Linear::new(kernel.matrix(work.weights).view(call.weights)?)?;
    let linear = linear.with_bias(cast(&call.weights[kernel.bias(work.weights)])?)?;
    let (depth, outputs) = (kernel.inputs.div_ceil(SIDE), kernel.outputs.div_ceil(SIDE));
    let mut operands = [None; 3];
    for (operand, buffer) in operands.iter_mut().zip(work.operands) {
        *operand = buffer.map(|buffer| call.tiles(buffer)).transpose()?;
    }
    let residual = work.residual.map(|buffer| call.tiles(buffer)).transpose()?;
    let mut target = GridMut::dense(target, outputs);

    vtcm.require(Tiling::LEAST.tiles(kernel) * size_of::<Tile>())?;
    let tiling = Tiling::best(kernel, call.columns(), vtcm.remaining() / size_of::<Tile>());
    for part in pieces(outputs, tiling.outputs) {
        let mut vtcm = vtcm.lend();
        let linear = linear.outputs_in(part.start * SIDE..part.end * SIDE);
        let panel = Panel::load(&threads, &mut vtcm, &linear, Scaling::Whole)?;
        for strip in pieces(call.columns(), tiling.columns) {
            let sweep = Sweep {
                work,
                rows: call.rows,
                columns: call.columns(),
                strip,
                depth,
                operands,
                residual: residual.map(|all| Grid::dense(all, outputs).column_range(part.clone())),
                panel: &panel,
            };
            let target = target.reborrow().column_range(part.clone());
            sweep.run(&threads, vtcm.lend(), target)?;
        }
    }
    Ok(())
}

/// Some columns of every row, for the outputs of one panel.
struct Sweep<'a> {
    work: &'a Convolve,
    rows: usize,
    /// Columns in a whole row.
    columns: usize,
    strip: Range<usize>,
    /// Tiles in a column of an operand.
    depth: usize,
    operands: [Option<&'a [Tile]>; 3],
    /// `[row * columns + column][output tile]`, like the target.
    residual: Option<Grid<'a, Tile>>,
    panel: &'a Panel<'a>,
}

impl<'a> Sweep<'a> {
    #[inline(never)]
    fn run(
        &self,
        threads: &Threads<'_>,
        mut vtcm: Arena<'_>,
        mut target: GridMut<'_, Tile>,
    ) -> Result<(), Error> {
        let Kernel { time, side, .. } = self.work.kernel;
        let outputs = target.columns();
        let mut ring: [&mut [Tile]; EARLY_ROWS + MAX_SIDE] = Default::default();
        for slot in &mut ring[..EARLY_ROWS + side] {
            *slot = vtcm.take(time * self.frame_tiles())?;
        }
        let mut results = vtcm.take_each::<Tile, RESULT_ROWS>(self.strip.len() * outputs)?;
        let mut residuals = vtcm.take_each::<Tile, RESIDUAL_ROWS>(self.strip.len() * outputs)?;
        let fault = threads.fault();

        // Line `n` is the operand row under the top of the kernel for row `n` of the target.
        let lines = self.rows + side - 1;
        for phase in 0..lines + EARLY_ROWS + RESULT_ROWS - 1 {
            // The first two stages count lines. The others count rows, once the window is full.
            let at = |stage: usize, len: usize| phase.checked_sub(stage).filter(|&n| n < len);
            let line = |stage| self.work.operand_row(at(stage, lines)?, 0);
            let row = |stage: usize| at(EARLY_ROWS + side - 1 + stage, self.rows);
            let [arriving, arrived, window @ ..] = &mut ring;
            let [fresh, raw, finished] = &mut results;
            let [coming, added] = &mut residuals;
            let added = self.residual.map(|_| &**added);
            let edges = line(1)
                .filter(|_| side > 1)
                .map(|_| self.edge_jobs(arrived));
            let epilogue = row(1).map(|_| epilogue_jobs(raw, added, self.work.relu, fault));
            let leaving = row(2).map(|row| target.reborrow().row_range(self.strip_of(row)));
            threads.phase((epilogue, edges), |lead| {
                if let Some(line) = line(0) {
                    self.fetch(lead, line, arriving);
                }
                if let Some(leaving) = leaving {
                    lead.copy(Grid::dense(finished, outputs), leaving);
                }
                if let Some(row) = row(0) {
                    if let Some(residual) = self.residual {
                        let residual = residual.row_range(self.strip_of(row));
                        lead.copy(residual, GridMut::dense(coming, outputs));
                    }
                    self.multiply(lead, row, window, fresh);
                }
            });
            ring[..EARLY_ROWS + side].rotate_right(1);
            results.rotate_right(1);
            residuals.rotate_right(1);
        }
        Ok(())
    }

    fn strip_of(&self, row: usize) -> Range<usize> {
        row * self.columns + self.strip.start..row * self.columns + self.strip.end
    }

    /// Tiles of one frame in a slot of the ring.
    fn frame_tiles(&self) -> usize {
        (self.strip.len() + self.work.kernel.side - 1) * self.depth
    }

    /// Starts to copy the strip of `row` from each frame, between the columns on either side of it.
    fn fetch<'p>(&self, lead: &mut Lead<'_, 'p>, row: usize, slot: &'p mut [Tile])
    where
        'a: 'p,
    {
        let (columns, edge) = (self.columns, self.work.kernel.side / 2);
        let left = self.strip.start.checked_sub(1).unwrap_or(columns - 1);
        let is_inner = self.strip.end < columns;
        let right = if is_inner { self.strip.end } else { 0 };
        let runs = [left..left + edge, self.strip.clone(), right..right + edge];
        let frames = slot.chunks_mut(self.frame_tiles());
        for (operand, mut rest) in self.operands.iter().zip(frames) {
            let Some(operand) = operand else { continue };
            for run in runs.iter().filter(|run| run.start < run.end) {
                let to;
                (to, rest) = rest.split_at_mut(run.len() * self.depth);
                let from = &operand[(row * columns + run.start) * self.depth..][..to.len()];
                lead.copy(Grid::from(from), GridMut::from(to));
            }
        }
    }

    /// Turns the columns that came from the row's other end into its neighbours.
    fn edge_jobs(&self, slot: &mut [Tile]) -> impl Jobs {
        let frames = slot.chunks_mut(self.frame_tiles()).zip(self.operands);
        jobs(frames, |(tiles, operand)| {
            let tiles: &mut [Pairs] = cast_slice_mut(tiles);
            let last = tiles.len() - self.depth;
            if operand.is_some() && self.strip.start == 0 {
                shift_later(&mut tiles[..self.depth]);
            }
            if operand.is_some() && self.strip.end == self.columns {
                shift_earlier(&mut tiles[last..]);
            }
        })
    }

    /// Computes `row` from `window`, which has the newest line first. Zero padding is skipped.
    #[inline(never)]
    fn multiply<'p>(
        &self,
        lead: &mut Lead<'_, 'p>,
        row: usize,
        window: &'p [&mut [Tile]],
        results: &'p mut [Tile],
    ) {
        let Kernel { time, side, .. } = self.work.kernel;
        // For each kernel row that lies on the picture: its operand's tiles, and its first weight.
        let span = side * self.depth;
        let (mut runs, mut count): ([(&[Tile], usize); 3 * MAX_SIDE], _) = (Default::default(), 0);
        for frame in (0..time).filter(|&frame| self.operands[frame].is_some()) {
            for tap in (0..side).filter(|&tap| self.work.operand_row(row, tap).is_some()) {
                let tiles = &window[side - 1 - tap][frame * self.frame_tiles()..];
                runs[count] = (tiles, (frame * side + tap) * span);
                count += 1;
            }
        }
        let (weights, constants) = (self.panel.weights(), self.panel.columns());
        for (output, (weights, constants)) in weights.iter().zip(constants).enumerate() {
            lead.bias(&constants.bias);
            for (column, results) in results.chunks_mut(self.panel.columns().len()).enumerate() {
                for &(tiles, first) in &runs[..count] {
                    let taps = &tiles[column * self.depth..][..span];
                    lead.accumulate(taps, &weights[first..][..span]);
                }
                lead.store(&mut results[output]);
            }
        }
    }
}

fn epilogue_jobs(
    results: &mut [Tile],
    added: Option<&[Tile]>,
    relu: bool,
    fault: &Fault,
) -> impl Jobs {
    let pieces = results.chunks_mut(TILES_PER_JOB).enumerate();
    jobs(pieces, move |(job, tiles)| {
        // Before the sum too, since a residual could hide that HMX saturated.
        fault.check_tiles(tiles);
        if let Some(added) = added {
            let added = cast_slice(&added[job * TILES_PER_JOB..]);
            add_residual(cast_slice_mut(tiles), added);
            fault.check_tiles(tiles);
        }
        if relu {
            clamp_negatives(cast_slice_mut(tiles));
        }
    })
}

#[inline(never)]
fn add_residual(results: &mut [[Vector; 4]], added: &[[Vector; 4]]) {
    for (results, added) in hot!(256, results.iter_mut().zip(added)) {
        for (pair, &added) in results.iter_mut().zip(added) {
            // Through qf32, so that the sum is rounded once.
            let one = Vector::splat_h(lanes::HALF_ONE);
            let own = hvx::wqf32_vmpy_vhfvhf(*pair, one);
            let added = hvx::wqf32_vmpy_vhfvhf(added, one);
            *pair = hvx::vhf_equals_wqf32(Qf32Pair::new(
                hvx::vqf32_vadd_vqf32vqf32(own.lo(), added.lo()),
                hvx::vqf32_vadd_vqf32vqf32(own.hi(), added.hi()),
            ));
        }
    }
}

#[inline(never)]
fn clamp_negatives(tiles: &mut [Pairs]) {
    for tile in hot!(1024, tiles) {
        for pair in tile {
            // Negative FP16 numbers are negative integers.
            *pair = hvx::vh_vmax_vhvh(*pair, Vector::zero());
        }
    }
}
