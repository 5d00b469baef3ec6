//! Moves pixels between the rows of tiles. A vector holds two pixels, in alternate lanes.

use hvx_hmx_sys::{Vector, hot, hvx};

use crate::tiled::PAIRS;

/// The vectors of one tile.
pub(super) type Pairs = [Vector; PAIRS];

/// One pixel among tiles.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// The tile of its first 32 channels. The others follow.
    pub(super) tile: usize,
    /// Its row of those tiles.
    pub(super) lane: usize,
}

impl Place {
    /// Pixel `x` of a row of `columns` columns, each of `depth` tiles.
    #[inline]
    pub(super) fn of(x: usize, columns: usize, depth: usize) -> Self {
        Self {
            tile: x % columns * depth,
            lane: x / columns,
        }
    }
}

/// Fills one column of tiles: lane `n` with the pixel of `source` at `place(n)`, or with zeros.
#[inline(always)]
pub(super) fn gather(
    source: &[Pairs],
    column: &mut [Pairs],
    place: impl Fn(usize) -> Option<Place>,
) {
    for pair in 0..PAIRS {
        copy_pair(source, [place(2 * pair), place(2 * pair + 1)], column, pair);
    }
}

#[inline(never)]
fn copy_pair(source: &[Pairs], places: [Option<Place>; 2], column: &mut [Pairs], pair: usize) {
    let nowhere = Place { tile: 0, lane: 0 };
    let (even, odd) = (places[0].unwrap_or(nowhere), places[1].unwrap_or(nowhere));
    let half = |lane: usize| u32::from(places[lane].is_some()) * 0xFFFF;
    let present = Vector::splat_w(half(0) | half(1) << 16);
    let pixel = |tile: &Pairs, place: Place| {
        hvx::vuw_vlsr_vuwr(tile[place.lane / 2 % PAIRS], place.lane as i32 % 2 * 16)
    };
    let sources = source[even.tile..].iter().zip(&source[odd.tile..]);
    for (tile, (first, second)) in hot!(64, column.iter_mut().zip(sources)) {
        let both = hvx::vh_vshuffe_vhvh(pixel(second, odd), pixel(first, even));
        tile[pair % PAIRS] = hvx::v_vand_vv(both, present);
    }
}

/// Moves each pixel to the next lane. Lane 0 becomes zero.
#[inline(never)]
pub(super) fn shift_later(column: &mut [Pairs]) {
    for tile in hot!(1024, column) {
        let mut before = Vector::zero();
        for pair in tile {
            (*pair, before) = (straddle(before, *pair), *pair);
        }
    }
}

/// Moves each pixel to the lane before. The last lane becomes zero.
#[inline(never)]
pub(super) fn shift_earlier(column: &mut [Pairs]) {
    for tile in hot!(1024, column) {
        let mut after = Vector::zero();
        for pair in tile.iter_mut().rev() {
            (*pair, after) = (straddle(*pair, after), *pair);
        }
    }
}

/// The second pixel of one pair and the first of the next.
#[inline(always)]
fn straddle(earlier: Vector, later: Vector) -> Vector {
    hvx::vh_vshuffe_vhvh(later, hvx::vuw_vlsr_vuwr(earlier, 16))
}

/// Copies the first `lanes` pixels of a column, and zeroes the others.
#[inline(never)]
pub(super) fn copy_lanes(from: &[Pairs], to: &mut [Pairs], lanes: usize) {
    let first_pair = hvx::vh_vsub_vhvh(Vector::splat_h(lanes as u16), Vector::splat_w(1 << 16));
    for (from, to) in hot!(1024, from.iter().zip(to)) {
        let mut left = first_pair;
        for (&from, to) in from.iter().zip(to) {
            *to = hvx::v_vand_qv(hvx::q_vcmp_gt_vhvh(left, Vector::zero()), from);
            left = hvx::vh_vsub_vhvh(left, Vector::splat_h(2));
        }
    }
}

/// Zeroes all but the first `lanes` pixels of a column.
#[inline(never)]
pub(super) fn keep_lanes(column: &mut [Pairs], lanes: usize) {
    let first_pair = hvx::vh_vsub_vhvh(Vector::splat_h(lanes as u16), Vector::splat_w(1 << 16));
    for tile in hot!(1024, column) {
        let mut left = first_pair;
        for pair in tile {
            *pair = hvx::v_vand_qv(hvx::q_vcmp_gt_vhvh(left, Vector::zero()), *pair);
            left = hvx::vh_vsub_vhvh(left, Vector::splat_h(2));
        }
    }
}
