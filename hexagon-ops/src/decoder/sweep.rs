//! One strip of columns, from the top row to the bottom, against one panel of weights.
//!
//! A group of lines moves through five stages, one a phase: DMA in, [making it ready](Arrival),
//! HMX, the epilogue, and DMA out.

use core::ops::Range;

use bytemuck::cast_slice_mut;
use hvx_hmx_sys::{Tile, Vector, hot, hvx};

use super::arrival::Arrival;
use super::gather::Pairs;
use super::halves::{self, HalfWeights};
use super::integers::IntegerWeights;
use super::shape::{Fold, Shape};
use super::tiling::{EARLY_GROUPS, RESULT_GROUPS, Tiling};
use crate::arena::Arena;
use crate::fault::Fault;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Threads;
use crate::pipeline::{grid, grid_mut};
use crate::{Error, Grid, GridMut};

const MAX_SIDE: usize = 3;
const TILES_PER_JOB: usize = 12;

pub(super) enum Weights<'v> {
    Halves(HalfWeights<'v>),
    Integers(IntegerWeights<'v>),
}

pub(super) struct Sweep<'a> {
    pub(super) shape: &'a Shape,
    /// Of this very strip and panel.
    pub(super) tiling: Tiling,
    pub(super) arrival: Arrival<'a>,
    pub(super) weights: &'a Weights<'a>,
    /// `[row * columns + column][output tile]`, like the target.
    pub(super) residual: Option<Grid<'a, Tile>>,
    pub(super) relu: bool,
}

/// The kernel rows of one row of the target.
pub(super) struct Taps<'p> {
    /// For each: its line of one frame, and its first weight.
    runs: [(&'p [Tile], usize); 3 * MAX_SIDE],
    count: usize,
    depth: usize,
    span: usize,
    /// 1 if each column of a line makes two of the target, else 0.
    doubles: usize,
}

impl Taps<'_> {
    /// Gives `product` each run of tiles that `column` of the strip sums, with its weights.
    #[inline(always)]
    pub(super) fn each<W>(
        &self,
        column: usize,
        weights: &[W],
        mut product: impl FnMut(&[Tile], &[W]),
    ) {
        // The second copy of a pixel looks to the right, with the next two kernel rows.
        let first = ((column + self.doubles) >> self.doubles) * self.depth;
        let weights = &weights[(column & self.doubles) * 2 * self.span..];
        for &(tiles, weight) in &self.runs[..self.count] {
            product(
                &tiles[first..][..self.span],
                &weights[weight..][..self.span],
            );
        }
    }
}

