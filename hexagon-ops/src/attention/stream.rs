//! Streams the keys and values past the queries, in one pipeline for all heads.
//!
//! An [`Item`] is one chunk of keys against one group of query tiles. Nine stages overlap, each on
//! its own item:
//!
//! ```text
//! for every item                          for a group's first or last item only
//!                                         DMA  queries in
//!                                         HVX  transpose them     DMA  seed keys in
//!                                         HMX  seed scores
//! DMA  keys and mask in                   HVX  seed the references
//! HMX  scores
//! HVX  softmax     DMA  values in
//! HMX  PV product
//! HVX  merge into FP32 accumulators       HVX  normalise and transpose
//!                                         DMA  results out
//! ```
//!
//! A phase runs all nine, and then each item moves on a stage. Its buffers follow it, because each
//! ring of them rotates. A chunk's keys and values are fetched once for a pair of groups.

use core::iter::zip;
use core::slice::Chunks;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hvx_hmx_sys::{Tile, Vector, count};

use super::heads::Heads;
use super::items::Item;
use super::merge::{self, Accumulator};
use super::plan::Buffers;
use super::queries::Queries;
use super::softmax::{Outcome, Rescale, Softmax, Statistics};
use super::tiles::MaskTiles;
use crate::Grid;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Threads;
use crate::pipeline::{grid, grid_mut, stages_of};
use crate::tiled::transpose;

const STAGES: usize = 9;
/// A retry takes the peak that the last attempt found as its reference, so one is enough. But a
/// score that saturated FP16 hides the true peak, which then takes a second.
pub(super) const RETRIES: usize = 2;

/// One call's tensors in ordinary memory.
pub(super) struct KeyStream<'a> {
    pub(super) threads: &'a Threads<'a>,
    pub(super) heads: &'a Heads,
    pub(super) softmax: &'a Softmax<'a>,
    pub(super) queries: Queries,
    /// `[head][key tile][channel tile]`, with so many tiles from one head to the next.
    pub(super) keys: (&'a [Tile], usize),
    /// As `keys`, each tile transposed.
    pub(super) values: (&'a [Tile], usize),
    /// HMX adds it to the scores before it rounds them.
    pub(super) mask: Option<MaskTiles<'a>>,
    /// In VTCM: a diagonal that undoes the scale of the scores, for what is added to them.
    pub(super) gain: &'a [Tile],
}

/// What HMX multiplies to make an item's scores, in VTCM.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub(super) queries: &'a [Tile],
    pub(super) keys: &'a [Tile],
    pub(super) mask: &'a [Tile],
}

/// What the softmax of an item works on, in VTCM.
pub(super) struct Weighing<'a> {
    pub(super) scores: &'a mut [Tile],
    pub(super) statistics: &'a mut [Statistics],
    pub(super) rescales: &'a mut [Rescale],
    pub(super) references: &'a mut [Tile],
}

/// The rows that a retry is for, each one bit, with their references as masks.
type Retry<'a> = Option<(u32, &'a [Tile])>;

impl<'a> KeyStream<'a> {
    /// Replaces `tiles`, the queries, by the result.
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
        let [arrive, start, sample, load, score, weigh, pv, merge, store] = stages;
        let [arrive, start, sample, seed] = &[arrive, start, sample, load].map(Item::if_first);
        let (finish, store) = (&merge.if_last(), &store.if_last());
        let Buffers {
            queries,
            accumulators,
            seed_keys: [next_seed_keys, seed_keys],
            seed_masks: [next_seed_masks, seed_masks],
            seed_scores: [new_seed_scores, seed_scores],
            keys: [other_keys, keys],
            values: [next_values, values],
            masks: [next_mask, mask, last_mask],
            scores: [weights, raw],
            partials: [new_partials, partials, results],
            references,
            rescales: [new_rescales, rescales, last_rescales],
            statistics,
        } = buffers;
        let width = self.heads.width();
        let [arriving, arrived, sampling, scoring, retrying] =
            queries.of([arrive, start, sample, score, weigh], width);
        let [started, sampled, seeded, scored, weighed, finished] =
            statistics.of([start, sample, seed, score, weigh, finish], 1);
        let [accumulators] = accumulators.of([merge], width);
        let places = tiles.get_disjoint_mut([arrive, store].map(|item| self.queries.place(item)));
        let [source, destination] = places.expect("groups share no tile");
        let operands = |queries, keys, mask| Operands {
            queries,
            keys,
            mask,
        };

