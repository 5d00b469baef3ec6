//! The sizes and options of an attention call.

use core::ops::Range;

use crate::Error;
use crate::tiled::SIDE;

const LARGEST_HEAD: usize = 512;
/// Keeps every count of tiles, and every difference of two rows, far inside 32 bits.
const MOST_ROWS: usize = 1 << 20;
const MOST_HEADS: usize = 1 << 10;

/// The sizes and options of an attention call. [`forward`](super::forward) checks them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub(super) count: usize,
    pub(super) kv_count: usize,
    pub(super) head_dim: usize,
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) causal: bool,
    pub(super) last_key_count: u32,
    scale: Option<f32>,
}

impl Heads {
    /// `heads` heads of `head_dim` channels, in which each of `queries` rows sees all `keys` rows.
    ///
    /// `head_dim` is a multiple of 32 up to 512. There are 1 to 1,024 heads, and 1 to 2^20 rows.
    ///
    /// The GPU's `Attention::new` takes these four in another order. A [program](crate::program)
    /// names its sizes, and runs on either engine.
    #[must_use]
    pub const fn new(heads: usize, head_dim: usize, queries: usize, keys: usize) -> Self {
        Self {
            count: heads,
            kv_count: heads,
            head_dim,
            queries,
            keys,
            causal: false,
            last_key_count: 1,
            scale: None,
        }
    }

    /// Grouped-query attention: query head `h` reads key and value head `h / (heads / kv_heads)`.
    #[must_use]
    pub const fn with_kv_heads(mut self, kv_heads: usize) -> Self {
        self.kv_count = kv_heads;
        self
    }

    /// If `causal`, the last query sees every key, and each earlier one a key fewer.
    #[must_use]
    pub const fn with_causal(mut self, causal: bool) -> Self {
        self.causal = causal;
        self
    }

    /// Counts the last key and value `count` times, which stands for that many equal padding rows.
    #[must_use]
    pub const fn with_last_key_count(mut self, count: u32) -> Self {
        self.last_key_count = count;
        self
    }

    /// Multiplies the scores by `scale`, from 2^-12 to 2^8, instead of `1 / sqrt(head_dim)`.
    #[must_use]
    pub const fn with_scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        Error::unless(
            self.head_dim.is_multiple_of(SIDE) && (1..=LARGEST_HEAD).contains(&self.head_dim),
            "the head size must be a multiple of 32, up to 512",
        )?;
        Error::unless(
            (1..=MOST_HEADS).contains(&self.count) && self.count.is_multiple_of(self.kv_count),
            "there must be 1 to 1024 query heads, a multiple of the key and value heads",
        )?;
        Error::unless(
            (1..=MOST_ROWS).contains(&self.queries) && (1..=MOST_ROWS).contains(&self.keys),
            "there must be 1 to 1048576 queries, and as many keys at most",
        )?;
        Error::unless(
            self.last_key_count > 0,
            "the last key must count at least once",
        )?;
        Error::unless(
            (1.0 / 4096.0..=256.0).contains(&self.scale()),
            "the scale must be from 2^-12 to 2^8",
        )
    }

    pub(crate) fn scale(&self) -> f32 {
        // Heron's method, since `core` has no square root.
        let size = self.head_dim as f32;
        let root = || (0..8).fold(12.0, |root, _| (root + size / root) / 2.0);
        self.scale.unwrap_or_else(|| 1.0 / root())
    }

    /// Tiles across one head.
    pub(super) fn width(&self) -> usize {
        self.head_dim / SIDE
    }

    pub(super) fn query_tiles(&self) -> usize {
        self.queries.div_ceil(SIDE)
    }

    pub(super) fn key_tiles(&self) -> usize {
        self.keys.div_ceil(SIDE)
    }

    /// Query heads that share a key head.
    pub(super) fn group(&self) -> usize {
        self.count / self.kv_count
    }

    /// The rows of a tile that each query head gets, if there are so few queries that the heads of
    /// a group can share tiles. It is even, since a vector holds two rows, and divides 32.
    pub(super) fn folded_rows(&self) -> Option<usize> {
        let least = self.queries.next_power_of_two().max(2);
        let filling = SIDE / self.group().next_power_of_two();
        (self.group() > 1 && least < SIDE).then_some(least.max(filling))
    }

    /// Which tile of its own head's queries is tile `index` of a key head's, counted head by head.
    pub(super) fn query_tile(&self, index: usize) -> usize {
        // Hexagon divides in software.
        if index < self.query_tiles() {
            index
        } else {
            index % self.query_tiles()
        }
    }

    /// Tiles of all queries, and of all keys. They saturate, so no buffer can match a bad size.
    pub(super) fn tiles(&self) -> (usize, usize) {
        (
            (self.query_tiles() * self.width()).saturating_mul(self.count),
            (self.key_tiles() * self.width()).saturating_mul(self.kv_count),
        )
    }

    /// Key tiles between two updates of the running statistics. It shapes the rounding, so it
    /// must not depend on VTCM.
    pub(super) fn chunk_tiles(&self) -> usize {
        let longest = if self.head_dim <= 256 { 32 } else { 16 };
        self.key_tiles().min(longest)
    }

    /// How many keys `query` sees if keys never ran out. Zero or less means none.
    pub(super) fn horizon(&self, query: usize) -> isize {
        let unlimited = (self.keys + SIDE) as isize;
        if self.causal {
            (self.keys + query + 1) as isize - self.queries as isize
        } else {
            unlimited
        }
    }

    /// The key tile at the place of the first query, in tile `index` of a key head's. As in causal
    /// attention, the last query stands at the last key.
    pub(super) fn own_key_tile(&self, index: usize) -> usize {
        // A decoded token is bound by memory, and seldom needs more of a seed than the first keys.
        if self.queries == 1 {
            return 0;
        }
        (self.query_tile(index) * SIDE + self.keys).saturating_sub(self.queries) / SIDE
    }

    /// How many key tiles some query sees, in tile `index` of a key head's.
    fn seen_tiles(&self, index: usize) -> usize {
        let horizon = self.horizon(self.query_tile(index) * SIDE + SIDE - 1);
        (horizon.max(0) as usize).min(self.keys).div_ceil(SIDE)
    }

    /// The chunks that hold those key tiles.
    pub(super) fn chunks(&self, index: usize) -> usize {
        self.seen_tiles(index).div_ceil(self.chunk_tiles())
    }

    /// Those of them that lie in `chunk`.
    pub(super) fn visible(&self, chunk: usize, index: usize) -> Range<usize> {
        let start = chunk * self.chunk_tiles();
        let end = self.seen_tiles(index);
        start..end.clamp(start, start + self.chunk_tiles())
    }
}
