//! Moves a group's queries into VTCM, and its results back to their place.
//!
//! A decoded token has one query a head, which would waste 31 rows of each head's tile. So when
//! there are few queries, DMA *folds* the first rows of several heads into one tile, and HMX and the
//! softmax serve them all at once.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Tile, Vector};

use super::items::Item;
use crate::lead::Lead;
use crate::tiled::{PAIRS, SIDE};
use crate::{Grid, GridMut};

/// How the queries lie in ordinary memory, which is `[head][query tile][channel tile]`.
#[derive(Clone, Copy)]
pub(super) struct Queries {
    /// Tiles of all the heads that share a key head.
    pub(super) per_key_head: usize,
    /// Channel tiles of a head.
    pub(super) width: usize,
    /// Rows that a head gets of a tile in VTCM. Under 32, the heads are folded.
    pub(super) head_rows: usize,
}

impl Queries {
    /// The item's tiles in ordinary memory.
    pub(super) fn place(self, item: &Item) -> Range<usize> {
        let per_row = (SIDE >> self.head_rows.trailing_zeros()) * self.width;
        let edge = |row: usize| self.per_key_head.min(row * per_row);
        let first = item.key_head * self.per_key_head;
        first + edge(item.rows.start)..first + edge(item.rows.end)
    }

    /// Starts to fill `to` from an item's [`place`](Self::place).
    pub(super) fn load<'p>(self, lead: &mut Lead<'_, 'p>, place: &'p [Tile], to: &'p mut [Tile]) {
        let (width, pairs) = (self.width, self.head_rows / 2);
        if self.head_rows == SIDE || place.is_empty() {
            return lead.copy(Grid::from(place), GridMut::from(to));
        }
        let from: Grid<'_, Vector> = Grid::dense(cast_slice(place), PAIRS);
        let shares = GridMut::<Vector>::dense(cast_slice_mut(to), PAIRS).blocks(width, pairs);
        for (head, (_, _, share)) in shares.enumerate() {
            // Shares that are left over repeat the last head, since every row must be finite.
            let tile = (head * width).min(from.rows() - width);
            lead.copy(from.part(tile..tile + width, 0..pairs), share);
        }
    }

    /// The inverse of [`Queries::load`].
    pub(super) fn store<'p>(
        self,
        lead: &mut Lead<'_, 'p>,
        from: &'p [Tile],
        place: &'p mut [Tile],
    ) {
        let (width, pairs) = (self.width, self.head_rows / 2);
        if self.head_rows == SIDE || place.is_empty() {
            return lead.copy(Grid::from(from), GridMut::from(place));
        }
        let from: Grid<'_, Vector> = Grid::dense(cast_slice(from), PAIRS);
        let shares = (0..from.rows()).step_by(width).flat_map(|tile| {
            let share = move |pair| from.part(tile..tile + width, pair..pair + pairs);
            (0..PAIRS).step_by(pairs).map(share)
        });
        let heads = GridMut::<Vector>::dense(cast_slice_mut(place), PAIRS).bands(width);
        for (share, (_, head)) in shares.zip(heads) {
            lead.copy(share, head.column_range(0..pairs));
        }
    }
}
