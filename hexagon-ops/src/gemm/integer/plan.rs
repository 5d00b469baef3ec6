//! Fits an integer GEMM to VTCM.

use hvx_hmx_sys::Tile;

use super::Bits;
use super::octet::OCTETS;
use super::panel::IntegerPanel;
use super::quantise::RowScales;
use super::rescale::SAMPLE;
use super::window::Window;
use crate::arena::ALIGN;
use crate::gemm::Linear;
use crate::gemm::column::Column;
use crate::gemm::plan::{BARRIER_CYCLES, BIAS_CYCLES, PanelPlan, STEP_CYCLES, STORE_CYCLES, Side};
use crate::row_set::Marks;
use crate::tiled::SIDE;

/// A V79's cycles for a wide step, and for a tile of DMA past the cache. Like the other cycles here,
/// they only choose between plans, which give the same bits.
const WIDE_STEP_CYCLES: usize = 9;
const TILE_CYCLES: usize = 76;
/// Filling and draining the pipeline takes as long as so many full phases.
const PHASES_PER_PANEL: usize = 2;

/// A GEMM's sizes, in tiles.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    depth: usize,
    rank: usize,
    pub(super) columns: usize,
    side: Side,
}

impl Extent {
    pub(super) fn of(linear: &Linear<'_>, side: Side) -> Self {
        Self {
            depth: linear.base.input_tiles(),
            rank: linear.rank_tiles(),
            columns: linear.outputs() / SIDE,
            side,
        }
    }

    /// The least VTCM for panels of so many columns.
    pub(super) fn bytes(&self, columns: usize) -> usize {
        self.panel_bytes(columns) + self.row_bytes(columns)
    }

    pub(super) fn least_bytes(&self) -> usize {
        self.bytes(SAMPLE)
    }

    /// The quickest way to stream `height` row tiles. Panels and stages are even numbers of tiles.
    pub(super) fn plan(&self, bits: Bits, vtcm: usize, height: usize) -> PanelPlan {
        let per_pair = self.bytes(SAMPLE + 2) - self.least_bytes();
        let widest = (1 + (vtcm - self.least_bytes()) / per_pair).min(Marks::LEN);
        let fewest = self.columns.div_ceil(2 * widest);
        let plans = (fewest..=3 * fewest).map(|panels| self.plan_of(bits, panels, vtcm, height));
        let quickest = plans.min_by_key(|&(_, cycles)| cycles);
        quickest.expect("the range is not empty").0
    }

    /// The best stages beside one of so many `panels`, and roughly their cycles.
    pub(super) fn plan_of(
        &self,
        bits: Bits,
        panels: usize,
        vtcm: usize,
        height: usize,
    ) -> (PanelPlan, u64) {
        let columns = self.columns.div_ceil(panels).next_multiple_of(2);
        let columns = columns.min(self.columns);
        let room = (vtcm - self.panel_bytes(columns)) / self.row_bytes(columns);
        // Wide products for two row tiles, and bias loads for a stage. Then the cycles that all HVX
        // threads take for a tile of the input, and for one of the result with an activation.
        let (products, biases, quantising, finishing) = match bits {
            Bits::Sixteen => (2, 1, 96, 157),
            Bits::Eight => (1, 2, 48, 110),
        };
        let adapter = usize::from(self.rank > 0);
        let hmx = columns.div_ceil(2) * products * self.depth * WIDE_STEP_CYCLES
            + 2 * columns * (self.rank * STEP_CYCLES + (1 + adapter) * STORE_CYCLES);
        let biases = (columns.div_ceil(2) * biases + columns * adapter) * BIAS_CYCLES;
        let hvx = 2 * (self.depth * quantising + columns * finishing);
        let moved = self.depth + self.rank + columns.max(2 * self.side.tiles(columns));
        let others = hvx.max(2 * moved * TILE_CYCLES);

        // Longer stages save barriers, but take longer to fill and drain. This balances the two.
        let twos = height.div_ceil(2);
        let balanced = twos * (BARRIER_CYCLES + biases) / (PHASES_PER_PANEL * hmx.max(others));
        let per_stage = (balanced.isqrt() + 1).min(room).min(twos).max(1);
        let phase = (per_stage * hmx + biases).max(per_stage * others) + BARRIER_CYCLES;
        let phases = (twos.div_ceil(per_stage) + PHASES_PER_PANEL) * self.columns.div_ceil(columns);
        let rows = 2 * per_stage;
        (PanelPlan { columns, rows }, phase as u64 * phases as u64)
    }

    /// The stream's buffers, which come later, have room for what loading borrows.
    fn panel_bytes(&self, columns: usize) -> usize {
        let each = self.rank * size_of::<Tile>() + size_of::<Column>() + size_of::<Window>();
        IntegerPanel::bytes(self.depth, columns) + columns * each + 2 * ALIGN
    }

    /// For two rows of tiles: three stages of input and of scales, four of products, three of what
    /// is beside them, and two each of an adapter's input and products.
    fn row_bytes(&self, columns: usize) -> usize {
        let adapter = self.rank + usize::from(self.rank > 0) * columns;
        let tiles = 3 * self.depth + 4 * columns + 3 * self.side.tiles(columns) + 2 * adapter;
        2 * tiles * size_of::<Tile>() + 3 * OCTETS * size_of::<RowScales>()
    }
}
