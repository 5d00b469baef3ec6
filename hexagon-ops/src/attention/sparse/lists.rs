//! Lists as bits, and which tiles of keys they make a tile of queries visit.
//!
//! A *word* has a bit for each of 32 groups of keys, and a vector has such a word in each lane:
//!
//! | Form | A lane is | Made |
//! |---|---|---|
//! | The table | A group of queries | Once, from the flags, in ordinary memory |
//! | A tile's words | One of its queries | From the table, as the tile comes into VTCM |
//!
//! A tile of keys is *visited* if any query of the tile sees any of its keys. Where either tile has
//! several groups, the scores that no list asks for are then hidden.

use core::hint::black_box;
use core::iter::zip;
use core::ops::Range;

use hvx_hmx_sys::{Tile, Vector, count, hot, hvx};

use super::plan::{LONGEST_SPAN, MOST_ROWS};
use crate::arena::Arena;
use crate::attention::softmax::HIDDEN;
use crate::fault::any_bits;
use crate::groups::{Cut, Sequence, set_bits};
use crate::jobs::{Jobs, jobs};
use crate::npu::Threads;
use crate::pipeline::{grid_mut, stages};
use crate::tiled::SIDE;
use crate::{Error, Grid, GridMut, lanes};

const TILES_PER_PHASE: usize = 256;
const TILES_PER_JOB: usize = 32;
const ROWS_PER_JOB: usize = 32;

/// Makes a vector of the table from each tile of `flags`, which has a group of keys a row.
pub(super) fn pack(
    threads: &Threads<'_>,
    mut vtcm: Arena<'_>,
    flags: &[Tile],
    table: &mut [Vector],
) -> Result<(), Error> {
    let mut tiles = vtcm.take_each::<Tile, 2>(TILES_PER_PHASE)?;
    let mut words = vtcm.take_each::<Vector, 2>(TILES_PER_PHASE)?;
    for [load, pack, store] in stages(flags.len(), TILES_PER_PHASE) {
        let ([arriving, arrived], [fresh, finished]) = (&mut tiles, &mut words);
        let from = arrived[..pack.len()].chunks(TILES_PER_JOB);
        let parts = zip(from, fresh.chunks_mut(TILES_PER_JOB));
        threads.phase(jobs(parts, |(from, to)| pack_flags(from, to)), |lead| {
            lead.copy(
                Grid::from(&flags[load.clone()]),
                grid_mut(arriving, 1, load.len()),
            );
            lead.copy(
                Grid::from(&finished[..store.len()]),
                GridMut::from(&mut table[store]),
            );
        });
        tiles.rotate_right(1);
        words.rotate_right(1);
    }
    Ok(())
}

#[inline(never)]
fn pack_flags(flags: &[Tile], words: &mut [Vector]) {
    // FP16 numbers compare with a positive one as their bits do.
    let middle = Vector::splat_hf(0.5);
    for (Tile(pairs), word) in hot!(SIDE * SIDE, zip(flags, words)) {
        // Of 16 groups each: the even ones' bits in the low halves, and the odd ones' in the high.
        let mut parts = [Vector::zero(); 2];
        for (at, &pair) in pairs.iter().enumerate() {
            let bits = Vector::splat_w(0x2_0001 << (2 * (at % 8)));
            let listed = hvx::v_vand_qv(hvx::q_vcmp_gt_vhvh(pair, middle), bits);
            parts[at / 8] = hvx::v_vor_vv(parts[at / 8], listed);
        }
        let [low, high] = parts;
        *word = hvx::v_vor_vv(
            hvx::vh_vshuffe_vhvh(high, low),
            hvx::vh_vshuffo_vhvh(high, low),
        );
    }
}

/// Gives each query of a tile the `words` of its group, and padding those of the last. `table_of`
/// gives a group's row of the table.
pub(super) fn spread<'t>(cut: Cut, table_of: impl Fn(usize) -> &'t [Vector], words: &mut [Vector]) {
    for (group, queries) in cut.parts() {
        for (own, &all) in zip(&mut *words, table_of(group)) {
            let word = hvx::r_vextract_vr(all, (group % SIDE * size_of::<u32>()) as i32);
            let earlier = hvx::q_vsetq_r((queries.start * size_of::<u32>()) as i32);
            *own = hvx::v_vmux_qvv(earlier, *own, hvx::v_vsplat_r(word));
        }
    }
}

/// Hides the scores of a tile of keys from the queries whose `words` skip them, and its padding.
pub(super) fn hide_skipped(words: &[Vector], keys: Cut, scores: &mut Tile) {
    // The even keys are bits of the low halves, from the top down, and the odd keys of the high.
    let bits = |pairs: Range<usize>| (0xFFFF_u32 >> pairs.start) & !(0xFFFF >> pairs.end);
    let mut seen = lanes::opaque_zero();
    for (group, Range { start, end }) in keys.parts() {
        let own = bits(start.div_ceil(2)..end.div_ceil(2)) | bits(start / 2..end / 2) << 16;
        let flag = hvx::v_vand_vv(words[group / SIDE], Vector::splat_w(1 << (group % SIDE)));
        let is_skipped = hvx::q_vcmp_eq_vwvw(flag, Vector::zero());
        seen = hvx::v_vor_vv(seen, hvx::v_vand_qnv(is_skipped, Vector::splat_w(own)));
    }
    // Hidden from the compiler, so that the cost model finds a loop.
    keep_seen(seen, black_box(scores.0.as_chunks_mut().0));
}

