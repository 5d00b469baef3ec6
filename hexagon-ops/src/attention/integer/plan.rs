//! Fits attention with integer scores to VTCM.

use hvx_hmx_sys::{Tile, WideTile};

use super::ranges::Ranges;
use super::softmax::Statistics;
use crate::Error;
use crate::arena::{ALIGN, Arena};
use crate::attention::heads::Heads;
use crate::attention::merge::Accumulator;
use crate::attention::plan::{Footprint, Slots};
use crate::attention::softmax::Rescale;

/// Key heads whose ranges are in VTCM at once.
pub(super) const MEASURED_HEADS: usize = 16;
/// A group's statistics are in use for five stages, and a new group may start in every phase.
const STATISTICS_SLOTS: usize = 5;

/// For the ranges, and beside them the stream of either kind of scores.
pub(in crate::attention) fn least_vtcm(heads: &Heads) -> usize {
    let ranges = MEASURED_HEADS.min(heads.kv_count) * heads.width() * size_of::<Ranges>();
    let streams = [footprint(heads), Footprint::of(heads, false)].map(|stream| stream.least());
    ranges + ALIGN + streams[0].max(streams[1])
}

/// Of [`Buffers`]. A row is a pair of query tiles, which is what a wide step takes.
pub(super) fn footprint(heads: &Heads) -> Footprint {
    const TILE: usize = size_of::<Tile>();
    let (chunk, width, planes) = (heads.chunk_tiles(), heads.width(), plane_tiles(heads));
    // Queries in FP16 and in bytes, accumulators of twice the size, and partial products.
    let channels = (2 + 1 + 2 * 2 + 3) * width;
    let per_query_tile = (2 * planes + channels) * TILE
        + 3 * size_of::<Rescale>()
        + STATISTICS_SLOTS * size_of::<Statistics>();
    Footprint {
        fixed: (4 * chunk + planes) * width * TILE,
        per_row: 2 * per_query_tile,
    }
}

/// Tiles of one query tile's scores against a chunk. Each two hold the two planes of 64 keys.
pub(super) fn plane_tiles(heads: &Heads) -> usize {
    heads.chunk_tiles().next_multiple_of(2)
}

/// All that the stream keeps in VTCM. The arrays are rings, with the newest first.
pub(super) struct Buffers<'v> {
    pub(super) half_queries: [&'v mut [Tile]; 2],
    pub(super) queries: Slots<'v, WideTile, 2>,
    pub(super) accumulators: Slots<'v, Accumulator, 2>,
    pub(super) half_keys: [&'v mut [Tile]; 2],
    pub(super) keys: [&'v mut [Tile]; 2],
    pub(super) values: [&'v mut [Tile]; 2],
    /// HMX has one and HVX the other, as with FP16 scores.
    pub(super) scores: [&'v mut [Tile]; 2],
    pub(super) partials: [&'v mut [Tile]; 3],
    pub(super) rescales: [&'v mut [Rescale]; 3],
    pub(super) statistics: Slots<'v, Statistics, STATISTICS_SLOTS>,
}

impl<'v> Buffers<'v> {
    pub(super) fn new(vtcm: &mut Arena<'v>, heads: &Heads, pairs: usize) -> Result<Self, Error> {
        let (chunk, width, planes) = (heads.chunk_tiles(), heads.width(), plane_tiles(heads));
        let group = 2 * pairs;
        Ok(Self {
            half_queries: vtcm.take_each(group * width)?,
            queries: Slots(vtcm.take_each(pairs * width)?),
            accumulators: Slots(vtcm.take_each(group * width)?),
            half_keys: vtcm.take_each(chunk * width)?,
            keys: vtcm.take_each(planes / 2 * width)?,
            values: vtcm.take_each(chunk * width)?,
            scores: vtcm.take_each(group * planes)?,
            partials: vtcm.take_each(group * width)?,
            rescales: vtcm.take_each(group)?,
            statistics: Slots(vtcm.take_each(group)?),
        })
    }

    /// Moves each item's buffers on to its next stage.
    pub(super) fn advance(&mut self, keys_are_ready: bool, values_arrived: bool) {
        self.half_queries.rotate_right(1);
        self.half_keys.rotate_right(1);
        self.keys.rotate_right(keys_are_ready.into());
        self.values.rotate_right(values_arrived.into());
        self.scores.rotate_right(1);
        self.partials.rotate_right(1);
        self.rescales.rotate_right(1);
    }
}
