//! Streams the keys and values of one head past a batch of the queries that share them.
//!
//! An item is one chunk of keys against one group of query tiles. Five stages overlap, each on its
//! own item:
//!
//! ```text
//! DMA  keys and mask in
//! HMX  scores
//! HVX  softmax              DMA  values in
//! HMX  PV product
//! HVX  merge into the FP32 accumulators
//! ```
//!
//! A phase runs all five, and then each item moves on a stage. Its buffers follow it, because each
//! ring of them rotates. A chunk's keys and values are fetched once, and serve all its items.

use core::iter::zip;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hvx_hmx_sys::Tile;

use super::heads::Heads;
use super::merge::{self, Accumulator};
use super::plan::Batching;
use super::queries::Queries;
use super::softmax::{Outcome, Rescale, Softmax, Statistics};
use super::tiles::MaskTiles;
use crate::arena::Arena;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Threads;
use crate::pipeline::{grid, grid_mut};
use crate::tiled::transpose;
use crate::{Error, Grid};

/// A retry takes the peak that the last attempt found as its reference, so one is enough. But a
/// score that saturated FP16 hides the true peak, which then takes a second.
const RETRIES: usize = 2;

/// One head's tensors in ordinary memory, and the rows of its queries to work on.
pub(super) struct KeyStream<'a> {
    pub(super) threads: &'a Threads<'a>,
    pub(super) heads: &'a Heads,
    pub(super) softmax: &'a Softmax<'a>,
    pub(super) plan: Batching,
    /// The query tiles, counted through the group's heads.
    pub(super) batch: Range<usize>,
    /// `[key tile][channel tile]`.
    pub(super) keys: Grid<'a, Tile>,
    /// As `keys`, each tile transposed.
    pub(super) values: Grid<'a, Tile>,
    pub(super) mask: Option<Mask<'a>>,
}

/// An additive mask, which HMX adds to the scores before it rounds them.
#[derive(Clone, Copy)]
pub(super) struct Mask<'a> {
    pub(super) tiles: MaskTiles<'a>,
    /// The first query head of the group.
    pub(super) head: usize,
    /// In VTCM: a diagonal that undoes the scale of the scores.
    pub(super) gain: &'a [Tile],
}

/// One chunk of keys against one group of query tiles. It has no rows while the pipeline fills
/// or drains.
#[derive(Clone, Default)]
struct Item {
    chunk: usize,
    /// Query tiles, counted from the start of the batch.
    rows: Range<usize>,
    /// The key tiles to fetch: those of the chunk for its first item, and none for the others.
    fetch: Range<usize>,
}

/// What HMX multiplies to make an item's scores, in VTCM.
#[derive(Clone, Copy)]
struct Operands<'a> {
    queries: &'a [Tile],
    keys: &'a [Tile],
    mask: &'a [Tile],
}

