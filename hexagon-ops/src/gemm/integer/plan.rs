//! Whether a GEMM is faster in integers, and how it then fits VTCM.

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
use crate::gemm::epilogue::{Finish, Output};
use crate::gemm::plan::{BARRIER_CYCLES, BIAS_CYCLES, PanelPlan, STEP_CYCLES, STORE_CYCLES, Side};
use crate::row_set::Marks;
use crate::tiled::SIDE;

/// A V79's cycles for a wide step, a tile of DMA past the cache, and fetching and adding up a tile
/// of weights. These and the other cycles here are rounded from the cost model's.
const WIDE_STEP_CYCLES: usize = 9;
const TILE_CYCLES: usize = 76;
const WEIGHT_CYCLES: usize = 52;
/// A panel takes about so many barriers more than in FP16.
const MORE_BARRIERS: usize = 8;
/// Filling and draining the pipeline takes as long as so many full phases.
const PHASES_PER_PANEL: usize = 2;

/// A GEMM's sizes, in tiles.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    depth: usize,
    rank: usize,
    pub(super) columns: usize,
    side: Side,
    /// The cycles that all HVX threads take for the epilogue of one tile.
    epilogue: usize,
}

/// Roughly what two row tiles take beside a panel, in cycles.
struct Cycles {
    hmx: usize,
    /// Once in each stage.
    biases: usize,
    hvx: usize,
    dma: usize,
}

impl Extent {
    pub(super) fn of(linear: &Linear<'_>, side: Side) -> Self {
        Self {
            depth: linear.base.input_tiles(),
            rank: linear.rank_tiles(),
            columns: linear.outputs() / SIDE,
            side,
            epilogue: 0,
        }
    }

    pub(super) fn to(linear: &Linear<'_>, output: &Output<'_>) -> Self {
        // With a larger matrix, a norm is a pass of its own in either arithmetic.
        const WHOLE_TILES: usize = 3072;
        let extent = Self::of(linear, output.side());
        let is_whole = extent.depth * extent.columns <= WHOLE_TILES;
        let epilogue = match output.finish {
            Finish::LayerNorm(_) if is_whole => 330,
            _ if output.residual.is_some() => 125,
            Finish::RmsNorm(_, Some(_)) if is_whole => 215,
            Finish::RmsNorm(..) if is_whole => 140,
            Finish::Gated(_) => 140,
            Finish::Activate(_) => 100,
            _ => 30,
        };
        Self { epilogue, ..extent }
    }

    /// Whether `height` row tiles are faster than in FP16, if VTCM is ample. Few rows are not, since
    /// FP16 streams the weights past them and so hides their DMA. Nor is a narrow or shallow
    /// matrix, or a long epilogue, where HVX is the bound.
    pub(super) fn pays(&self, bits: Bits, height: usize) -> bool {
        let Cycles { hmx, hvx, dma, .. } = self.cycles(bits, self.columns);
        let halves = 2 * self.columns * ((self.depth + self.rank) * STEP_CYCLES + STORE_CYCLES);
        let saved = halves.saturating_sub(hmx.max(hvx).max(dma));
        let loading = self.columns * self.depth * WEIGHT_CYCLES + MORE_BARRIERS * BARRIER_CYCLES;
        saved.saturating_mul(height / 2) > loading
    }

    fn cycles(&self, bits: Bits, columns: usize) -> Cycles {
        // Wide products and bias loads, and HVX's cycles for a tile of the input and one of sums.
        let (products, biases, quantising, rescaling) = match bits {
            Bits::Sixteen => (2, 1, 100, 70),
            Bits::Eight => (1, 2, 55, 60),
        };
        let (pairs, adapter) = (columns.div_ceil(2), usize::from(self.rank > 0));
        let moved = self.depth + self.rank + columns.max(2 * self.side.tiles(columns));
        Cycles {
            hmx: pairs * products * self.depth * WIDE_STEP_CYCLES
                + 2 * columns * (self.rank * STEP_CYCLES + (1 + adapter) * STORE_CYCLES),
            biases: (pairs * biases + columns * adapter) * BIAS_CYCLES,
            hvx: 2 * (self.depth * quantising + columns * (rescaling + self.epilogue)),
            dma: 2 * moved * TILE_CYCLES,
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
        let Cycles {
            hmx,
            biases,
            hvx,
            dma,
        } = self.cycles(bits, columns);
        let others = hvx.max(dma);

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
