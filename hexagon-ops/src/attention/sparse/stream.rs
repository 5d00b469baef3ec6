//! Streams the spans of keys and values past one band's queries.
//!
//! An [`Item`] is one span against some of the resident tiles of queries. Five stages overlap, each
//! on its own item, as [in dense attention](crate::attention::stream):
//!
//! ```text
//! for every item                          for a span's first item only
//!                                         DMA  keys in
//! HMX  scores of the visited tiles        HVX  survey the next span
//! HVX  softmax                            DMA  values in
//! HMX  PV product
//! HVX  merge into FP32 accumulators
//! ```

use core::iter::zip;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hvx_hmx_sys::{Tile, count};

use super::Call;
use super::lists::{Listed, Span};
use super::plan::{ITEM_ROWS, Working, span_tiles};
use crate::Grid;
use crate::attention::merge::{self, Accumulator};
use crate::attention::softmax::{Outcome, Rescale, Softmax, Statistics};
use crate::attention::stream::{RETRIES, Weighing, fetch_by_channel};
use crate::groups::set_bits;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::pipeline::grid_mut;

const STAGES: usize = 5;
/// Two spans are in use while the next is surveyed.
const SPANS: usize = 3;

/// It has no rows while the pipeline fills or drains.
#[derive(Clone, Default)]
struct Item {
    span: usize,
    is_first: bool,
    /// Of the resident tiles of queries.
    rows: Range<usize>,
    /// A bit for each of those that visits any keys.
    busy: u32,
}

impl Item {
    /// The item after this one, as far as `room` tiles hold its scores. `visits` gives a span's.
    ///
    /// A row's next scores need the reference that the softmax of its last ones finds, so two items
    /// in a row share none. That also gives each span two items, which its buffers count on.
    fn next<'s>(&self, rows: usize, room: usize, visits: impl Fn(usize) -> &'s [u64]) -> Self {
        let is_first = self.rows.end == rows && !self.is_first;
        let (span, start, limit) = match is_first {
            true => (self.span + 1, 0, self.rows.start),
            false => (self.span, self.rows.end, rows),
        };
        let most = rows.div_ceil(rows.div_ceil(ITEM_ROWS).max(2));
        let (mut end, mut busy, mut tiles) = (start, 0, 0);
        for visits in &visits(span)[start..limit.min(start + most)] {
            tiles += visits.count_ones() as usize;
            if tiles > room {
                break;
            }
            busy |= u32::from(*visits != 0) << (end - start);
            end += 1;
        }
        Self {
            span,
            is_first,
            rows: start..end,
            busy,
        }
    }
}

pub(super) struct SpanStream<'a> {
    pub(super) call: &'a Call<'a>,
    /// Those of the band's head, in ordinary memory.
    pub(super) keys: Grid<'a, Tile>,
    pub(super) values: Grid<'a, Tile>,
    /// These two are in VTCM.
    pub(super) listed: Listed<'a>,
    pub(super) queries: &'a [Tile],
}

/// What HMX makes an item's scores from.
#[derive(Clone, Copy)]
struct Operands<'a> {
    item: &'a Item,
    visits: &'a [u64],
    keys: &'a [Tile],
}