impl KeyStream<'_> {
    /// Replaces the batch of `group` by the result.
    pub(super) fn run(&self, mut vtcm: Arena<'_>, group: &mut Queries<'_>) -> Result<(), Error> {
        let (threads, width) = (self.threads, self.heads.width());
        let queries = vtcm.take::<Tile>(self.batch.len() * width)?;
        let accumulators = vtcm.take::<Accumulator>(queries.len())?;
        let buffers = Buffers::new(&mut vtcm, self)?;
        let statistics = vtcm.take::<Statistics>(self.batch.len())?;

        threads.phase((), |lead| group.load(lead, self.batch.start, queries));
        let each = zip(queries.chunks_mut(width), accumulators.chunks_mut(width));
        let start = jobs(each.zip(&mut *statistics), |((tiles, own), statistics)| {
            transpose(tiles);
            merge::clear(own);
            self.softmax.start(statistics);
        });
        threads.phase(start, |_| ());

        self.attend(buffers, queries, statistics, accumulators);

        let each = zip(queries.chunks_mut(width), accumulators.chunks(width));
        let finish = jobs(each.zip(&*statistics), |((tiles, own), statistics)| {
            merge::normalise(own, self.softmax.total(statistics), tiles);
            transpose(tiles);
        });
        threads.phase(finish, |_| ());
        threads.phase((), |lead| group.store(lead, self.batch.start, queries));
        Ok(())
    }

    fn attend(
        &self,
        mut buffers: Buffers<'_>,
        queries: &[Tile],
        statistics: &mut [Statistics],
        accumulators: &mut [Accumulator],
    ) {
        let mut stages: [Item; 5] = Default::default();
        for item in self.items().chain(core::iter::repeat_n(Item::default(), 4)) {
            stages.rotate_right(1);
            stages[0] = item;
            let [load, score, weigh, pv, merge] = &stages;
            let Buffers {
                keys: [other_keys, keys],
                values: [next_values, values],
                masks: [next_mask, mask, last_mask],
                scores: [fresh, raw, weights],
                partials: [new_partials, partials],
                rescales: [new_rescales, rescales, last_rescales],
            } = &mut buffers;

            // Bit `n` asks for a retry of the `n`th query tile of `weigh`.
            let far = AtomicU32::new(0);
            let operands = |keys, mask| Operands {
                queries,
                keys,
                mask,
            };
            let (scored, weighed) = apart(statistics, &score.rows, &weigh.rows);
            let jobs = self
                .softmax_jobs(weigh, u32::MAX, raw, weighed, new_rescales, &far)
                .and(self.merge_jobs(merge, partials, last_rescales, accumulators));
            self.threads.phase(jobs, |lead| {
                self.fetch_keys(lead, load, other_keys, next_mask);
                self.fetch_values(lead, weigh, next_values);
                self.score(lead, score, u32::MAX, operands(keys, mask), scored, fresh);
                self.pv_product(lead, pv, values, weights, rescales, new_partials);
            });

            if far.load(Relaxed) != 0 {
                // `weigh` was scored a phase ago. If `score` has since begun a new chunk, the ring
                // has rotated, and the earlier keys are in its other buffer. They are still there:
                // a chunk has at least two items, so `load` has fetched none.
                let same_chunk = score.fetch.is_empty();
                let operands = operands(if same_chunk { keys } else { other_keys }, last_mask);
                self.retry(weigh, &far, operands, raw, weighed, new_rescales);
            }
            buffers.advance(!load.fetch.is_empty(), !weigh.fetch.is_empty());
        }
    }

    /// Chunk by chunk, each in at least two groups. So two items in a row never share a query tile,
    /// whose next scores need the reference that the softmax of its last ones finds.
    fn items(&self) -> impl Iterator<Item = Item> {
        let len = self.batch.len();
        let groups = len.div_ceil(self.plan.group).max(2);
        let tiles = self.batch.clone().map(|tile| self.heads.query_tile(tile));
        let latest = tiles.max().unwrap_or(0);
        let chunks = (0..).map(move |chunk| (chunk, self.heads.visible(chunk, latest)));
        let chunks = chunks.take_while(|(_, keys)| !keys.is_empty());
        chunks.flat_map(move |(chunk, keys)| {
            (0..groups).map(move |group| Item {
                chunk,
                rows: group * len / groups..(group + 1) * len / groups,
                fetch: if group == 0 { keys.clone() } else { 0..0 },
            })
        })
    }

    /// The key tiles that the item's `row`th query tile sees.
    fn visible(&self, item: &Item, row: usize) -> Range<usize> {
        let query_tile = self.batch.start + item.rows.start + row;
        self.heads.visible(item.chunk, query_tile)
    }

    fn fetch_keys<'p>(
        &'p self,
        lead: &mut Lead<'_, 'p>,
        item: &Item,
        keys: &'p mut [Tile],
        mask: &'p mut [Tile],
    ) {
        if !item.fetch.is_empty() {
            let to = grid_mut(keys, item.fetch.len(), self.heads.width());
            lead.copy(self.keys.row_range(item.fetch.clone()), to);
        }
        let Some(Mask { tiles, head, .. }) = self.mask else {
            return;
        };
        let rows = mask.chunks_mut(self.heads.chunk_tiles());
        for (row, to) in rows.take(item.rows.len()).enumerate() {
            let index = self.batch.start + item.rows.start + row;
            let head = head + index / self.heads.query_tiles();
            let from = tiles.row(head, self.heads.query_tile(index));
            let from = from.get(self.visible(item, row)).unwrap_or_default();
            lead.copy(Grid::from(from), grid_mut(to, 1, from.len()));
        }
    }

    /// Leaves them as `[channel tile][key tile]`, since HMX reads along the keys.
    fn fetch_values<'p>(&'p self, lead: &mut Lead<'_, 'p>, item: &Item, values: &'p mut [Tile]) {
        if item.fetch.is_empty() {
            return;
        }
        for (channel, to) in values.chunks_mut(self.heads.chunk_tiles()).enumerate() {
            let from = self.values.part(item.fetch.clone(), channel..channel + 1);
            lead.copy(from, grid_mut(to, item.fetch.len(), 1));
        }
    }

    /// Scores for the rows with a bit in `chosen`: a key a row, and a query a column.
    fn score(
        &self,
        lead: &mut Lead<'_, '_>,
        item: &Item,
        chosen: u32,
        operands: Operands<'_>,
        statistics: &[Statistics],
        scores: &mut [Tile],
    ) {
        let (chunk, width) = (self.heads.chunk_tiles(), self.heads.width());
        for (row, statistics) in statistics.iter().enumerate() {
            if chosen >> row & 1 == 0 {
                continue;
            }
            let queries = &operands.queries[(item.rows.start + row) * width..][..width];
            let scores = &mut scores[row * chunk..][..self.visible(item, row).len()];
            lead.bias(&statistics.bias);
            let keys = &operands.keys[..scores.len() * width];
            let Some(Mask { gain, .. }) = self.mask else {
                lead.products(keys, queries, scores);
                continue;
            };
            for (at, (keys, scores)) in keys.chunks_exact(width).zip(scores).enumerate() {
                lead.accumulate(keys, queries);
                lead.accumulate(gain, &operands.mask[row * chunk + at..][..1]);
                lead.store(scores);
            }
        }
    }

    /// Turns the chosen rows' scores into weights, or sets their bit in `far`.
    fn softmax_jobs(
        &self,
        item: &Item,
        chosen: u32,
        scores: &mut [Tile],
        statistics: &mut [Statistics],
        rescales: &mut [Rescale],
        far: &AtomicU32,
    ) -> impl Jobs {
        let rows = scores.chunks_mut(self.heads.chunk_tiles());
        let rows = rows.zip(statistics).zip(rescales).enumerate();
        let (heads, softmax) = (self.heads, self.softmax);
        let first = self.batch.start + item.rows.start;
        jobs(rows, move |(row, ((scores, statistics), rescale))| {
            let keys = heads.visible(item.chunk, first + row);
            if chosen >> row & 1 == 0 || keys.is_empty() {
                return;
            }
            let scores = &mut scores[..keys.len()];
            softmax.trim(scores, heads.query_tile(first + row), keys.start);
            if softmax.weigh(scores, statistics, rescale) == Outcome::TooFar {
                far.fetch_or(1 << row, Relaxed);
            }
        })
    }

    /// Repeats both stages for the rows in `far`, whose references have moved. The pipeline waits.
    #[cold]
    fn retry(
        &self,
        item: &Item,
        far: &AtomicU32,
        operands: Operands<'_>,
        scores: &mut [Tile],
        statistics: &mut [Statistics],
        rescales: &mut [Rescale],
    ) {
        for _ in 0..RETRIES {
            let chosen = far.swap(0, Relaxed);
            self.threads.phase((), |lead| {
                self.score(lead, item, chosen, operands, statistics, scores);
            });
            let jobs = self.softmax_jobs(item, chosen, scores, statistics, rescales, far);
            self.threads.phase(jobs, |_| ());
            if far.load(Relaxed) == 0 {
                return;
            }
        }
        self.threads.fault().overflow();
    }

    /// Each chunk's own weighted mean of its values: a channel a row, and a query a column.
    fn pv_product(
        &self,
        lead: &mut Lead<'_, '_>,
        item: &Item,
        values: &[Tile],
        weights: &[Tile],
        rescales: &[Rescale],
        partials: &mut [Tile],
    ) {
        let (chunk, width) = (self.heads.chunk_tiles(), self.heads.width());
        for (row, partials) in partials.chunks_mut(width).take(item.rows.len()).enumerate() {
            let depth = self.visible(item, row).len();
            if depth == 0 {
                continue;
            }
            lead.bias(&rescales[row].bias);
            for (values, partial) in values.chunks_exact(chunk).zip(partials) {
                lead.accumulate(&values[..depth], &weights[row * chunk..][..depth]);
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
        let (heads, fault, width) = (self.heads, self.threads.fault(), self.heads.width());
        let partials = grid(partials, item.rows.len(), width);
        let tiles = item.rows.start * width..item.rows.end * width;
        let rows = accumulators[tiles].chunks_mut(width);
        let first = self.batch.start + item.rows.start;
        jobs(rows.enumerate(), move |(row, own)| {
            if !heads.visible(item.chunk, first + row).is_empty() {
                fault.check_halves(merge::add(partials.row(row), &rescales[row], own));
            }
        })
    }
}

/// Rings in VTCM, the newest first.
struct Buffers<'v> {
    keys: [&'v mut [Tile]; 2],
    values: [&'v mut [Tile]; 2],
    masks: [&'v mut [Tile]; 3],
    scores: [&'v mut [Tile]; 3],
    partials: [&'v mut [Tile]; 2],
    rescales: [&'v mut [Rescale]; 3],
}

impl<'v> Buffers<'v> {
    fn new(vtcm: &mut Arena<'v>, stream: &KeyStream<'_>) -> Result<Self, Error> {
        let (chunk, width) = (stream.heads.chunk_tiles(), stream.heads.width());
        let group = stream.plan.group;
        Ok(Self {
            keys: vtcm.take_each(chunk * width)?,
            values: vtcm.take_each(chunk * width)?,
            masks: vtcm.take_each(stream.mask.map_or(0, |_| group * chunk))?,
            scores: vtcm.take_each(group * chunk)?,
            partials: vtcm.take_each(group * width)?,
            rescales: vtcm.take_each(group)?,
        })
    }

    fn advance(&mut self, keys_arrived: bool, values_arrived: bool) {
        self.keys.rotate_right(keys_arrived.into());
        self.values.rotate_right(values_arrived.into());
        self.masks.rotate_right(1);
        self.scores.rotate_right(1);
        self.partials.rotate_right(1);
        self.rescales.rotate_right(1);
    }
}

/// Two ranges of `all` that share no element.
fn apart<'a, T>(all: &'a mut [T], a: &Range<usize>, b: &Range<usize>) -> (&'a [T], &'a mut [T]) {
    if a.end <= b.start {
        let (low, high) = all.split_at_mut(b.start);
        (&low[a.clone()], &mut high[..b.len()])
    } else {
        let (low, high) = all.split_at_mut(a.start);
        (&high[..a.len()], &mut low[b.clone()])
    }
}
