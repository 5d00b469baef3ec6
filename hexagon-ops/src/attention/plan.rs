//! Fits attention to VTCM.

use core::mem;

use hvx_hmx_sys::Tile;

use super::heads::Heads;
use super::items::Item;
use super::merge::Accumulator;
use super::seed::SEED_TILES;
use super::softmax::{Rescale, Statistics};
use crate::Error;
use crate::arena::{ALIGN, Arena};

/// The most query tiles in a group: each has one bit of a word to ask for a retry.
const LARGEST_GROUP: usize = u32::BITS as usize;
/// A group's queries are in use for six stages, and its statistics for seven. A new group may
/// start in every phase.
const QUERY_SLOTS: usize = 6;
const STATISTICS_SLOTS: usize = 7;

/// Bytes of VTCM for [`Buffers`] and the diagonal gain.
pub(super) struct Footprint {
    pub(super) fixed: usize,
    /// For each query tile of a group.
    pub(super) per_row: usize,
}

impl Footprint {
    pub(super) fn of(heads: &Heads, masked: bool) -> Self {
        const TILE: usize = size_of::<Tile>();
        let (chunk, width) = (heads.chunk_tiles(), heads.width());
        let scores = 2 * (chunk + SEED_TILES);
        let masks = usize::from(masked) * (3 * chunk + 2 * SEED_TILES);
        // Queries, seed keys, partial products, and accumulators of twice the size.
        let channels = (QUERY_SLOTS + 2 + 3 + 2 * 2) * width;
        Self {
            fixed: ((4 * chunk + 2) * width + 1) * TILE,
            per_row: (scores + masks + channels + 1) * TILE
                + 3 * size_of::<Rescale>()
                + STATISTICS_SLOTS * size_of::<Statistics>(),
        }
    }

    /// The least that will do, wherever it starts.
    pub(super) fn least(&self) -> usize {
        self.least_aligned() + ALIGN
    }

    pub(super) fn least_aligned(&self) -> usize {
        self.fixed + self.per_row
    }

    /// The most query tiles in a group. More save barriers and passes over the keys, and change no
    /// bit of the result. `vtcm` is at least [`Footprint::least_aligned`].
    pub(super) fn group(&self, vtcm: usize) -> usize {
        ((vtcm - self.fixed) / self.per_row).min(LARGEST_GROUP)
    }
}

/// All that attention keeps in VTCM. The arrays are rings, with the newest first.
pub(super) struct Buffers<'v> {
    pub(super) queries: Slots<'v, Tile, QUERY_SLOTS>,
    pub(super) accumulators: Slots<'v, Accumulator, 2>,
    pub(super) seed_keys: [&'v mut [Tile]; 2],
    pub(super) seed_masks: [&'v mut [Tile]; 2],
    pub(super) seed_scores: [&'v mut [Tile]; 2],
    pub(super) keys: [&'v mut [Tile]; 2],
    pub(super) values: [&'v mut [Tile]; 2],
    pub(super) masks: [&'v mut [Tile]; 3],
    /// HMX has one and HVX the other. HMX works in order, so it may put new scores where it has just
    /// read the weights.
    pub(super) scores: [&'v mut [Tile]; 2],
    pub(super) partials: [&'v mut [Tile]; 3],
    /// For each query tile that is to be retried, its reference as a mask.
    pub(super) references: &'v mut [Tile],
    pub(super) rescales: [&'v mut [Rescale]; 3],
    pub(super) statistics: Slots<'v, Statistics, STATISTICS_SLOTS>,
}

impl<'v> Buffers<'v> {
    pub(super) fn new(
        vtcm: &mut Arena<'v>,
        heads: &Heads,
        masked: bool,
        group: usize,
    ) -> Result<Self, Error> {
        let (chunk, width) = (heads.chunk_tiles(), heads.width());
        let masked_rows = usize::from(masked) * group;
        Ok(Self {
            queries: Slots(vtcm.take_each(group * width)?),
            accumulators: Slots(vtcm.take_each(group * width)?),
            seed_keys: vtcm.take_each((1 + group) * width)?,
            seed_masks: vtcm.take_each(masked_rows * SEED_TILES)?,
            seed_scores: vtcm.take_each(group * SEED_TILES)?,
            keys: vtcm.take_each(chunk * width)?,
            values: vtcm.take_each(chunk * width)?,
            masks: vtcm.take_each(masked_rows * chunk)?,
            scores: vtcm.take_each(group * chunk)?,
            partials: vtcm.take_each(group * width)?,
            references: vtcm.take(group)?,
            rescales: vtcm.take_each(group)?,
            statistics: Slots(vtcm.take_each(group)?),
        })
    }

    /// Moves each item's buffers on to its next stage.
    pub(super) fn advance(&mut self, keys_arrived: bool, values_arrived: bool) {
        self.seed_keys.rotate_right(1);
        self.seed_masks.rotate_right(1);
        self.seed_scores.rotate_right(1);
        self.keys.rotate_right(keys_arrived.into());
        self.values.rotate_right(values_arrived.into());
        self.masks.rotate_right(1);
        self.scores.rotate_right(1);
        self.partials.rotate_right(1);
        self.rescales.rotate_right(1);
    }
}

/// Buffers that stay with a group through all its chunks. Groups take them in turn.
pub(super) struct Slots<'v, T, const N: usize>(pub(super) [&'v mut [T]; N]);

impl<T, const N: usize> Slots<'_, T, N> {
    /// The slot of each item's group, with `each` elements for each of its rows.
    ///
    /// # Panics
    /// If two items that have rows share a slot.
    pub(super) fn of<const M: usize>(&mut self, items: [&Item; M], each: usize) -> [&mut [T]; M] {
        let mut slots = self.whole(items).into_iter();
        items.map(|item| &mut slots.next().unwrap_or_default()[..item.rows.len() * each])
    }

    /// As [`Slots::of`], however few rows each item has. A second item gets none of a shared slot.
    pub(super) fn whole<const M: usize>(&mut self, items: [&Item; M]) -> [&mut [T]; M] {
        let mut free = self.0.each_mut().map(|slot| &mut **slot);
        items.map(|item| match item.rows.len() {
            0 => &mut [][..],
            _ => mem::take(&mut free[item.group % N]),
        })
    }
}
