//! The eight rows that an HVX loop takes at once: the same two pairs of rows in two row tiles.
//!
//! In each column tile that is four vectors. As bytes they fill two, and the two planes of their
//! sums fill four again, so quantising and rescaling both work in place. What each row has once,
//! such as its scale, is *folded* into one vector: word `i` belongs to the octet's vector `i % 4`.

use bytemuck::cast_slice_mut;
use hvx_hmx_sys::{Tile, Vector, hvx};

use crate::tiled::{PAIRS, SIDE};
use crate::{GridMut, lanes};

/// Octets in two row tiles.
pub(super) const OCTETS: usize = PAIRS / 2;
/// Taking a job costs as much as some tens of vectors.
const VECTORS_PER_JOB: usize = 320;

/// An expression for each of an octet's vectors. A closure might not be inlined.
macro_rules! four {
    (|$at:ident| $value:expr) => {
        four!($at, $value, 0 1 2 3)
    };
    ($at:ident, $value:expr, $($index:literal)*) => {
        [$({
            let $at: usize = $index;
            $value
        }),*]
    };
}
pub(super) use four;

pub(super) struct Octet<'a> {
    /// A row for each column tile of the upper row tile, and then of the lower.
    vectors: GridMut<'a, [Vector; 2]>,
    /// Counted from the first of its stage.
    pub(super) first_row: usize,
}

impl<'a> Octet<'a> {
    /// The octets of a job, for rows of `width` tiles.
    pub(super) fn per_job(width: usize) -> usize {
        let octets = VECTORS_PER_JOB.div_ceil(4 * width);
        octets.next_power_of_two().min(OCTETS)
    }

    /// The octets of each job, in an even number of rows of `width` tiles.
    pub(super) fn by_job(
        tiles: &'a mut [Tile],
        width: usize,
    ) -> impl ExactSizeIterator<Item = impl Iterator<Item = Self>> {
        let vectors = GridMut::dense(cast_slice_mut(tiles), OCTETS);
        let jobs = vectors.blocks(2 * width, Self::per_job(width));
        jobs.map(move |(tile, first, vectors)| {
            let each = vectors.blocks(2 * width, 1);
            each.map(move |(_, next, vectors)| Self {
                vectors,
                first_row: tile / width * SIDE + 4 * (first + next),
            })
        })
    }

    /// Its part of each column tile.
    #[inline(always)]
    pub(super) fn tiles(&mut self) -> impl ExactSizeIterator<Item = Part<'_>> {
        let width = self.vectors.rows() / 2;
        let (upper, lower) = self.vectors.reborrow().split_rows(width);
        let both = upper.into_column(0).zip(lower.into_column(0));
        both.map(|(upper, lower)| Part { upper, lower })
    }

    /// For each halfword of a folded vector, its row less [`Octet::first_row`].
    pub(super) const ROWS: Vector = Vector::from_lanes([[0_u16, 1, 2, 3, 32, 33, 34, 35]; 8]);
}

/// An octet's four vectors in one column tile.
pub(super) struct Part<'a> {
    pub(super) upper: &'a mut [Vector; 2],
    lower: &'a mut [Vector; 2],
}

impl Part<'_> {
    #[inline(always)]
    pub(super) fn get(&self) -> [Vector; 4] {
        [self.upper[0], self.upper[1], self.lower[0], self.lower[1]]
    }

    #[inline(always)]
    pub(super) fn set(self, [a, b, c, d]: [Vector; 4]) {
        (*self.upper, *self.lower) = ([a, b], [c, d]);
    }
}

/// Joins all words of each vector by `join`, and folds the four results.
#[inline(always)]
pub(super) fn fold([a, b, c, d]: [Vector; 4], join: impl Fn(Vector, Vector) -> Vector) -> Vector {
    let ([a, b], [c, d]) = (lanes::shuffle([a, b], 4), lanes::shuffle([c, d], 4));
    let [low, high] = lanes::shuffle([join(a, b), join(c, d)], 8);
    let mut folded = join(low, high);
    for bytes in [64, 32, 16] {
        folded = join(folded, hvx::v_vror_vr(folded, bytes));
    }
    folded
}

/// Each of the four words of a folded vector, in all words of its own.
#[inline(always)]
pub(super) fn spread(folded: Vector) -> [Vector; 4] {
    let [upper, lower] = lanes::shuffle([folded; 2], 8);
    let ([a, b], [c, d]) = (lanes::shuffle([upper; 2], 4), lanes::shuffle([lower; 2], 4));
    [a, b, c, d]
}
