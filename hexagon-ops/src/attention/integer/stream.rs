//! Streams the keys and values past the queries, as [with FP16 scores](crate::attention::stream).
//!
//! ```text
//! for every item                          for a group's first or last item only
//! DMA  keys in                            DMA  queries in
//! HVX  quantise them                      HVX  quantise them
//! HMX  scores
//! HVX  softmax     DMA  values in
//! HMX  PV product
//! HVX  merge into FP32 accumulators       HVX  normalise and transpose
//!                                         DMA  results out
//! ```

use core::iter::zip;
use core::ops::Range;

use hvx_hmx_sys::{Convert, Tile, WideTile};

use super::plan::{Buffers, plane_tiles};
use super::quantise::quantise_keys;
use super::ranges::{Ranges, repeat_last_key};
use super::softmax::Statistics;
use crate::attention::items::Item;
use crate::attention::softmax::Rescale;
use crate::attention::stream::KeyStream;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::pipeline::stages_of;
use crate::tiled::SIDE;

const STAGES: usize = 7;
/// Tiles of 64 keys that one job quantises.
const BLOCKS_PER_JOB: usize = 2;
/// For each of two query tiles, the low plane of its scores and then the high one.
const PLANES: [[Convert; 2]; 2] = [[plane(0), plane(1)], [plane(2), plane(3)]];

const fn plane(set: u32) -> Convert {
    let keep = set.is_multiple_of(2);
    Convert::Plane { set, keep }
}

pub(super) struct IntegerStream<'a> {
    pub(super) stream: &'a KeyStream<'a>,
    /// `[key head][channel tile]`, from `first_head` on.
    pub(super) ranges: &'a [Ranges],
    pub(super) first_head: usize,
}

