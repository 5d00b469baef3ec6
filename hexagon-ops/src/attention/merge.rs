//! The FP32 accumulators of the PV product, with a channel a row and a query a column.
//!
//! HMX gives each chunk's product in FP16, scaled down to fit. [`add`] scales it back, to the
//! query's peak so far, and scales the earlier chunks down if that peak has risen. Both factors are
//! powers of two. After the last chunk, [`normalise`] divides by the sum of all the weights.

use hvx_hmx_sys::{Tile, Vector, hot, hvx};

use super::softmax::Rescale;
use crate::lanes;
use crate::tiled::PAIRS;

/// One tile in FP32: a vector for each of the two channels that an FP16 vector interleaves.
pub(super) type Accumulator = [[Vector; 2]; PAIRS];

/// Vectors in a trip of [`add`]. With a whole tile, the compiler spills qfloats.
const TRIP: usize = 4;

#[inline(never)]
pub(super) fn clear(accumulators: &mut [Accumulator]) {
    for pair in hot!(64, accumulators.as_flattened_mut()) {
        // Hidden from the compiler, which would otherwise call a scalar `memset` on VTCM.
        *pair = [hvx::v_vsplat_r(0); 2];
    }
}

/// Adds a chunk's PV product to the accumulators. Returns the bits of its largest magnitudes.
#[inline(never)]
pub(super) fn add(partials: &[Tile], rescale: &Rescale, into: &mut [Accumulator]) -> Vector {
    let (earlier, latest) = (rescale.earlier, rescale.latest);
    let join = |old, added| {
        let decayed = hvx::vqf32_vmpy_vsfvsf(old, earlier);
        hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vqf32(decayed, added))
    };
    let mut largest = Vector::zero();
    let partials: &[[Vector; TRIP]] = bytemuck::cast_slice(partials);
    let into: &mut [[[Vector; 2]; TRIP]] = bytemuck::cast_slice_mut(into);
    for (partial, pairs) in hot!(64 * TRIP, partials.iter().zip(into)) {
        for (&partial, pair) in partial.iter().zip(pairs) {
            largest = hvx::vuh_vmax_vuhvuh(largest, lanes::half_magnitudes(partial));
            let added = hvx::wqf32_vmpy_vhfvhf(partial, latest);
            *pair = [join(pair[0], added.lo()), join(pair[1], added.hi())];
        }
    }
    largest
}

/// Divides the accumulators by each query's `total`, into FP16.
#[inline(never)]
pub(super) fn normalise(accumulators: &[Accumulator], total: Vector, tiles: &mut [Tile]) {
    let inverse = lanes::inverse(total);
    let vectors: &mut [Vector] = bytemuck::cast_slice_mut(tiles);
    for (&pair, vector) in hot!(64, accumulators.as_flattened().iter().zip(vectors)) {
        *vector = lanes::narrow_mul(pair, inverse);
    }
}
