//! The running FP32 sums of weighted values, with a channel a row and a query a column.

use hvx_hmx_sys::{Qf32Pair, Tile, Vector, hot, hvx};

use super::softmax::Rescale;
use crate::lanes;
use crate::tiled::PAIRS;

/// One tile in FP32: a vector for each of the two channels that an FP16 vector interleaves.
pub(super) type Sums = [[Vector; 2]; PAIRS];

/// Vectors in a trip of [`add`]. With a whole tile, the compiler spills qfloats.
const TRIP: usize = 4;

/// Subtracting a positive FP32 number's bits from these gives its inverse within 12.5%.
const INVERSE_GUESS: u32 = 0x7F00_0000;

#[inline(never)]
pub(super) fn clear(sums: &mut [Sums]) {
    for sums in hot!(64, sums.as_flattened_mut()) {
        // Hidden from the compiler, which would otherwise call a scalar `memset` on VTCM.
        *sums = [hvx::v_vsplat_r(0); 2];
    }
}

/// Adds a chunk's result to the sums. Returns the bits of its largest magnitudes.
#[inline(never)]
pub(super) fn add(partials: &[Tile], rescale: &Rescale, sums: &mut [Sums]) -> Vector {
    let (earlier, latest) = (rescale.earlier, rescale.latest);
    let join = |sum, added| {
        hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vqf32(
            hvx::vqf32_vmpy_vsfvsf(sum, earlier),
            added,
        ))
    };
    let mut largest = Vector::zero();
    let partials: &[[Vector; TRIP]] = bytemuck::cast_slice(partials);
    let sums: &mut [[[Vector; 2]; TRIP]] = bytemuck::cast_slice_mut(sums);
    for (partial, sums) in hot!(64 * TRIP, partials.iter().zip(sums)) {
        for (&partial, sums) in partial.iter().zip(sums) {
            largest = hvx::vuh_vmax_vuhvuh(largest, lanes::half_magnitudes(partial));
            let added = hvx::wqf32_vmpy_vhfvhf(partial, latest);
            *sums = [join(sums[0], added.lo()), join(sums[1], added.hi())];
        }
    }
    largest
}

/// Divides the sums by each query's `total`.
#[inline(never)]
pub(super) fn normalise(sums: &[Sums], total: Vector, tiles: &mut [Tile]) {
    let inverse = inverse(total);
    let vectors: &mut [Vector] = bytemuck::cast_slice_mut(tiles);
    for (&[even, odd], vector) in hot!(64, sums.as_flattened().iter().zip(vectors)) {
        let (even, odd) = (
            hvx::vqf32_vmpy_vsfvsf(even, inverse),
            hvx::vqf32_vmpy_vsfvsf(odd, inverse),
        );
        *vector = hvx::vhf_equals_wqf32(Qf32Pair::new(even, odd));
    }
}

/// Newton's method, which squares the error at each step.
fn inverse(value: Vector) -> Vector {
    let guess = hvx::vw_vsub_vwvw(Vector::splat_w(INVERSE_GUESS), value);
    (0..3).fold(guess, |guess, _| {
        lanes::mul(
            guess,
            lanes::sub(Vector::splat_sf(2.0), lanes::mul(value, guess)),
        )
    })
}