impl IntegerStream<'_> {
    /// Replaces the items' `tiles`, the queries, by the result.
    pub(super) fn run(
        &self,
        items: impl Iterator<Item = Item>,
        mut buffers: Buffers<'_>,
        tiles: &mut [Tile],
    ) {
        for stages in stages_of(items, Item::default()) {
            self.phase(&stages, &mut buffers, tiles);
        }
    }

    fn phase(&self, stages: &[Item; STAGES], buffers: &mut Buffers<'_>, tiles: &mut [Tile]) {
        let [load, quantise, score, weigh, pv, merge, store] = stages;
        let [arrive, start] = &[load, quantise].map(Item::if_first);
        let (finish, store) = (&merge.if_last(), &store.if_last());
        let Buffers {
            half_queries: [arriving, arrived],
            queries,
            accumulators,
            half_keys: [next_half_keys, half_keys],
            keys: [next_keys, keys],
            values: [next_values, values],
            scores: [weights, raw],
            partials: [new_partials, partials, results],
            rescales: [new_rescales, rescales, last_rescales],
            statistics,
        } = buffers;
        let (stream, width) = (self.stream, self.stream.heads.width());
        let [quantised, scoring] = queries.whole([start, score]);
        let [started, scored, weighed, finished] = statistics.of([start, score, weigh, finish], 1);
        let [accumulators] = accumulators.of([merge], width);
        let places = [arrive, store].map(|item| stream.queries.place(item));
        let [source, destination] = tiles
            .get_disjoint_mut(places)
            .expect("groups share no tile");
        let (arriving, arrived) = (&mut arriving[..source.len()], &mut **arrived);

        let total = |row| finished.get(row).map(|own: &Statistics| own.total);
        let jobs = self
            .softmax_jobs(weigh, raw, weighed, new_rescales)
            .and(self.query_jobs(start, arrived, quantised, started))
            .and(self.key_jobs(quantise, half_keys, next_keys))
            .and(stream.merge_jobs(merge, partials, last_rescales, total, accumulators));
        stream.threads.phase(jobs, |lead| {
            stream.fetch_keys(lead, load, next_half_keys, &mut []);
            stream.fetch_values(lead, weigh, next_values);
            stream.queries.load(lead, source, arriving);
            let results = &results[..store.rows.len() * width];
            stream.queries.store(lead, results, destination);
            let weights_by_row = weights.chunks(plane_tiles(stream.heads));
            stream.pv_product(lead, pv, values, weights_by_row, rescales, new_partials);
            self.score(lead, score, keys, scoring, scored, weights);
        });
        stream.threads.count_integer_scores(weigh.rows.len());
        buffers.advance(!quantise.fetch.is_empty(), !weigh.fetch.is_empty());
    }

    fn ranges(&self, item: &Item) -> &[Ranges] {
        let width = self.stream.heads.width();
        &self.ranges[item.key_head.saturating_sub(self.first_head) * width..][..width]
    }

    /// The keys in some key `tiles`, without the padding.
    fn count_keys(&self, tiles: &Range<usize>) -> usize {
        self.stream.heads.keys.min(tiles.end * SIDE) - tiles.start * SIDE
    }

    /// Each two query tiles become the two halves of wide ones.
    fn query_jobs(
        &self,
        item: &Item,
        from: &mut [Tile],
        to: &mut [WideTile],
        statistics: &mut [Statistics],
    ) -> impl Jobs {
        let (heads, ranges) = (self.stream.heads, self.ranges(item));
        let width = ranges.len();
        let tiles = zip(from.chunks_mut(2 * width), to.chunks_mut(width));
        let pairs = zip(tiles, statistics.chunks_mut(2));
        jobs(pairs, move |((from, to), statistics)| {
            for (half, (from, own)) in zip(from.chunks_mut(width), statistics).enumerate() {
                own.start(heads, from, ranges, to, half);
            }
        })
    }

    fn key_jobs(&self, item: &Item, from: &mut [Tile], to: &mut [Tile]) -> impl Jobs {
        let (ranges, keys) = (self.ranges(item), self.count_keys(&item.fetch));
        let width = ranges.len();
        let from = from[..item.fetch.len() * width].chunks_mut(2 * BLOCKS_PER_JOB * width);
        let parts = from.zip(to.chunks_mut(BLOCKS_PER_JOB * width)).enumerate();
        jobs(parts, move |(job, (from, to))| {
            let rows = from.len() / width * SIDE;
            let padding = (job * 2 * BLOCKS_PER_JOB * SIDE + rows).saturating_sub(keys);
            for Tile(last) in from.iter_mut().rev().take(width).filter(|_| padding > 0) {
                repeat_last_key(last, SIDE - padding);
            }
            for (from, to) in zip(from.chunks(2 * width), to.chunks_mut(width)) {
                // A last tile that has no partner stands in for it.
                quantise_keys([&from[..width], &from[from.len() - width..]], ranges, to);
            }
        })
    }

    /// The half of a wide step that an odd query tile leaves over makes scores that nothing reads.
    fn score(
        &self,
        lead: &mut Lead<'_, '_>,
        item: &Item,
        keys: &[Tile],
        queries: &[WideTile],
        statistics: &[Statistics],
        scores: &mut [Tile],
    ) {
        let heads = self.stream.heads;
        let (width, planes) = (heads.width(), plane_tiles(heads));
        let blocks = item.visible(heads, 0).len().div_ceil(2);
        let pairs = zip(queries.chunks(width), scores.chunks_mut(2 * planes));
        for (pair, (queries, scores)) in zip(statistics.chunks(2), pairs) {
            let biases = pair.iter().cycle().flat_map(|own| &own.biases);
            for (set, bias) in zip(0..4, biases) {
                lead.integer_bias(set, bias);
            }
            let (first, second) = scores.split_at_mut(planes);
            let results = [first, second].map(|own| &mut own[..2 * blocks]);
            lead.integer_products(&keys[..blocks * width], queries, PLANES, results);
        }
    }

    fn softmax_jobs(
        &self,
        item: &Item,
        scores: &mut [Tile],
        statistics: &mut [Statistics],
        rescales: &mut [Rescale],
    ) -> impl Jobs {
        let heads = self.stream.heads;
        let keys = self.count_keys(&item.visible(heads, 0));
        let rows = zip(
            scores.chunks_mut(plane_tiles(heads)),
            zip(statistics, rescales),
        );
        jobs(rows, move |(scores, (statistics, rescale))| {
            statistics.weigh(scores, keys, rescale);
        })
    }
}
