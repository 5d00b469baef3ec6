//! Block-sparse attention: each group of queries sees only the groups of keys on its list.
//!
//! Fetching each list's keys would read them hundreds of times. So in a *band*, as many tiles of one
//! head's queries as fit stay in VTCM, and all keys [stream](stream) past them a *span* at a time. A
//! tile of queries multiplies only the span's tiles that [its lists](lists) make it visit. Their
//! scores lie side by side, so the softmax and the merge are those of dense attention.
//!
//! Scores are FP16 at every precision, so a skipped key changes no bit. Four phases lead from one band
//! to the next:
//!
//! ```text
//! DMA  queries and their lists in           HVX  normalise the last band's results
//! DMA  seed keys in                         HVX  transpose the queries, and spread their lists
//! DMA  results out      HMX  seed scores    HVX  survey the first span
//! DMA  its keys in                          HVX  seed the references
//! ```
//!
//! A query's seed is the tile of keys at its own place, as far as its list has them.

mod lists;
mod plan;
mod stream;

use core::iter::zip;
use core::ops::Range;

use heterovdiff_layout::program::Groups;
use hvx_hmx_sys::{Tile, Vector};

use self::lists::{Listed, Span, hide_skipped, spread};
use self::plan::{Buffers, MOST_ROWS, span_tiles};
use self::stream::SpanStream;
use super::heads::Heads;
use super::merge::{self, Accumulator};
use super::softmax::{Softmax, Statistics};
use super::tiles::diagonal;
use crate::groups::{Cut, Sequence};
use crate::jobs::{Jobs, jobs};
use crate::npu::Threads;
use crate::pipeline::{grid, grid_mut, pieces};
use crate::tiled::{SIDE, transpose};
use crate::{Error, Grid, GridMut, Npu};

/// The lists of one batch.
pub(crate) struct Lists<'a> {
    pub(crate) groups: &'a Groups,
    /// Rows of transposed tiles, as a mask's are, but with groups in place of tokens.
    pub(crate) flags: &'a [Tile],
    /// Tiles in a row.
    pub(crate) words: usize,
    /// Rows from one head to the next; 0 if the heads share their lists.
    pub(crate) head_step: usize,
    /// If not, a head has one row, in which every group of queries is alike.
    pub(crate) per_group: bool,
    /// Scratch: a vector for each tile of `flags`.
    pub(crate) table: &'a mut [Vector],
}

/// Some tiles of one head's queries.
#[derive(Clone, Default)]
struct Band {
    head: usize,
    tiles: Range<usize>,
}

/// As [`tiled`](super::tiled), with lists in place of a mask.
pub(crate) fn sparse(
    npu: &mut Npu<'_>,
    heads: &Heads,
    queries: &mut [Tile],
    keys_values: [&[Tile]; 2],
    lists: Lists<'_>,
) -> Result<(), Error> {
    heads.validate()?;
    let (threads, mut vtcm) = npu.parts();
    let (flags, words) = (lists.flags, lists.words);
    lists::pack(&threads, vtcm.lend(), flags, lists.table)?;
    let softmax = Softmax::new(heads, threads.fault(), true, SIDE);
    let sequence = |tokens| Sequence {
        groups: lists.groups,
        tokens,
    };
    let mut buffers = Buffers::new(&mut vtcm, heads, words)?;
    let call = Call {
        threads: &threads,
        heads,
        softmax: &softmax,
        queries: sequence(heads.queries),
        keys: sequence(heads.keys),
        keys_values,
        table: Grid::dense(&lists.table[..flags.len()], words),
        head_step: lists.head_step,
        per_group: lists.per_group,
        gain: diagonal(&threads, &mut vtcm, softmax.subtraction.gain)?,
    };

    let rows = buffers.rows;
    let of_head = |head| pieces(heads.query_tiles(), rows).map(move |tiles| Band { head, tiles });
    // A band of no tiles at the end stores the last results.
    let bands = (0..heads.count).flat_map(of_head).chain([Band::default()]);
    let mut last = Band::default();
    for band in bands {
        call.run(&last, &band, &mut buffers, queries);
        last = band;
    }
    Ok(())
}

/// What all bands share.
struct Call<'a> {
    threads: &'a Threads<'a>,
    heads: &'a Heads,
    softmax: &'a Softmax<'a>,
    queries: Sequence<'a>,
    keys: Sequence<'a>,
    /// `[head][key tile][channel tile]`. Each tile of the values is transposed.
    keys_values: [&'a [Tile]; 2],
    table: Grid<'a, Vector>,
    head_step: usize,
    per_group: bool,
    /// In VTCM, for retries.
    gain: &'a [Tile],
}