        // Bit `n` asks for a retry of the `n`th query tile of `weigh`.
        let far = AtomicU32::new(0);
        let mut weighing = Weighing {
            scores: raw,
            statistics: weighed,
            rescales: new_rescales,
            references,
        };
        let total = |row| finished.get(row).map(|own| self.softmax.total(own));
        let jobs = self
            .softmax_jobs(weigh, None, &mut weighing, &far)
            .and(self.merge_jobs(merge, partials, last_rescales, total, accumulators))
            .and(self.start_jobs(arrived, started))
            .and(self.seed_jobs(seed, seed_scores, seeded));
        self.threads.phase(jobs, |lead| {
            self.fetch_keys(lead, load, other_keys, next_mask);
            self.fetch_values(lead, weigh, next_values);
            self.queries.load(lead, source, arriving);
            let results = &results[..store.rows.len() * width];
            self.queries.store(lead, results, destination);
            let weights_by_row = weights.chunks(self.heads.chunk_tiles());
            self.pv_product(lead, pv, values, weights_by_row, rescales, new_partials);
            // A mask makes many copies, and the queue is short. By now it has room again.
            self.fetch_seeds(lead, start, next_seed_keys, next_seed_masks);
            let seeds = operands(sampling, seed_keys, seed_masks);
            self.score_seeds(lead, seeds, sample, sampled, new_seed_scores);
            let operands = operands(scoring, keys, mask);
            self.score(lead, operands, score, None, scored, weights);
        });

