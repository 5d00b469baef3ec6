//! Fits a convolution to VTCM.

use heterovdiff_layout::decoder::Kernel;

use crate::tiled::SIDE;

/// Rows of results in VTCM: on HMX, in the epilogue, and on their way out.
pub(super) const RESULT_ROWS: usize = 3;
/// Rows of the residual in VTCM: arriving, and in the epilogue.
pub(super) const RESIDUAL_ROWS: usize = 2;
/// Operand rows in VTCM besides those under the kernel: arriving, and having their edges shifted.
pub(super) const EARLY_ROWS: usize = 2;

/// The part of a convolution that one sweep down the rows computes.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Tiles of output channels.
    pub(super) outputs: usize,
    /// Columns of a row.
    pub(super) columns: usize,
}

impl Tiling {
    pub(super) const LEAST: Self = Self {
        outputs: 1,
        columns: 1,
    };

    /// The tiling within `room` tiles that reads the operands least often.
    pub(super) fn best(kernel: Kernel, columns: usize, room: usize) -> Self {
        let outputs = kernel.outputs.div_ceil(SIDE);
        let widest = |outputs: usize| {
            let tilings = (1..=columns).map(|strips| Self {
                outputs,
                columns: columns.div_ceil(strips),
            });
            { tilings }.find(|tiling| tiling.tiles(kernel) <= room)
        };
        let traffic = |tiling: &Self| {
            let edges = (kernel.side - 1) * columns.div_ceil(tiling.columns);
            (
                outputs.div_ceil(tiling.outputs) * (columns + edges),
                columns.div_ceil(tiling.columns),
            )
        };
        let fitting = (1..=outputs).filter_map(widest);
        fitting.min_by_key(traffic).unwrap_or(Self::LEAST)
    }

    /// Tiles in one operand row of one frame, with its edge columns.
    pub(super) fn operand_tiles(self, kernel: Kernel) -> usize {
        (self.columns + kernel.side - 1) * kernel.inputs.div_ceil(SIDE)
    }

    /// Tiles of VTCM needed.
    pub(super) fn tiles(self, kernel: Kernel) -> usize {
        let depth = kernel.taps() * kernel.inputs.div_ceil(SIDE);
        let operands = (kernel.side + EARLY_ROWS) * kernel.time * self.operand_tiles(kernel);
        let results = (RESULT_ROWS + RESIDUAL_ROWS) * self.columns * self.outputs;
        // A column's constants take under a tile. The INT8 weights are staged where the rows go.
        self.outputs * (depth + 1) + (operands + results).max(depth + self.outputs) + 1
    }
}
