//! Fits a convolution to VTCM.

use super::shape::{Fold, Shape};

/// Groups of results in VTCM: being made, in the epilogue, and on their way out.
pub(super) const RESULT_GROUPS: usize = 3;
/// Groups of lines in VTCM besides those under the kernel: arriving, and being made ready.
pub(super) const EARLY_GROUPS: usize = 2;
/// Tiles that DMA copies in the time of a barrier.
const BARRIER_TILES: u64 = 70;

/// The part of a convolution that one sweep down the rows computes, and its pace.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Tiles of output channels.
    pub(super) outputs: usize,
    /// Columns of a line.
    pub(super) columns: usize,
    /// Lines in a *group*, which moves on by one stage in each phase.
    pub(super) lines: usize,
}

impl Tiling {
    pub(super) const LEAST: Self = Self {
        outputs: 1,
        columns: 1,
        lines: 1,
    };

    /// The tiling within `room` tiles that wastes the least time.
    pub(super) fn best(shape: &Shape, room: usize) -> Self {
        let widest = |outputs, lines| {
            let mut tilings = (1..=shape.columns).map(|strips| Self {
                outputs,
                columns: shape.columns.div_ceil(strips),
                lines,
            });
            tilings.find(|tiling| tiling.tiles(shape) <= room)
        };
        // An odd tile takes a narrow integer step, which is nearly as slow as a wide one.
        let pairs_up = |outputs: &usize| outputs.is_multiple_of(2) || *outputs == shape.outputs;
        let panels = (1..=shape.outputs).filter(|outputs| !shape.is_integer || pairs_up(outputs));
        let tilings = panels.flat_map(|outputs| [1, 2, 4, 8].map(|lines| widest(outputs, lines)));
        let best = tilings.flatten().min_by_key(|tiling| tiling.waste(shape));
        best.unwrap_or(Self::LEAST)
    }

    /// A time, in tiles that DMA copies. HMX hides about half of the copies, but none while the
    /// pipeline fills and drains.
    fn waste(self, shape: &Shape) -> u64 {
        let sweeps = shape.outputs.div_ceil(self.outputs) * shape.columns.div_ceil(self.columns);
        let groups = shape.centres().len().div_ceil(self.lines);
        let idle = self.phases(shape) - groups;
        let copied = self.group_tiles(shape) + self.result_tiles(shape);
        let copies = (groups + idle) as u64 * copied as u64 / 2;
        sweeps as u64 * (copies + self.phases(shape) as u64 * BARRIER_TILES)
    }

    /// Groups under the kernel, besides the newest.
    pub(super) fn lag(self, shape: &Shape) -> usize {
        (shape.side - 1).div_ceil(self.lines)
    }

    pub(super) fn phases(self, shape: &Shape) -> usize {
        let groups = shape.centres().len().div_ceil(self.lines);
        EARLY_GROUPS + self.lag(shape) + groups + RESULT_GROUPS - 1
    }

    /// Tiles in one line of one frame, with its edge columns.
    pub(super) fn frame_tiles(self, shape: &Shape) -> usize {
        (self.columns + shape.side - 1) * shape.depth
    }

    /// Tiles in a group of lines: `[line][frame][column][depth]`.
    pub(super) fn group_tiles(self, shape: &Shape) -> usize {
        self.lines * shape.frames * self.frame_tiles(shape)
    }

    /// Tiles that keep a group of the newest frame in FP16, once the group itself is integers.
    pub(super) fn kept_tiles(self, shape: &Shape) -> usize {
        usize::from(shape.is_integer) * self.lines * self.columns * shape.depth
    }

    /// Tiles in a group of results: `[row][column][output]`.
    pub(super) fn result_tiles(self, shape: &Shape) -> usize {
        self.lines * shape.row_copies() * self.columns * shape.column_copies() * self.outputs
    }

    /// Tiles that the epilogue adds to a group of results: integer sums, or else a residual.
    pub(super) fn addend_tiles(self, shape: &Shape) -> usize {
        match shape.is_integer {
            true => 2 * self.result_tiles(shape),
            false => usize::from(shape.has_residual) * self.result_tiles(shape),
        }
    }

    /// Tiles of VTCM needed.
    pub(super) fn tiles(self, shape: &Shape) -> usize {
        let sweep = (EARLY_GROUPS + 1 + self.lag(shape)) * self.group_tiles(shape)
            + RESULT_GROUPS * self.result_tiles(shape)
            + 2 * (self.kept_tiles(shape) + self.addend_tiles(shape));
        // A column's constants take under a tile. Weights are staged where the sweep's tiles go.
        let depth = shape.stored_depth();
        let (halves, staged) = (self.outputs * (depth + 1), depth + self.outputs);
        let (panel, staged) = match shape.fold {
            _ if shape.is_integer => ((self.outputs * depth).div_ceil(2) + self.outputs + 1, 0),
            Fold::None => (halves, staged),
            _ => (self.outputs * (shape.folded_depth() + 1), halves + staged),
        };
        panel + sweep.max(staged) + 1
    }
}
