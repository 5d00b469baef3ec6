//! A first reference for each query, from the keys that trained models attend to most.
//!
//! Those are the first keys, where language models park their attention, and a query's own
//! neighbours. So before a group meets its first chunk, each of its query tiles is scored against two
//! key tiles: the first, and its own. The largest of those scores is seldom far below the true peak.

use core::iter::zip;

use hvx_hmx_sys::Tile;

use super::items::Item;
use super::softmax::Statistics;
use super::stream::{KeyStream, Operands};
use crate::Grid;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::pipeline::grid_mut;

/// The first key tile, and the query tile's own unless that is the first.
pub(super) const SEED_TILES: usize = 2;

impl KeyStream<'_> {
    /// Starts to fill `keys` with the first key tile, and then each row's own.
    pub(super) fn fetch_seeds<'p>(
        &'p self,
        lead: &mut Lead<'_, 'p>,
        item: &Item,
        mut keys: &'p mut [Tile],
        masks: &'p mut [Tile],
    ) {
        if item.rows.is_empty() {
            return;
        }
        let (all, width) = (self.keys(item.key_head), self.heads.width());
        let own = item.rows.clone().map(|row| self.heads.own_key_tile(row));
        // Tiles that follow each other share a copy. An own tile that is the first needs none.
        let mut tiles = core::iter::once(0).chain(own).enumerate().peekable();
        while let Some((at, first)) = tiles.next() {
            let mut end = first + 1;
            while tiles.next_if(|&(_, tile)| tile == end).is_some() {
                end += 1;
            }
            let to = keys.split_off_mut(..(end - first) * width);
            if let Some(to) = to.filter(|_| at == 0 || end > 1) {
                lead.copy(all.row_range(first..end), grid_mut(to, end - first, width));
            }
        }

        let Some(mask) = self.mask else { return };
        for (row, to) in zip(item.rows.clone(), masks.chunks_mut(SEED_TILES)) {
            let own = self.heads.own_key_tile(row);
            let from = mask.row(self.heads, item.key_head, row);
            let both = Grid::new(from, seed_tiles(own), 1, own.max(1));
            let both = both.expect("a row of the mask has every key tile");
            lead.copy(both, grid_mut(to, seed_tiles(own), 1));
        }
    }

    /// The scores against what [`fetch_seeds`](Self::fetch_seeds) brought.
    pub(super) fn score_seeds(
        &self,
        lead: &mut Lead<'_, '_>,
        operands: Operands<'_>,
        item: &Item,
        statistics: &[Statistics],
        scores: &mut [Tile],
    ) {
        // Every query still has a reference of zero.
        let Some(any) = statistics.first() else {
            return;
        };
        lead.bias(&any.bias);
        let width = self.heads.width();
        let rows = zip(
            operands.queries.chunks(width),
            scores.chunks_mut(SEED_TILES),
        );
        for (row, (queries, scores)) in rows.enumerate() {
            let own = self.heads.own_key_tile(item.rows.start + row);
            for (at, scores) in scores[..seed_tiles(own)].iter_mut().enumerate() {
                let keys = &operands.keys[at * (1 + row) * width..][..width];
                lead.accumulate(keys, queries);
                if self.mask.is_some() {
                    lead.accumulate(self.gain, &operands.mask[row * SEED_TILES + at..][..1]);
                }
                lead.store(scores);
            }
        }
    }

    /// Takes each query's reference from those scores.
    pub(super) fn seed_jobs(
        &self,
        item: &Item,
        scores: &mut [Tile],
        statistics: &mut [Statistics],
    ) -> impl Jobs {
        let (heads, softmax) = (self.heads, self.softmax);
        let rows = zip(item.rows.clone(), scores.chunks_mut(SEED_TILES)).zip(statistics);
        jobs(rows, move |((row, scores), statistics)| {
            let own = heads.own_key_tile(row);
            let scores = &mut scores[..seed_tiles(own)];
            for (scores, key_tile) in zip(scores.chunks_mut(1), [0, own]) {
                softmax.trim(scores, heads.query_tile(row), key_tile);
            }
            softmax.seed(scores, statistics);
        })
    }
}

fn seed_tiles(own: usize) -> usize {
    SEED_TILES - usize::from(own == 0)
}
