//! Plans `cl/attention_lists.cl`: the indices of keys that the tiled kernels make of sparse attention's lists.

use std::ops::Range;

use heterovdiff_layout::program::Groups;

use super::problem::Problem;
use crate::Traffic;
use crate::plan::{Builder, Call, Slot};
use crate::source::Source;
use crate::strided::Strided;

const INDICES: Slot = Slot::scratch("key indices");
/// Of a block. An index starts with as many words more.
const ENTRIES: usize = 16;

/// What makes an attention sparse.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lists {
    pub groups: Groups,
    /// With a channel for each group of keys.
    pub flags: Strided,
    /// How many groups each list has, if a selection made them.
    pub chosen: Option<usize>,
    /// Whether skipped keys may help to even out the channels. No list may then be empty.
    pub is_centred: bool,
}

impl Lists {
    /// The share of `whole` that lists have of so many `keys`: all if that is unknown, and otherwise
    /// as if every group were equally likely.
    pub fn share_of(&self, whole: u64, keys: usize) -> u64 {
        let groups = self.groups.count(keys) as u64;
        let chosen = self.chosen.map_or(groups, |it| groups.min(it as u64));
        (u128::from(whole) * u128::from(chosen) / u128::from(groups)) as u64
    }

    /// The words of the longest index.
    fn room(&self, keys: usize) -> usize {
        let quads = |group: Range<usize>| group.end.div_ceil(4) - group.start / 4;
        let each = || self.groups.ranges(keys).map(quads);
        let (all, largest) = (each().sum::<usize>(), each().max().unwrap_or(0));
        let entries = self.chosen.map_or(all, |chosen| all.min(chosen * largest));
        ENTRIES + entries.next_multiple_of(ENTRIES)
    }
}

/// Some groups of a problem's queries, whose indices are held together.
#[derive(Clone, Debug)]
pub(super) struct Indexed {
    lists: Lists,
    /// The problem's queries, and the groups of them that are in hand.
    queries: usize,
    groups: Range<usize>,
    /// Words from one head's indices to the next's, and from one group's. Shared lists have 0.
    strides: [usize; 2],
    bytes: usize,
}

impl Indexed {
    /// Calls `attend` after each strip of indices is made, or once with none if the problem is dense.
    pub fn each_strip(
        builder: &mut Builder,
        problem: &Problem,
        mut attend: impl FnMut(&mut Builder, Option<&Self>),
    ) {
        let Some(lists) = problem.sparse else {
            return attend(builder, None);
        };
        let (queries, keys) = (problem.q.rows, problem.k.rows);
        let ([_, rows, heads, _], room) = (lists.flags.sizes, lists.room(keys));
        let (all, group_bytes) = (lists.groups.count(queries), heads * room * size_of::<u32>());
        let fitting = (builder.kernels.profile.strip_bytes() / group_bytes).max(1);
        let strip = if rows == 1 { all } else { fitting };
        for first in (0..all).step_by(strip) {
            let groups = first..all.min(first + strip);
            let count = groups.len().min(rows);
            let (bytes, key_groups) = (count * group_bytes, lists.groups.count(keys));
            let flag_bytes = heads * count * key_groups * lists.flags.element.bytes();
            builder
                .call_in(Source::Groups, "gather_keys", heads * count)
                .groups(&lists.groups)
                .words([keys, key_groups, first, count])
                .operand(Some(lists.flags))
                .buffer(INDICES, bytes)
                .words([room])
                .done(0, Traffic::streamed(flag_bytes + bytes));
            let strides = [(heads, count * room), (rows, room)];
            let indexed = Self {
                lists,
                queries,
                groups,
                strides: strides.map(|(size, stride)| if size > 1 { stride } else { 0 }),
                bytes,
            };
            attend(builder, Some(&indexed));
        }
    }

    /// The spans of at most `tile` queries that are in hand.
    pub fn tiles(&self, tile: usize) -> Range<usize> {
        let before = |group: usize| -> usize {
            let earlier = self.lists.groups.ranges(self.queries).take(group);
            earlier.map(|tokens| tokens.len().div_ceil(tile)).sum()
        };
        before(self.groups.start)..before(self.groups.end)
    }

    /// The share of `whole` that the queries in hand have.
    pub fn share_of(&self, whole: u64) -> u64 {
        let [first, end] = [self.groups.start, self.groups.end]
            .map(|group| self.lists.groups.range(group, self.queries).start);
        (u128::from(whole) * (end - first) as u128 / self.queries as u128) as u64
    }

    /// `SPARSE_PARAMETERS`, for a kernel that takes a `tile` of queries.
    pub fn arguments<'a>(&self, call: Call<'a>, tile: usize) -> Call<'a> {
        let tiles = self.tiles(tile);
        call.groups(&self.lists.groups)
            .words([tiles.start, tiles.len()])
            .buffer(INDICES, self.bytes)
            .words([self.groups.start])
            .words(self.strides)
    }
}