impl<'a> Call<'a> {
    /// Stores the results of the `last` band in `tiles`, and runs `band` on its queries there.
    fn run(&self, last: &Band, band: &Band, buffers: &mut Buffers<'_>, tiles: &mut [Tile]) {
        let (threads, width, rows) = (self.threads, self.heads.width(), band.tiles.len());
        let places = [band, last].map(|band| {
            let first = band.head * self.heads.query_tiles();
            (first + band.tiles.start) * width..(first + band.tiles.end) * width
        });
        let [source, destination] = tiles.get_disjoint_mut(places).expect("bands share no tile");
        let working = &mut buffers.working;
        let [results, seeds] = &mut working.scores;
        let results = &mut results[..destination.len()];
        let finishing = self.finish_jobs(working.accumulators, working.statistics, results);
        if rows == 0 {
            threads.phase(finishing, |_| ());
            return threads.phase((), |lead| {
                lead.copy(Grid::from(&*results), GridMut::from(destination))
            });
        }

        let queries = &mut buffers.queries[..source.len()];
        let (first_group, table) = self.table_of(band);
        threads.phase(finishing, |lead| {
            lead.copy(Grid::from(&*source), GridMut::from(&mut *queries));
            lead.copy(
                table,
                grid_mut(buffers.table, table.rows(), table.columns()),
            );
        });

        let table = grid(buffers.table, table.rows(), table.columns());
        let step = usize::from(self.per_group);
        let table_of = |group: usize| table.row((group - first_group) / SIDE * step);
        let (mut cuts, softmax, sequence) =
            ([Cut::default(); MOST_ROWS], self.softmax, self.queries);
        let tiles = zip(
            queries.chunks_mut(width),
            working.accumulators.chunks_mut(width),
        );
        let lists = zip(&mut cuts, buffers.words.chunks_mut(table.columns()));
        let each = zip(
            zip(band.tiles.clone(), tiles),
            zip(&mut *working.statistics, lists),
        );
        let starting = jobs(
            each,
            |((tile, (queries, own)), (statistics, (cut, words)))| {
                transpose(queries);
                merge::clear(own);
                softmax.start(statistics);
                *cut = sequence.cut(tile);
                spread(*cut, table_of, words);
            },
        );
        let [keys, values] = self.keys_values.map(|all| self.head_of(all, band.head));
        let heads = self.heads;
        let own = |row: usize| heads.own_key_tile(band.tiles.start + row);
        let (seed_scores, seed_keys) = seeds.split_at_mut(rows);
        threads.phase(starting, |lead| {
            let from = keys.row_range(own(0)..own(rows - 1) + 1);
            lead.copy(from, grid_mut(seed_keys, from.rows(), width));
        });

        let listed = Listed {
            head: band.head,
            cuts: &cuts[..rows],
            words: grid(buffers.words, rows, table.columns()),
        };
        let mut spans = core::array::from_fn(|_| Span::new());
        let surveying = spans[0].survey(0..span_tiles(heads), self.keys, listed);
        threads.phase(surveying, |lead| {
            lead.copy(Grid::from(&*results), GridMut::from(destination));
            // Every query still has a reference of zero.
            lead.bias(&working.statistics[0].bias);
            for (row, (queries, scores)) in
                zip(queries.chunks(width), &mut *seed_scores).enumerate()
            {
                lead.accumulate(&seed_keys[(own(row) - own(0)) * width..][..width], queries);
                lead.store(scores);
            }
        });

        let stream = SpanStream {
            call: self,
            keys,
            values,
            listed,
            queries,
        };
        let (each, sequence) = (zip(seed_scores, &mut *working.statistics), self.keys);
        let seeding = jobs(each.enumerate(), |(row, (scores, statistics))| {
            hide_skipped(listed.words.row(row), sequence.cut(own(row)), scores);
            softmax.seed(core::slice::from_ref(scores), statistics);
        });
        threads.phase(seeding, |lead| {
            stream.fetch_keys(lead, &spans[0], working.keys[1])
        });

        stream.run(&mut spans, working);
    }

    /// The keys or the values that query head `head` sees.
    fn head_of(&self, all: &'a [Tile], head: usize) -> Grid<'a, Tile> {
        let heads = self.heads;
        let own = &all[head / heads.group() * (all.len() / heads.kv_count)..];
        grid(own, heads.key_tiles(), heads.width())
    }

    /// The rows of the table that hold the lists of `band`, and the first group of the first.
    fn table_of(&self, band: &Band) -> (usize, Grid<'a, Vector>) {
        let groups = self.queries.groups_in(&band.tiles);
        let rows = match self.per_group {
            true => groups.start / SIDE..groups.end.div_ceil(SIDE),
            false => 0..1,
        };
        let first = band.head * self.head_step;
        let table = self.table.row_range(first + rows.start..first + rows.end);
        (rows.start * SIDE, table)
    }

    /// Turns each tile's accumulators into its `results`, with a query a row.
    fn finish_jobs(
        &self,
        accumulators: &[Accumulator],
        statistics: &[Statistics],
        results: &mut [Tile],
    ) -> impl Jobs {
        let (softmax, width) = (self.softmax, self.heads.width());
        let rows = zip(
            results.chunks_mut(width),
            zip(accumulators.chunks(width), statistics),
        );
        jobs(rows, |(results, (own, statistics))| {
            merge::normalise(own, softmax.total(statistics), results);
            transpose(results);
        })
    }
}