#[inline(never)]
fn keep_seen(mut seen: Vector, scores: &mut [[Vector; 4]]) {
    let hidden = Vector::splat_hf(HIDDEN);
    for pairs in hot!(4 * 64, scores) {
        for pair in pairs {
            // No finite number has larger bits than `hidden`. Predicates would be spilled.
            let floor = hvx::vuh_vsub_vuhvuh_sat(hidden, hvx::vh_vasr_vhr(seen, 15));
            *pair = hvx::vuh_vmax_vuhvuh(*pair, floor);
            seen = hvx::vh_vadd_vhvh(seen, seen);
        }
    }
}

/// The tiles of keys that are in VTCM together, and what each resident tile of queries does there.
pub(super) struct Span {
    pub(super) tiles: Range<usize>,
    cuts: [Cut; LONGEST_SPAN],
    /// A bit for each tile that has several groups, or padding.
    mixed: u64,
    /// For each tile of queries, a bit for each tile that it visits.
    pub(super) visits: [u64; MOST_ROWS],
}

/// The resident tiles of queries.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a> {
    pub(super) head: usize,
    pub(super) cuts: &'a [Cut],
    /// `[tile][word]`.
    pub(super) words: Grid<'a, Vector>,
}

impl Span {
    pub(super) fn new() -> Self {
        Self {
            tiles: 0..0,
            cuts: [Cut::default(); LONGEST_SPAN],
            mixed: 0,
            visits: [0; MOST_ROWS],
        }
    }

    /// Jobs that make it the span of these `tiles` of `keys`.
    pub(super) fn survey(
        &mut self,
        tiles: Range<usize>,
        keys: Sequence<'_>,
        listed: Listed<'_>,
    ) -> impl Jobs {
        self.tiles = tiles;
        let tiles = &self.tiles;
        let own = core::iter::once((&mut self.cuts, &mut self.mixed));
        let cutting = jobs(own, move |(cuts, mixed)| {
            *mixed = 0;
            for (at, (cut, tile)) in zip(cuts, tiles.clone()).enumerate() {
                *cut = keys.cut(tile);
                *mixed |= u64::from(!cut.is_whole()) << at;
            }
        });
        let parts = self.visits[..listed.cuts.len()].chunks_mut(ROWS_PER_JOB);
        cutting.and(jobs(parts.enumerate(), move |(job, visits)| {
            find_visits(tiles, keys, listed, job * ROWS_PER_JOB, visits);
        }))
    }

    /// The tiles from the first to the last that any of so many `rows` visits, and how many of the
    /// span's come before them.
    pub(super) fn visited(&self, rows: usize) -> (Range<usize>, usize) {
        let all = self.visits[..rows]
            .iter()
            .fold(0, |all, visits| all | visits);
        let end = (u64::BITS - all.leading_zeros()) as usize;
        let skipped = end.min(all.trailing_zeros() as usize);
        (self.tiles.start + skipped..self.tiles.start + end, skipped)
    }

    /// Hides what the `row`th tile of queries must not see of its `scores`, one for each visit.
    pub(super) fn trim(&self, listed: Listed<'_>, row: usize, scores: &mut [Tile]) {
        let visits = self.visits[row];
        let mixed = if listed.cuts[row].is_one_group() {
            self.mixed
        } else {
            u64::MAX
        };
        for tile in set_bits(visits & mixed) {
            let earlier = (visits & !(u64::MAX << tile)).count_ones() as usize;
            hide_skipped(listed.words.row(row), self.cuts[tile], &mut scores[earlier]);
        }
    }
}

/// Fills in the `visits` of the tiles of queries from `first_row` on.
fn find_visits(
    tiles: &Range<usize>,
    keys: Sequence<'_>,
    listed: Listed<'_>,
    first_row: usize,
    visits: &mut [u64],
) {
    let groups = keys.groups_in(tiles);
    let words = groups.start / SIDE..groups.end.div_ceil(SIDE);
    for word in words.clone() {
        // The tiles of each group of the word. Those outside the span have none.
        let tiles_of: [u64; SIDE] = core::array::from_fn(|bit| {
            let group = word * SIDE + bit;
            if !groups.contains(&group) {
                return 0;
            }
            let tokens = keys.tokens_of(group);
            let first = (tokens.start / SIDE).saturating_sub(tiles.start);
            let end = tokens.end.div_ceil(SIDE).min(tiles.end) - tiles.start;
            u64::MAX >> (u64::BITS as usize - (end - first)) << first
        });
        for (row, visits) in zip(first_row.., &mut *visits) {
            let found = any_bits(listed.words.row(row)[word]);
            let planted = count::dry_list(listed.head, listed.cuts[row].groups(), word);
            let earlier = if word == words.start { 0 } else { *visits };
            let listed = set_bits(planted.unwrap_or(found).into());
            *visits = listed.fold(earlier, |all, group| all | tiles_of[group]);
        }
    }
}
