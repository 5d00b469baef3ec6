//! Groups of adjacent tokens in tiles, and the two kernels that go between tokens and groups.
//!
//! Groups take no padding, so a tile may hold several, and a group may start anywhere in one.

mod pool;
mod unpool;

use core::ops::Range;

use heterovdiff_layout::program::Groups;
use hvx_hmx_sys::count;

pub(crate) use self::pool::pool;
pub(crate) use self::unpool::unpool;
use crate::tiled::SIDE;

/// Scalar packets that the cost model charges for a walk through the runs, and for a division.
const LOOKUP_PACKETS: usize = 50;
const DIVISION_PACKETS: usize = 30;

/// A sequence of tokens, cut into groups.
#[derive(Clone, Copy)]
pub(crate) struct Sequence<'a> {
    pub(crate) groups: &'a Groups,
    pub(crate) tokens: usize,
}

impl Sequence<'_> {
    pub(crate) fn tiles(self) -> usize {
        self.tokens.div_ceil(SIDE)
    }

    /// The tokens of `group`. One past the end has none.
    #[inline(never)]
    pub(crate) fn tokens_of(self, group: usize) -> Range<usize> {
        count::scalar_packets(LOOKUP_PACKETS);
        self.groups.range(group, self.tokens)
    }

    #[inline(never)]
    fn group_of(self, token: usize) -> usize {
        count::scalar_packets(LOOKUP_PACKETS + DIVISION_PACKETS);
        self.groups.containing(token)
    }

    /// The groups that have a token in some `tiles`, of which there is at least one.
    pub(crate) fn groups_in(self, tiles: &Range<usize>) -> Range<usize> {
        let last = self.tokens.min(tiles.end * SIDE) - 1;
        self.group_of(tiles.start * SIDE)..self.group_of(last) + 1
    }

    pub(crate) fn cut(self, tile: usize) -> Cut {
        let (start, end) = (tile * SIDE, self.tokens.min((tile + 1) * SIDE));
        let first_group = self.group_of(start);
        let mut lasts = 0;
        for group in first_group.. {
            let until = self.tokens_of(group).end.min(end);
            lasts |= 1 << (until - 1 - start);
            if until == end {
                break;
            }
        }
        Cut {
            first_group: first_group as u32,
            lasts,
        }
    }
}

/// How one tile of tokens falls into groups.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cut {
    first_group: u32,
    /// A bit for each token that is its group's last in the tile. Padding follows the highest.
    lasts: u32,
}

impl Cut {
    /// Whether one group has all the tile's tokens.
    pub(crate) fn is_one_group(self) -> bool {
        self.lasts.is_power_of_two()
    }

    /// Whether one group fills the tile.
    pub(crate) fn is_whole(self) -> bool {
        self.lasts == 1 << (SIDE - 1)
    }

    pub(crate) fn groups(self) -> Range<usize> {
        self.first_group as usize..(self.first_group + self.lasts.count_ones()) as usize
    }

    /// Each group, with its tokens counted from the tile's first.
    pub(crate) fn parts(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut start = 0;
        self.groups()
            .zip(set_bits(self.lasts.into()))
            .map(move |(group, last)| (group, core::mem::replace(&mut start, last + 1)..last + 1))
    }
}

/// The place of each bit that is set, from the lowest.
pub(crate) fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    /// What the cost model charges for a trip of such a loop, with its scalar work.
    const TRIP_PACKETS: usize = 8;
    core::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        count::scalar_packets(TRIP_PACKETS);
        bits &= bits - 1;
        Some(lowest)
    })
}
