//! The queries of the heads that share one key head.
//!
//! A decoded token has one query a head, which would waste 31 rows of each head's tile. So when
//! there are few queries, DMA *folds* the first rows of several heads into one tile, and HMX and the
//! softmax serve them all at once.

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector};

use crate::lead::Lead;
use crate::tiled::{PAIRS, SIDE};
use crate::{Grid, GridMut};

/// In ordinary memory.
pub(super) struct Queries<'a> {
    /// `[head][query tile][channel tile]`.
    pub(super) tiles: &'a mut [Tile],
    /// Channel tiles of a head.
    pub(super) width: usize,
    /// Rows that a head gets of a tile in VTCM. Under 32, the heads are folded.
    pub(super) head_rows: usize,
}

impl Queries<'_> {
    /// Starts to fill `to` with the rows of tiles from `first` on.
    pub(super) fn load<'p>(&'p self, lead: &mut Lead<'_, 'p>, first: usize, to: &'p mut [Tile]) {
        let (width, pairs) = (self.width, self.head_rows / 2);
        let tiles = &self.tiles[self.start(first)..];
        if self.head_rows == SIDE {
            return lead.copy(Grid::from(&tiles[..to.len()]), GridMut::from(to));
        }
        let from: Grid<'_, Vector> = Grid::dense(cast_slice(tiles), PAIRS);
        let shares = GridMut::<Vector>::dense(cast_slice_mut(to), PAIRS).blocks(width, pairs);
        for (head, (_, _, share)) in shares.enumerate() {
            // Shares that are left over repeat the last head, since every row must be finite.
            let tile = (head * width).min(from.rows() - width);
            lead.copy(from.part(tile..tile + width, 0..pairs), share);
        }
    }

    /// The inverse of [`Queries::load`].
    pub(super) fn store<'p>(&'p mut self, lead: &mut Lead<'_, 'p>, first: usize, from: &'p [Tile]) {
        let (width, pairs, start) = (self.width, self.head_rows / 2, self.start(first));
        let tiles = &mut self.tiles[start..];
        if self.head_rows == SIDE {
            return lead.copy(Grid::from(from), GridMut::from(&mut tiles[..from.len()]));
        }
        let from: Grid<'_, Vector> = Grid::dense(cast_slice(from), PAIRS);
        let shares = (0..from.rows()).step_by(width).flat_map(|tile| {
            let share = move |pair| from.part(tile..tile + width, pair..pair + pairs);
            (0..PAIRS).step_by(pairs).map(share)
        });
        let heads = GridMut::<Vector>::dense(cast_slice_mut(tiles), PAIRS).bands(width);
        for (share, (_, head)) in shares.zip(heads) {
            lead.copy(share, head.column_range(0..pairs));
        }
    }

    /// Where the heads of a row of tiles in VTCM start.
    fn start(&self, row: usize) -> usize {
        row * (SIDE / self.head_rows) * self.width
    }
}
