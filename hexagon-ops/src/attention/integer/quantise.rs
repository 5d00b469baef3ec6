//! FP16 keys and queries to the bytes that HMX multiplies.

use core::iter::zip;

use bytemuck::{cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Qf32Pair, Tile, Vector, WideTile, hot, hvx};

use super::ranges::{LEVELS, Ranges};
use crate::exp2::FRACTION_BITS;
use crate::lanes;
use crate::tiled::{PAIRS, transpose};

/// HMX takes keys as unsigned bytes, so they are this much too large.
pub(super) const ZERO_POINT: i32 = 128;
/// With the half that turns truncation into rounding.
pub(super) const ROUNDED_ZERO: f32 = ZERO_POINT as f32 + 0.5;
/// Keys are first made too small by two to this power, so that a narrow channel's multiplier fits FP16.
pub(super) const LATE_DOUBLINGS: u16 = 5;
/// Vectors in a trip of a loop, and trips in a tile. With a whole tile, the compiler spills qfloats.
const TRIP: usize = 4;
const TRIPS: usize = PAIRS / TRIP;

type Trip = [Vector; TRIP];

/// Makes a row of tiles of 64 keys from two of 32. Their keys alternate, so that
/// [the scores](super::softmax) fall back into two such tiles without moving.
#[inline(never)]
pub(super) fn quantise_keys([first, second]: [&[Tile]; 2], ranges: &[Ranges], to: &mut [Tile]) {
    let from = zip(cast_slice::<_, Trip>(first), cast_slice::<_, Trip>(second));
    let trips = zip(from, cast_slice_mut::<_, Trip>(to)).enumerate();
    for (trip, ((first, second), to)) in hot!(128 * TRIP, trips) {
        let own = &ranges[trip / TRIPS];
        let (multiplier, offset) = (own.multiplier, own.offset);
        let level = |keys| {
            // In qf16, keys that share a large offset would lose the few bits that tell them apart.
            let scaled = hvx::wqf32_vmpy_vhfvhf(keys, multiplier);
            let small = hvx::vhf_equals_wqf32(Qf32Pair::new(
                hvx::vqf32_vadd_vqf32vsf(scaled.lo(), offset),
                hvx::vqf32_vadd_vqf32vsf(scaled.hi(), offset),
            ));
            // It is positive, so adding to its exponent field doubles it.
            let doublings = Vector::splat_h(LATE_DOUBLINGS << FRACTION_BITS);
            hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(small, doublings))
        };
        for at in 0..TRIP {
            to[at] = hvx::vub_vsat_vhvh(level(second[at]), level(first[at]));
        }
    }
}

/// Multiplies 32 queries by each channel's share of the keys' range, and makes each query a column.
/// Returns their largest magnitudes in FP32.
pub(super) fn balance_queries(queries: &mut [Tile], ranges: &[Ranges]) -> Vector {
    take_shares(queries, ranges);
    transpose(queries);
    let [even, odd] = lanes::widen(largest_magnitudes(queries));
    hvx::vw_vmax_vwvw(even, odd)
}

#[inline(never)]
fn take_shares(queries: &mut [Tile], ranges: &[Ranges]) {
    for (Tile(vectors), ranges) in hot!(1024, zip(queries, ranges)) {
        let share = ranges.share;
        for pair in vectors {
            *pair = lanes::half_mul(*pair, share);
        }
    }
}

#[inline(never)]
fn largest_magnitudes(tiles: &[Tile]) -> Vector {
    let mut peaks = [Vector::zero(); 2];
    for Tile(vectors) in hot!(1024, tiles) {
        for at in 0..PAIRS {
            peaks[at % 2] = lanes::half_peak_of(peaks[at % 2], vectors[at]);
        }
    }
    hvx::vh_vmax_vhvh(peaks[0], peaks[1])
}

/// Rounds balanced queries times `multiplier`, which keeps them within [`LEVELS`], to bytes in one
/// `half` of `to`. Returns each query's sum of them.
#[inline(never)]
pub(super) fn quantise_queries(
    from: &[Tile],
    multiplier: Vector,
    to: &mut [WideTile],
    half: usize,
) -> Vector {
    const { assert!(LEVELS + ROUNDED_ZERO < 256.0) };
    let level = |values| {
        let shifted = lanes::mul_add(values, multiplier, Vector::splat_sf(ROUNDED_ZERO));
        hvx::vw_equals_vsf(shifted)
    };
    let mut sums = Vector::zero();
    for (trip, from) in hot!(64 * TRIP, cast_slice::<_, Trip>(from).iter().enumerate()) {
        let to = &mut to[trip / TRIPS].0[half % 2].0[trip % TRIPS * TRIP / 2..][..TRIP / 2];
        for (&[earlier, later], to) in zip(from.as_chunks::<2>().0, to) {
            // A word gets four channels of its query.
            let ([first, second], [third, fourth]) = (lanes::widen(earlier), lanes::widen(later));
            let even = hvx::vh_vshuffe_vhvh(level(third), level(first));
            let odd = hvx::vh_vshuffe_vhvh(level(fourth), level(second));
            let bytes = hvx::vb_vshuffe_vbvb(odd, even);
            *to = hvx::v_vxor_vv(bytes, hvx::vb_vsplat_r(ZERO_POINT));
            sums = hvx::vw_vadd_vwvw(sums, hvx::vw_vrmpy_vbvb(*to, hvx::vb_vsplat_r(1)));
        }
    }
    sums
}
