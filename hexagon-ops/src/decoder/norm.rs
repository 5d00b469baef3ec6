//! The norm over each pixel's channels, on one column of tiles: 32 pixels.
//!
//! Each pixel's squares are summed into a vector of its own. Five rounds of shuffles fold the 32
//! vectors into one with a lane for each pixel, so one inverse root serves all, and five more spread
//! the results again.

use hvx_hmx_sys::{Qf32Pair, Vector, hot, hvx};

use super::gather::Pairs;
use crate::fault::Fault;
use crate::lanes;
use crate::tiled::{PAIRS, SIDE};

/// Keeps a pixel of zeros at zero. It is far below the square of any FP16 number.
const FLOOR: f32 = 1e-24;
/// Pairs of pixels whose FP32 vectors stay in registers through a loop.
const GROUP: usize = 4;

/// A vector for each pixel of a group.
type Group = [[Vector; 2]; GROUP];

pub(super) struct Norm<'a> {
    /// FP32, a vector for each tile of a column.
    pub(super) gain: &'a [Vector],
    /// One over the number of channels.
    pub(super) share: f32,
    pub(super) fault: &'a Fault,
}

impl Norm<'_> {
    #[inline(never)]
    pub(super) fn apply(&self, column: &mut [Pairs]) {
        let mut groups = [[[lanes::opaque_zero(); 2]; GROUP]; PAIRS / GROUP];
        for (index, group) in groups.iter_mut().enumerate() {
            sum_squares(column, index, group);
        }
        let pixels: &mut [Vector; SIDE] = bytemuck::cast_mut(&mut groups);
        let rounds = [(16, 4), (8, 8), (4, 16), (2, 32), (1, 64)];
        for (count, bytes) in rounds {
            fold(pixels, count, bytes);
        }
        let [share, floor] = [Vector::splat_sf(self.share), Vector::splat_sf(FLOOR)];
        pixels[0] = lanes::inverse_root(lanes::mul_add(pixels[0], share, floor));
        for (count, bytes) in rounds.into_iter().rev() {
            spread(pixels, count, bytes);
        }
        let mut peak = Vector::zero();
        for (index, group) in groups.iter().enumerate() {
            scale(column, index, group, self.gain, &mut peak);
        }
        self.fault.check_halves(peak);
    }
}

#[inline(always)]
const fn pair_of(group: usize, index: usize) -> usize {
    group % (PAIRS / GROUP) * GROUP + index
}

#[inline(never)]
fn sum_squares(column: &[Pairs], group: usize, result: &mut Group) {
    let mut sums = *result;
    for tile in hot!(64 * GROUP, column) {
        for (index, [even, odd]) in sums.iter_mut().enumerate() {
            let pair = tile[pair_of(group, index)];
            let squares = hvx::wqf32_vmpy_vhfvhf(pair, pair);
            *even = hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(squares.lo(), *even));
            *odd = hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(squares.hi(), *odd));
        }
    }
    *result = sums;
}

/// Makes `count` vectors of twice as many, by adding lanes that are `bytes` apart.
#[inline(never)]
fn fold(pixels: &mut [Vector; SIDE], count: usize, bytes: i32) {
    for index in hot!(64, 0..count) {
        let index = index % PAIRS;
        let [low, high] = lanes::shuffle([pixels[2 * index], pixels[2 * index + 1]], bytes);
        pixels[index] = lanes::add(low, high);
    }
}

/// Undoes the shuffles of [`fold`], so that each sum fills the lanes that it came from.
#[inline(never)]
fn spread(pixels: &mut [Vector; SIDE], count: usize, bytes: i32) {
    for index in hot!(64, (0..count).rev()) {
        let index = index % PAIRS;
        [pixels[2 * index], pixels[2 * index + 1]] = lanes::shuffle([pixels[index]; 2], bytes);
    }
}

#[inline(never)]
fn scale(column: &mut [Pairs], group: usize, scales: &Group, gain: &[Vector], peak: &mut Vector) {
    let (scales, mut largest) = (*scales, *peak);
    for (tile, &gain) in hot!(64 * GROUP, column.iter_mut().zip(gain)) {
        let gain = lanes::narrow_twice(gain);
        largest = lanes::half_peak_of(largest, gain);
        for (index, scales) in scales.iter().enumerate() {
            let pair = &mut tile[pair_of(group, index)];
            let [even, odd] = lanes::wide_mul(*pair, gain);
            *pair = hvx::vhf_equals_wqf32(Qf32Pair::new(
                hvx::vqf32_vmpy_vsfvsf(even, scales[0]),
                hvx::vqf32_vmpy_vsfvsf(odd, scales[1]),
            ));
            largest = lanes::half_peak_of(largest, *pair);
        }
    }
    *peak = largest;
}
