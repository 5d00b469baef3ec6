//! Fits a GEMM to VTCM.

use hvx_hmx_sys::Tile;

use super::column::Column;
use super::linear::Linear;
use crate::tiled::{PAIRS, SIDE};

/// HMX steps that a phase aims at: 70 microseconds on a V79. Longer phases would spend less on
/// barriers, but more on filling and draining the pipeline.
const HMX_STEPS_PER_PHASE: usize = 16384;

/// A V79's cycles for an HMX step, store and bias load, a barrier, and a tile of DMA at a cautious
/// 40 GB/s. They only choose between plans, which give the same bits.
pub(super) const STEP_CYCLES: usize = 8;
pub(super) const STORE_CYCLES: usize = 25;
pub(super) const BIAS_CYCLES: usize = 60;
pub(super) const BARRIER_CYCLES: usize = 5000;
const TILE_CYCLES: usize = 108;
/// Filling and draining the pipeline takes as long as so many full phases.
const PHASES_PER_PANEL: usize = 2;

/// Column tiles whose constants are in VTCM at once while the weights stream.
pub(super) const STREAMED_COLUMNS: usize = 256;
/// A barrier takes about as long as this many weight tiles take to pass through one stage.
const TILES_PER_BARRIER: usize = 128;

/// A GEMM's sizes, in tiles.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    /// Inputs, and the adapter's rank.
    depth: usize,
    pub(super) columns: usize,
    side: Side,
}

/// What an epilogue needs beside the products.
#[derive(Clone, Copy)]
pub(super) enum Side {
    /// So many vectors of FP32 values a row.
    Fixed(usize),
    /// An FP32 value for each product.
    Residual,
    /// A tile for each tile of products.
    Tiles,
}

impl Side {
    /// Vectors in an FP32 row beside `columns` tiles.
    pub(super) fn vectors(self, columns: usize) -> usize {
        match self {
            Self::Fixed(vectors) => vectors,
            Self::Residual => columns,
            Self::Tiles => 0,
        }
    }

    /// The room beside a row of `columns` tiles, in tiles.
    pub(super) fn tiles(self, columns: usize) -> usize {
        match self {
            Self::Tiles => columns,
            _ => self.vectors(columns) * SIDE / PAIRS,
        }
    }
}

/// The tiles that VTCM holds at once.
#[derive(Clone, Copy)]
pub(super) struct PanelPlan {
    /// Of the weight panel.
    pub(super) columns: usize,
    /// Of one stage of the stream.
    pub(super) rows: usize,
}

impl Extent {
    pub(super) fn new(depth: usize, columns: usize, side: Side) -> Self {
        Self {
            // No VTCM holds a deeper column, and this keeps the sizes inside 32 bits.
            depth: depth.min(1 << 16),
            columns,
            side,
        }
    }

    pub(super) fn of(linear: &Linear<'_>, side: Side) -> Self {
        Self::new(linear.depth(), linear.outputs() / SIDE, side)
    }

    /// The least VTCM that holds the whole matrix as one panel.
    pub(super) fn whole_bytes(&self) -> usize {
        self.panel_bytes(self.columns) + self.row_bytes(self.columns)
    }

    /// The least VTCM that will do.
    pub(super) fn least_bytes(&self) -> usize {
        self.panel_bytes(1) + self.row_bytes(1)
    }

    /// The quickest way to stream `height` row tiles. Each panel reads all the input again, but
    /// narrower ones leave room for longer stages. `vtcm` is at least [`Extent::least_bytes`].
    pub(super) fn plan(&self, vtcm: usize, height: usize) -> PanelPlan {
        let per_column = self.panel_bytes(2) + self.row_bytes(2) - self.least_bytes();
        let widest = 1 + (vtcm - self.least_bytes()) / per_column;
        let fewest = self.columns.div_ceil(widest);
        let plans = (fewest..=2 * fewest).map(|panels| self.plan_of(panels, vtcm, height));
        let quickest = plans.min_by_key(|plan| self.cycles(plan, height));
        quickest.expect("the range is not empty")
    }

    /// The longest stages that fit beside one of so many `panels`.
    pub(super) fn plan_of(&self, panels: usize, vtcm: usize, height: usize) -> PanelPlan {
        let columns = self.columns.div_ceil(panels);
        let room = (vtcm - self.panel_bytes(columns)) / self.row_bytes(columns);
        let wanted = HMX_STEPS_PER_PHASE.div_ceil(columns * self.depth);
        PanelPlan {
            columns,
            rows: room.min(wanted).min(height).max(1),
        }
    }

    /// Roughly, for comparing plans.
    fn cycles(&self, plan: &PanelPlan, height: usize) -> u64 {
        let PanelPlan { columns, rows } = *plan;
        let hmx = columns * (rows * (self.depth * STEP_CYCLES + STORE_CYCLES) + BIAS_CYCLES);
        let dma = rows * (self.depth + columns.max(2 * self.side.tiles(columns))) * TILE_CYCLES;
        let phases = height.div_ceil(rows) + PHASES_PER_PANEL;
        let panels = self.columns.div_ceil(columns);
        (hmx.max(dma) + BARRIER_CYCLES) as u64 * phases as u64 * panels as u64
    }

    /// The column tiles of a stage if the weights can stream past `height` row tiles in `vtcm`.
    pub(super) fn streamed_columns(&self, height: usize, vtcm: usize) -> Option<usize> {
        let columns = self.columns.min(STREAMED_COLUMNS);
        let resident = height.checked_mul(self.depth * size_of::<Tile>())?;
        // Making the constants borrows less than as much again.
        let constants = 2 * columns * size_of::<Column>() + size_of::<Tile>();
        let room = vtcm.checked_sub(resident)?.checked_sub(constants)?;
        // For each column: its weights twice in FP16 and twice in INT8, and three stages of results.
        let tiles = 3 * (self.depth + height * (1 + self.side.tiles(1)));
        let fitting = room / (tiles * size_of::<Tile>());
        // Longer stages save barriers, but take longer to fill and drain. This balances the two.
        let balanced = (TILES_PER_BARRIER * columns)
            .saturating_mul(self.depth)
            .isqrt()
            / self.depth;
        let wanted = balanced
            .min(HMX_STEPS_PER_PHASE / (height * self.depth))
            .clamp(1, columns);
        // Stages of one column would store a residual in runs too short for DMA.
        (fitting >= wanted.min(2)).then_some(wanted.min(fitting))
    }

    /// With the padding before the tiles that follow. The stream's buffers, which come later, have
    /// room for what loading borrows.
    fn panel_bytes(&self, columns: usize) -> usize {
        columns * (self.depth * size_of::<Tile>() + size_of::<Column>()) + size_of::<Tile>()
    }

    /// For one row of tiles: two stages of input, and three of products with what is beside them.
    fn row_bytes(&self, columns: usize) -> usize {
        (2 * self.depth + 3 * columns + 3 * self.side.tiles(columns)) * size_of::<Tile>()
    }
}