impl SpanStream<'_> {
    /// The first of `spans` has been surveyed, and its keys have arrived.
    pub(super) fn run(&self, spans: &mut [Span; SPANS], buffers: &mut Working<'_>) {
        let (rows, room) = (self.listed.cuts.len(), buffers.scores[0].len());
        let count = self.keys.rows().div_ceil(span_tiles(self.call.heads));
        let next = |item: &Item, spans: &[Span; SPANS]| {
            let is_over = item.span + 1 == count && item.rows.end == rows && !item.is_first;
            (!is_over).then(|| item.next(rows, room, |span| &spans[span % SPANS].visits))
        };
        // As if a span had ended before the first.
        let before = Item {
            rows: rows..rows,
            ..Item::default()
        };
        let mut stages: [Item; STAGES] = Default::default();
        stages[0] = Item {
            span: 0,
            ..before.next(rows, room, |_| &spans[0].visits)
        };
        let mut draining = 0;
        while draining < STAGES - 1 {
            let item = (draining == 0).then(|| next(&stages[0], spans)).flatten();
            draining += usize::from(item.is_none());
            stages.rotate_right(1);
            stages[0] = item.unwrap_or_default();
            self.phase(&stages, spans, buffers);
        }
    }

    fn phase(&self, stages: &[Item; STAGES], spans: &mut [Span; SPANS], buffers: &mut Working<'_>) {
        let [load, score, weigh, pv, merge] = stages;
        let Working {
            accumulators,
            statistics,
            keys: [other_keys, keys],
            values: [next_values, values],
            scores: [weights, raw],
            partials: [new_partials, partials],
            references,
            rescales: [new_rescales, rescales, last_rescales],
        } = buffers;
        let (call, length) = (self.call, span_tiles(self.call.heads));
        let mut spans = spans.each_mut().map(Some);
        let next = (score.span + 1) * length..self.keys.rows().min((score.span + 2) * length);
        let surveyed =
            spans[(score.span + 1) % SPANS].take_if(|_| score.is_first && !next.is_empty());
        let span_of = |item: &Item| spans[item.span % SPANS].as_deref();
        let visits =
            |item: &Item| span_of(item).map_or(&[][..], |span| &span.visits[item.rows.clone()]);
        let [scored, weighed] = statistics
            .get_disjoint_mut([score.rows.clone(), weigh.rows.clone()])
            .expect("items in a row share no tile");

        // Bit `n` asks for a retry of the `n`th tile of `weigh`.
        let far = AtomicU32::new(0);
        let mut weighing = Weighing {
            scores: raw,
            statistics: weighed,
            rescales: new_rescales,
            references,
        };
        let weigher =
            span_of(weigh).map(|span| self.softmax_jobs(weigh, span, None, &mut weighing, &far));
        let surveying = surveyed.map(|span| span.survey(next, call.keys, self.listed));
        let merging = self.merge_jobs(merge, partials, last_rescales, accumulators);
        let jobs = (surveying, weigher).and(merging);
        call.threads.phase(jobs, |lead| {
            if let Some(span) = span_of(load).filter(|_| load.is_first) {
                self.fetch_keys(lead, span, other_keys);
            }
            if let Some(span) = span_of(weigh).filter(|_| weigh.is_first) {
                let (tiles, skipped) = span.visited(self.listed.cuts.len());
                fetch_by_channel(
                    lead,
                    self.values.row_range(tiles),
                    &mut next_values[skipped..],
                    length,
                );
            }
            self.pv_product(lead, visits(pv), values, weights, rescales, new_partials);
            let operands = Operands {
                item: score,
                visits: visits(score),
                keys,
            };
            self.score(lead, operands, None, scored, weights);
        });

        let far = far.into_inner() | count::dry_retries(weigh.busy);
        call.threads.count_scores(weigh.busy, far);
        if let Some(span) = span_of(weigh).filter(|_| far != 0) {
            // If `score` has begun a new span, the earlier keys are still in the ring's other buffer.
            let operands = Operands {
                item: weigh,
                visits: visits(weigh),
                keys: if score.is_first { other_keys } else { keys },
            };
            self.retry(operands, span, far, weighing);
        }
        buffers.advance(load.is_first, weigh.is_first);
    }

    pub(super) fn fetch_keys<'p>(
        &'p self,
        lead: &mut Lead<'_, 'p>,
        span: &Span,
        keys: &'p mut [Tile],
    ) {
        let ((tiles, skipped), width) = (span.visited(self.listed.cuts.len()), self.keys.columns());
        let to = grid_mut(&mut keys[skipped * width..], tiles.len(), width);
        lead.copy(self.keys.row_range(tiles), to);
    }

    /// A key a row, and a query a column. A retry has only some rows, and adds their references.
    fn score(
        &self,
        lead: &mut Lead<'_, '_>,
        Operands { item, visits, keys }: Operands<'_>,
        retry: Option<(u32, &[Tile])>,
        statistics: &[Statistics],
        scores: &mut [Tile],
    ) {
        let width = self.keys.columns();
        let queries = self.queries[item.rows.start * width..].chunks(width);
        let rows = zip(
            zip(visits, by_row(visits, scores)),
            zip(queries, statistics),
        );
        for (row, ((&visits, scores), (queries, statistics))) in rows.enumerate() {
            if retry.map_or(item.busy, |(rows, _)| rows) >> row & 1 == 0 {
                continue;
            }
            lead.bias(&statistics.bias);
            let Some((_, references)) = retry else {
                lead.chosen_products(keys, visits, queries, scores);
                continue;
            };
            for (tile, scores) in zip(set_bits(visits), scores) {
                lead.accumulate(&keys[tile * width..][..width], queries);
                lead.accumulate(self.call.gain, &references[row..][..1]);
                lead.store(scores);
            }
        }
    }

    /// Turns each row's scores into weights, or sets its bit in `far`. A retry has only some rows.
    fn softmax_jobs<'j>(
        &'j self,
        item: &'j Item,
        span: &'j Span,
        retried: Option<u32>,
        weighing: &'j mut Weighing<'_>,
        far: &'j AtomicU32,
    ) -> impl Jobs {
        let (softmax, listed): (&Softmax<'j>, Listed<'j>) = (self.call.softmax, self.listed);
        let scores = by_row(&span.visits[item.rows.clone()], weighing.scores);
        let tiles = zip(scores, &mut *weighing.references);
        let rows = tiles.zip(zip(&mut *weighing.statistics, &mut *weighing.rescales));
        jobs(
            rows.enumerate(),
            move |(row, ((scores, reference), (statistics, rescale)))| {
                if retried.unwrap_or(item.busy) >> row & 1 == 0 {
                    return;
                }
                span.trim(listed, item.rows.start + row, scores);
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
        operands: Operands<'_>,
        span: &Span,
        mut rows: u32,
        mut weighing: Weighing<'_>,
    ) {
        let threads = self.call.threads;
        for _ in 0..RETRIES {
            threads.phase((), |lead| {
                let retry = Some((rows, &*weighing.references));
                self.score(lead, operands, retry, weighing.statistics, weighing.scores);
            });
            let far = AtomicU32::new(0);
            let jobs = self.softmax_jobs(operands.item, span, Some(rows), &mut weighing, &far);
            threads.phase(jobs, |_| ());
            rows = far.into_inner();
            if rows == 0 {
                return;
            }
        }
        threads.fault().overflow();
    }

    /// `values` is `[channel tile][key tile]`, and a result has a channel a row.
    fn pv_product(
        &self,
        lead: &mut Lead<'_, '_>,
        visits: &[u64],
        values: &[Tile],
        weights: &mut [Tile],
        rescales: &[Rescale],
        partials: &mut [Tile],
    ) {
        let results = zip(rescales, partials.chunks_mut(self.keys.columns()));
        for ((&visits, weights), (rescale, partials)) in
            zip(zip(visits, by_row(visits, weights)), results)
        {
            if visits == 0 {
                continue;
            }
            lead.bias(&rescale.bias);
            for (values, partial) in zip(values.chunks(span_tiles(self.call.heads)), partials) {
                lead.accumulate_chosen(values, visits, weights);
                lead.store(partial);
            }
        }
    }

    fn merge_jobs(
        &self,
        item: &Item,
        partials: &[Tile],
        rescales: &[Rescale],
        accumulators: &mut [Accumulator],
    ) -> impl Jobs {
        let (width, fault) = (self.keys.columns(), self.call.threads.fault());
        let own = accumulators[item.rows.start * width..item.rows.end * width].chunks_mut(width);
        let rows = zip(own, zip(partials.chunks(width), rescales));
        jobs(
            rows.enumerate(),
            move |(row, (own, (partials, rescale)))| {
                if item.busy >> row & 1 == 1 {
                    fault.check_halves(merge::add(partials, rescale, own));
                }
            },
        )
    }
}

/// Each row's scores: a tile for each of its `visits`.
fn by_row<'a>(
    visits: &'a [u64],
    mut scores: &'a mut [Tile],
) -> impl ExactSizeIterator<Item = &'a mut [Tile]> {
    visits.iter().map(move |visits| {
        let own = scores.split_off_mut(..visits.count_ones() as usize);
        own.expect("an item has room for its scores")
    })
}
