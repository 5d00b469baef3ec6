//! A block's buffers in ordinary memory. They grow linearly with the tokens, and hold no weights.

use heterovdiff_layout::BlockShape;
use hvx_hmx_sys::Tile;

use crate::Error;
use crate::arena::{ALIGN, Arena};
use crate::gemm::SLAB;
use crate::tiled::SIDE;

/// Row tiles that the feed-forward layer takes at once, at the least. Each batch dequantises the
/// weights again.
const LEAST_BATCH: usize = 32;

/// The buffers' lengths.
struct Sizes {
    normalised: usize,
    wide: usize,
    low_rank: usize,
}

impl Sizes {
    fn new(shape: &BlockShape, rows: usize) -> Self {
        let row_tiles = rows.div_ceil(SIDE);
        let tiles = |columns: usize, row_tiles: usize| row_tiles.saturating_mul(columns / SIDE);
        let rank = shape
            .ranks
            .as_flattened()
            .iter()
            .max()
            .map_or(0, |&rank| rank as usize);
        let slab = SLAB.min(shape.ffn as usize);
        let normalised = tiles(shape.dim(), row_tiles);
        Self {
            normalised,
            wide: normalised
                .saturating_mul(3)
                .max(tiles(slab, row_tiles.min(LEAST_BATCH))),
            low_rank: tiles(rank, row_tiles),
        }
    }

    fn bytes(&self) -> usize {
        let tiles = self
            .normalised
            .saturating_add(self.wide)
            .saturating_add(self.low_rank);
        tiles
            .saturating_mul(size_of::<Tile>())
            .saturating_add(ALIGN)
    }
}

pub(super) struct Scratch<'a> {
    /// The output of a layer norm.
    pub(super) normalised: &'a mut [Tile],
    /// Queries, keys and values; later a batch of the feed-forward layer's hidden rows.
    pub(super) wide: &'a mut [Tile],
    /// Rows times an adapter's first factor.
    pub(super) low_rank: &'a mut [Tile],
}

impl<'a> Scratch<'a> {
    pub(super) fn bytes(shape: &BlockShape, rows: usize) -> usize {
        Sizes::new(shape, rows).bytes()
    }

    pub(super) fn new(
        shape: &BlockShape,
        rows: usize,
        scratch: &'a mut [u8],
    ) -> Result<Self, Error> {
        let sizes = Sizes::new(shape, rows);
        let mut arena = Arena::new(scratch);
        arena.require(sizes.bytes() - ALIGN)?;
        Ok(Self {
            normalised: arena.take(sizes.normalised)?,
            wide: arena.take(sizes.wide)?,
            low_rank: arena.take(sizes.low_rank)?,
        })
    }
}
