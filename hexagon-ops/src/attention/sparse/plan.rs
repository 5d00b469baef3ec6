//! Fits sparse attention to VTCM.

use hvx_hmx_sys::{Tile, Vector};

use crate::Error;
use crate::arena::Arena;
use crate::attention::heads::Heads;
use crate::attention::merge::Accumulator;
use crate::attention::softmax::{Rescale, Statistics};

/// The most tiles of keys in a span: each has one bit of a word.
pub(super) const LONGEST_SPAN: usize = u64::BITS as usize;
/// The most tiles of queries that are resident.
pub(super) const MOST_ROWS: usize = 128;
/// The most of them in an item: each has one bit of a word to ask for a retry.
pub(super) const ITEM_ROWS: usize = u32::BITS as usize;
/// Tiles of scores for each resident tile of queries. With a quarter of the keys visited, an item
/// then seldom runs out of them before it is full.
const SCORES_PER_ROW: usize = 4;

/// Tiles of keys in a span. It shapes the rounding, so it must not depend on VTCM. A tile of queries
/// pays for its statistics once a span, so a span is as long as 2 MiB allow for its four buffers.
pub(super) fn span_tiles(heads: &Heads) -> usize {
    let longest = LONGEST_SPAN / heads.width().div_ceil(4).next_power_of_two();
    longest.min(heads.key_tiles())
}

/// All that sparse attention keeps in VTCM, but for the diagonal gain, which is left room for.
pub(super) struct Buffers<'v> {
    /// Tiles of queries that there is room for.
    pub(super) rows: usize,
    pub(super) queries: &'v mut [Tile],
    /// The rows of the table that hold their groups, and their own words.
    pub(super) table: &'v mut [Vector],
    pub(super) words: &'v mut [Vector],
    pub(super) working: Working<'v>,
}

/// What changes during a band. The arrays are rings, with the newest first.
pub(super) struct Working<'v> {
    pub(super) accumulators: &'v mut [Accumulator],
    pub(super) statistics: &'v mut [Statistics],
    pub(super) keys: [&'v mut [Tile]; 2],
    pub(super) values: [&'v mut [Tile]; 2],
    /// HMX has one and HVX the other, as in dense attention. Between two bands, one holds the
    /// results, and the other the seeds' keys and scores.
    pub(super) scores: [&'v mut [Tile]; 2],
    pub(super) partials: [&'v mut [Tile]; 2],
    pub(super) references: &'v mut [Tile],
    pub(super) rescales: [&'v mut [Rescale]; 3],
}

impl<'v> Buffers<'v> {
    /// For as many tiles of queries as fit, which changes no bit. A list has so many `words`.
    pub(super) fn new(vtcm: &mut Arena<'v>, heads: &Heads, words: usize) -> Result<Self, Error> {
        const TILE: usize = size_of::<Tile>();
        let (span, width) = (span_tiles(heads), heads.width());
        let scores = |rows: usize| span + rows * SCORES_PER_ROW.max(width + 1);
        let item = |rows: usize| ITEM_ROWS.min(rows.div_ceil(2));
        let bytes = |rows: usize| {
            (4 * span * width + 2 * scores(rows) + 3 * rows * width + 2) * TILE
                + item(rows) * ((2 * width + 1) * TILE + 3 * size_of::<Rescale>())
                + rows * size_of::<Statistics>()
                + (2 * rows + 1) * words * size_of::<Vector>()
        };
        vtcm.require(bytes(1))?;
        let fitting = (1..=MOST_ROWS).rfind(|&rows| bytes(rows) <= vtcm.remaining());
        let fitting = fitting.unwrap_or(1);
        // Bands of one size leave none short.
        let rows = heads
            .query_tiles()
            .div_ceil(heads.query_tiles().div_ceil(fitting));
        // These come first, so that in a whole VTCM none crosses one of HMX's pages.
        let (keys, values) = (vtcm.take_each(span * width)?, vtcm.take_each(span * width)?);
        Ok(Self {
            rows,
            queries: vtcm.take(rows * width)?,
            working: Working {
                keys,
                values,
                accumulators: vtcm.take(rows * width)?,
                scores: vtcm.take_each(scores(fitting))?,
                partials: vtcm.take_each(item(rows) * width)?,
                references: vtcm.take(item(rows))?,
                rescales: vtcm.take_each(item(rows))?,
                statistics: vtcm.take(rows)?,
            },
            table: vtcm.take((rows + 1) * words)?,
            words: vtcm.take(rows * words)?,
        })
    }
}

impl Working<'_> {
    /// Moves each item's buffers on to its next stage.
    pub(super) fn advance(&mut self, keys_arrived: bool, values_arrived: bool) {
        self.keys.rotate_right(keys_arrived.into());
        self.values.rotate_right(values_arrived.into());
        self.scores.rotate_right(1);
        self.partials.rotate_right(1);
        self.rescales.rotate_right(1);
    }
}