        let rows = 0..weigh.rows.len();
        let blocks = rows.filter(|&row| !weigh.visible(self.heads, row).is_empty());
        let blocks = blocks.fold(0_u32, |blocks, row| blocks | 1 << row);
        let far = far.into_inner() | count::dry_retries(blocks);
        self.threads.count_scores(blocks, far);
        if far != 0 {
            // `weigh` was scored a phase ago. If `score` has since begun a new chunk, the ring
            // has rotated, and the earlier keys are in its other buffer. They are still there:
            // a chunk has two items, so `load` has fetched none.
            let same_chunk = score.fetch.is_empty();
            let keys = if same_chunk { &*keys } else { &*other_keys };
            let operands = operands(retrying, keys, last_mask);
            self.retry(weigh, far, operands, weighing);
        }
        buffers.advance(!load.fetch.is_empty(), !weigh.fetch.is_empty());
    }

    pub(super) fn keys(&self, key_head: usize) -> Grid<'a, Tile> {
        self.head_of(self.keys, key_head)
    }

    fn head_of(&self, (tiles, step): (&'a [Tile], usize), key_head: usize) -> Grid<'a, Tile> {
        let own = &tiles[key_head * step..];
        grid(own, self.heads.key_tiles(), self.heads.width())
    }

    fn start_jobs(&self, queries: &mut [Tile], statistics: &mut [Statistics]) -> impl Jobs {
        let softmax = self.softmax;
        let rows = zip(queries.chunks_mut(self.heads.width()), statistics);
        jobs(rows, |(queries, statistics)| {
            transpose(queries);
            softmax.start(statistics);
        })
    }

    pub(super) fn fetch_keys<'p>(
        &'p self,
        lead: &mut Lead<'_, 'p>,
        item: &Item,
        keys: &'p mut [Tile],
        masks: &'p mut [Tile],
    ) {
        if !item.fetch.is_empty() {
            let to = grid_mut(keys, item.fetch.len(), self.heads.width());
            lead.copy(self.keys(item.key_head).row_range(item.fetch.clone()), to);
        }
        let Some(mask) = self.mask else { return };
        let rows = masks.chunks_mut(self.heads.chunk_tiles());
        for (row, to) in rows.take(item.rows.len()).enumerate() {
            let from = mask.row(self.heads, item.key_head, item.rows.start + row);
            let from = from.get(item.visible(self.heads, row)).unwrap_or_default();
            lead.copy(Grid::from(from), grid_mut(to, 1, from.len()));
        }
    }

    /// HMX reads them along the keys.
    pub(super) fn fetch_values<'p>(
        &'p self,
        lead: &mut Lead<'_, 'p>,
        item: &Item,
        values: &'p mut [Tile],
    ) {
        if !item.fetch.is_empty() {
            let all = self.head_of(self.values, item.key_head);
            let chunk = all.row_range(item.fetch.clone());
            fetch_by_channel(lead, chunk, values, self.heads.chunk_tiles());
        }
    }

    /// A key a row, and a query a column.
    fn score(
        &self,
        lead: &mut Lead<'_, '_>,
        operands: Operands<'_>,
        item: &Item,
        retry: Retry<'_>,
        statistics: &[Statistics],
        scores: &mut [Tile],
    ) {
        let (chunk, width) = (self.heads.chunk_tiles(), self.heads.width());
        for (row, statistics) in statistics.iter().enumerate() {
            let scores = &mut scores[row * chunk..][..item.visible(self.heads, row).len()];
            if retry.is_some_and(|(rows, _)| rows >> row & 1 == 0) || scores.is_empty() {
                continue;
            }
            let queries = &operands.queries[row * width..][..width];
            lead.bias(&statistics.bias);
            let keys = &operands.keys[..scores.len() * width];
            if self.mask.is_none() && retry.is_none() {
                lead.products(keys, queries, scores);
                continue;
            }
            for (at, (keys, scores)) in keys.chunks_exact(width).zip(scores).enumerate() {
                lead.accumulate(keys, queries);
                if self.mask.is_some() {
                    lead.accumulate(self.gain, &operands.mask[row * chunk + at..][..1]);
                }
                if let Some((_, references)) = retry {
                    lead.accumulate(self.gain, &references[row..][..1]);
                }
                lead.store(scores);
            }
        }
    }

    /// Turns each row's scores into weights, or sets its bit in `far`. A retry has only some rows.
    fn softmax_jobs(
        &self,
        item: &Item,
        retried: Option<u32>,
        weighing: &mut Weighing<'_>,
        far: &AtomicU32,
    ) -> impl Jobs {
        let (heads, softmax) = (self.heads, self.softmax);
        let tiles = zip(
            weighing.scores.chunks_mut(heads.chunk_tiles()),
            &mut *weighing.references,
        );
        let rows = tiles.zip(zip(&mut *weighing.statistics, &mut *weighing.rescales));
        jobs(
            rows.enumerate(),
            move |(row, ((scores, reference), (statistics, rescale)))| {
                let keys = item.visible(heads, row);
                if retried.is_some_and(|rows| rows >> row & 1 == 0) || keys.is_empty() {
                    return;
                }
                let scores = &mut scores[..keys.len()];
                softmax.trim(scores, heads.query_tile(item.rows.start + row), keys.start);
                let outcome =
                    softmax.weigh(retried.is_some(), scores, statistics, rescale, reference);
                if outcome == Outcome::TooFar {
                    far.fetch_or(1 << row, Relaxed);
                }
            },
        )
    }

    /// Repeats both stages for `rows`, whose references have moved. The pipeline waits.
    #[cold]
    fn retry(
        &self,
        item: &Item,
        mut rows: u32,
        operands: Operands<'_>,
        mut weighing: Weighing<'_>,
    ) {
        for _ in 0..RETRIES {
            self.threads.phase((), |lead| {
                let retry = Some((rows, &*weighing.references));
                self.score(
                    lead,
                    operands,
                    item,
                    retry,
                    weighing.statistics,
                    weighing.scores,
                );
            });
            let far = AtomicU32::new(0);
            let jobs = self.softmax_jobs(item, Some(rows), &mut weighing, &far);
            self.threads.phase(jobs, |_| ());
            rows = far.into_inner();
            if rows == 0 {
                return;
            }
        }
        self.threads.fault().overflow();
    }

    /// Each chunk's own weighted mean of its values: a channel a row, and a query a column.
    pub(super) fn pv_product(
        &self,
        lead: &mut Lead<'_, '_>,
        item: &Item,
        values: &[Tile],
        weights: Chunks<'_, Tile>,
        rescales: &[Rescale],
        partials: &mut [Tile],
    ) {
        let (chunk, width) = (self.heads.chunk_tiles(), self.heads.width());
        let rows = zip(weights, partials.chunks_mut(width)).take(item.rows.len());
        for (row, (weights, partials)) in rows.enumerate() {
            let depth = item.visible(self.heads, row).len();
            if depth == 0 {
                continue;
            }
            lead.bias(&rescales[row].bias);
            for (values, partial) in values.chunks_exact(chunk).zip(partials) {
                lead.accumulate(&values[..depth], &weights[..depth]);
                lead.store(partial);
            }
        }
    }

    /// After a group's last chunk, the result takes the place of `partials`. Only then has a
    /// row a `total` of its weights.
    pub(super) fn merge_jobs(
        &self,
        item: &Item,
        partials: &mut [Tile],
        rescales: &[Rescale],
        total: impl Fn(usize) -> Option<Vector> + Sync,
        accumulators: &mut [Accumulator],
    ) -> impl Jobs {
        let (heads, fault) = (self.heads, self.threads.fault());
        let width = heads.width();
        let rows = zip(partials.chunks_mut(width), accumulators.chunks_mut(width));
        jobs(rows.enumerate(), move |(row, (partials, own))| {
            if item.chunk == 0 {
                merge::clear(own);
            }
            if !item.visible(heads, row).is_empty() {
                fault.check_halves(merge::add(partials, &rescales[row], own));
            }
            if let Some(total) = total(row) {
                merge::normalise(own, total, partials);
                transpose(partials);
            }
        })
    }
}

/// Starts to copy a chunk into `to` as `[channel tile][key tile]`, with `stride` tiles a channel.
pub(super) fn fetch_by_channel<'p>(
    lead: &mut Lead<'_, 'p>,
    chunk: Grid<'p, Tile>,
    to: &'p mut [Tile],
    stride: usize,
) {
    for (channel, to) in zip(0..chunk.columns(), to.chunks_mut(stride)) {
        let from = chunk.column_range(channel..channel + 1);
        lead.copy(from, grid_mut(to, chunk.rows(), 1));
    }
}
