//! Fits attention to VTCM.

use hvx_hmx_sys::Tile;

use super::heads::Heads;
use super::softmax::{Rescale, Statistics};
use crate::arena::ALIGN;

/// The most query tiles in a phase: each has one bit of a word to ask for a retry.
const LARGEST_GROUP: usize = u32::BITS as usize;

/// Query tiles that VTCM holds at once. Neither number changes a bit of the result.
#[derive(Clone, Copy)]
pub(super) struct Batching {
    /// Those that share one pass over the keys.
    pub(super) batch: usize,
    /// Those in one stage of the pipeline.
    pub(super) group: usize,
}

/// Bytes of VTCM.
pub(super) struct Footprint {
    fixed: usize,
    per_group_tile: usize,
    per_batch_tile: usize,
}

impl Footprint {
    pub(super) fn of(heads: &Heads, masked: bool) -> Self {
        const TILE: usize = size_of::<Tile>();
        let (chunk, width) = (heads.chunk_tiles(), heads.width());
        let score_buffers = if masked { 6 } else { 3 };
        Self {
            fixed: (4 * chunk * width + 1) * TILE,
            per_group_tile: (score_buffers * chunk + 2 * width) * TILE + 3 * size_of::<Rescale>(),
            per_batch_tile: 3 * width * TILE + size_of::<Statistics>(),
        }
    }

    /// The least that will do, wherever it starts.
    pub(super) fn least(&self) -> usize {
        self.least_aligned() + ALIGN
    }

    pub(super) fn least_aligned(&self) -> usize {
        self.fixed + self.per_group_tile + self.per_batch_tile
    }

    /// Gives half of the room to groups, which save barriers, and half to batches, which save
    /// passes over the keys. `vtcm` is at least [`Footprint::least_aligned`].
    pub(super) fn plan(&self, vtcm: usize, query_tiles: usize) -> Batching {
        let room = vtcm - self.fixed;
        let group = (room / 2 / self.per_group_tile).clamp(1, LARGEST_GROUP);
        let largest = (room - group * self.per_group_tile) / self.per_batch_tile;
        let batch = query_tiles.div_ceil(query_tiles.div_ceil(largest));
        Batching {
            batch,
            group: group.min(batch),
        }
    }
}