impl Sweep<'_> {
    #[inline(never)]
    pub(super) fn run(
        &self,
        threads: &Threads<'_>,
        mut vtcm: Arena<'_>,
        mut operand: Option<&mut [Tile]>,
        mut target: GridMut<'_, Tile>,
    ) -> Result<(), Error> {
        let (shape, tiling) = (self.shape, self.tiling);
        let lag = tiling.lag(shape);
        let mut ring: [&mut [Tile]; EARLY_GROUPS + MAX_SIDE] = Default::default();
        for slot in &mut ring[..EARLY_GROUPS + 1 + lag] {
            *slot = vtcm.take(tiling.group_tiles(shape))?;
        }
        let mut copies = vtcm.take_each::<Tile, 2>(tiling.kept_tiles(shape))?;
        let mut results = vtcm.take_each::<Tile, RESULT_GROUPS>(tiling.result_tiles(shape))?;
        let mut addends = vtcm.take_each::<Tile, 2>(tiling.addend_tiles(shape))?;

        let centres = shape.centres();
        for phase in 0..tiling.phases(shape) {
            let group = |stage: usize, end: usize| {
                let edge =
                    |phase: usize| centres.start + phase.saturating_sub(stage) * tiling.lines;
                end.min(edge(phase))..end.min(edge(phase + 1))
            };
            // The first stages take lines. The others make rows, once the kernel's lines are there.
            let lines = |stage| group(stage, centres.end + shape.side - 1);
            let rows = |stage| shape.rows_on(group(EARLY_GROUPS + lag + stage, centres.end));
            let [arriving, arrived, window @ ..] = &mut ring;
            let [keeping, kept] = &mut copies;
            let [fresh, raw, finished] = &mut results;
            let [coming, added] = &mut addends;
            let (sums, residual) = match shape.is_integer {
                true => (coming, fresh),
                false => (fresh, coming),
            };
            let keeping = operand.is_some().then_some(&mut **keeping);
            let ready = self.arrival.jobs(lines(1), arrived, keeping);
            let raw = &mut raw[..rows(1).len() * self.row_tiles()];
            let epilogue = self.epilogue_jobs(raw, added, threads.fault());
            let (operand, target) = (operand.as_deref_mut(), target.reborrow());
            threads.phase((ready, epilogue), |lead| {
                self.arrival.fetch(lead, &lines(0), arriving);
                if let Some(operand) = operand {
                    (self.arrival).store(lead, &lines(2), [window[0], kept], operand);
                }
                self.store(lead, rows(2), finished, target);
                if let Some(all) = self.residual {
                    self.fetch(lead, rows(0), all, residual);
                }
                let taps = rows(0).map(|row| self.taps(row, window, phase));
                let columns = self.columns().len();
                match self.weights {
                    _ if taps.len() == 0 => {}
                    Weights::Halves(panel) => panel.multiply(lead, taps, columns, sums),
                    Weights::Integers(panel) => panel.multiply(lead, taps, columns, sums),
                }
            });
            ring[..EARLY_GROUPS + 1 + lag].rotate_right(1);
            copies.rotate_right(1);
            results.rotate_right(1);
            addends.rotate_right(1);
        }
        Ok(())
    }

    /// The strip's columns in the target.
    fn columns(&self) -> Range<usize> {
        let (strip, copies) = (&self.arrival.strip, self.shape.column_copies());
        strip.start * copies..strip.end * copies
    }

    /// Tiles in a row of results.
    fn row_tiles(&self) -> usize {
        self.columns().len() * self.tiling.outputs
    }

    /// The strip's parts of `rows`, as rows of the target's grid. Whole rows are one part.
    fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (strip, all) = (
            self.columns(),
            self.shape.columns * self.shape.column_copies(),
        );
        let joined = if strip.len() == all {
            rows.len().max(1)
        } else {
            1
        };
        let part = move |row: usize| row * all + strip.start..(row + joined - 1) * all + strip.end;
        rows.step_by(joined).map(part)
    }

    fn fetch<'p>(
        &self,
        lead: &mut Lead<'_, 'p>,
        rows: Range<usize>,
        all: Grid<'p, Tile>,
        to: &'p mut [Tile],
    ) {
        let mut rest = grid_mut(to, rows.len() * self.columns().len(), all.columns());
        for part in self.parts(rows) {
            let to;
            (to, rest) = rest.split_rows(part.len());
            lead.copy(all.row_range(part), to);
        }
    }

    fn store<'p>(
        &self,
        lead: &mut Lead<'_, 'p>,
        rows: Range<usize>,
        mut from: &'p [Tile],
        mut rest: GridMut<'p, Tile>,
    ) {
        let mut passed = 0;
        for part in self.parts(rows) {
            let to;
            (to, rest) = rest.split_rows(part.end - passed);
            let to = to.row_range(part.start - passed..part.end - passed);
            lead.copy(grid(from, part.len(), self.tiling.outputs), to);
            (from, passed) = (&from[part.len() * self.tiling.outputs..], part.end);
        }
    }

    /// `window` has the groups under the kernel in `phase`, newest first.
    #[inline(never)]
    fn taps<'p>(&self, row: usize, window: &'p [&mut [Tile]], phase: usize) -> Taps<'p> {
        let (shape, lines) = (self.shape, self.tiling.lines);
        let (span, frame_tiles) = (shape.span(), self.tiling.frame_tiles(shape));
        let (row, copies) = (row + shape.rows_above, shape.row_copies());
        // The second copy of a row looks down, and has the second half of the folded weights.
        let (top, height, first) = match shape.fold {
            Fold::None => (row, shape.side, 0),
            _ => (
                row / copies + row % copies,
                2,
                row % copies * shape.folded_depth() / 2,
            ),
        };
        let mut taps = Taps {
            runs: Default::default(),
            count: 0,
            depth: shape.depth,
            span,
            doubles: shape.column_copies() - 1,
        };
        for frame in 0..shape.frames {
            for tap in (0..height).filter(|tap| shape.is_integer || self.arrival.has(top + tap)) {
                let line = top + tap - shape.centres().start;
                let group = &window[phase - EARLY_GROUPS - line / lines];
                let tiles = &group[(line % lines * shape.frames + frame) * frame_tiles..];
                taps.runs[taps.count] = (tiles, first + (frame * height + tap) * span);
                taps.count += 1;
            }
        }
        taps
    }

    fn epilogue_jobs(&self, results: &mut [Tile], addends: &[Tile], fault: &Fault) -> impl Jobs {
        let (tiles, adds) = (
            TILES_PER_JOB.next_multiple_of(self.tiling.outputs),
            self.shape.has_residual,
        );
        jobs(
            results.chunks_mut(tiles).enumerate(),
            move |(job, results)| {
                match self.weights {
                    Weights::Halves(_) => {
                        halves::finish(results, adds.then(|| &addends[job * tiles..]), fault);
                    }
                    Weights::Integers(panel) => {
                        panel.finish(results, &addends[2 * job * tiles..], adds, fault);
                    }
                }
                if self.relu {
                    clamp_negatives(cast_slice_mut(results));
                }
            },
        )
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
