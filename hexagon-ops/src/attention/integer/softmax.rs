//! The HVX half of softmax on integer scores, with a key a row and a query a column.
//!
//! A score is an unsigned 16-bit number. Each query's quantisation scale is rounded up until one
//! unit of its scores is a whole number, its *gain*, of 1,024ths of a power of two. So one integer
//! product leads to the fixed point that [exp2](crate::exp2) starts from:
//!
//! ```text
//! top     = max(scores)
//! weights = 2^((scores - (top - reach)) * gain / 1024 - 15)       at most 16, and zero out of reach
//! peak    = max(peak, top)
//! total   = total * 2^(old peak - peak) + sum(weights) * 2^(top - peak)      likewise times the gain
//! ```

use core::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use hvx_hmx_sys::{Bias, Tile, Vector, WideTile, hot, hvx};

use super::quantise::{ZERO_POINT, balance_queries, quantise_queries};
use super::ranges::{LEVELS, Ranges};
use crate::attention::heads::Heads;
use crate::attention::softmax::{
    BELOW, HEADROOM, LEAST_DECAY, Rescale, chunk_size, halves, single_power, softmax_hide,
    weigh_each,
};
use crate::exp2::{FRACTION_BITS, HALF_BIAS, exp2_fixed};
use crate::lanes::{self, mul, twice};
use crate::tiled::{PAIRS, SIDE};

/// A power of two, in fixed point.
const OCTAVE: i32 = 1 << FRACTION_BITS;
/// From a weight of zero to the largest.
const WINDOW: i32 = (HALF_BIAS as i32 + HEADROOM as i32) * OCTAVE;
/// The score of a product of zero. Others lie within 2^14 of it, so a hidden key's score of 0 is
/// out of any query's reach.
const MIDDLE: i32 = 3 << 14;
/// One unit of a score is then a factor of 256, which is far less than rounding has moved it.
const MOST_GAIN: f32 = 8.0 * OCTAVE as f32;

/// The constants and the running statistics of 32 queries.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Statistics {
    /// For the low and the high plane of the scores.
    pub(super) biases: [Bias; 2],
    /// These three fill both halves of each word.
    gain: Vector,
    /// How far under the top a score still has a weight.
    reach: Vector,
    peak: Vector,
    /// FP32: the sum of the weights, as if the peak had been every chunk's top.
    pub(super) total: Vector,
}

impl Statistics {
    /// Quantises 32 `queries` into one `half` of `to`, and starts their statistics.
    pub(super) fn start(
        &mut self,
        heads: &Heads,
        queries: &mut [Tile],
        ranges: &[Ranges],
        to: &mut [WideTile],
        half: usize,
    ) {
        // A sum is under `head_dim * 2^14`, and a score keeps its top 15 bits. A small head keeps
        // fewer, or else the gain would be so small that rounding it up cost the query more.
        let dropped = heads.head_dim.next_power_of_two().ilog2().max(7);
        // The gain if a balanced query's quantisation scale were 1.
        let to_gain = heads.scale() * LOG2_E * (OCTAVE << dropped) as f32 / LEVELS;
        let to_gain = mul(ranges[0].largest, Vector::splat_sf(to_gain));
        let least_scale = mul(
            balance_queries(queries, ranges),
            Vector::splat_sf(1.0 / LEVELS),
        );
        let least_gain = mul(least_scale, to_gain);
        let limited = hvx::vsf_vmin_vsfvsf(least_gain, Vector::splat_sf(MOST_GAIN));
        let gain = hvx::vw_vadd_vwvw(hvx::vw_equals_vsf(limited), hvx::v_vsplat_r(1));
        let true_gain = hvx::vsf_vmax_vsfvsf(hvx::vsf_equals_vw(gain), least_gain);
        let multiplier = mul(to_gain, lanes::inverse(true_gain));

        let sums = quantise_queries(queries, multiplier, to, half);
        let surplus = hvx::vw_vasl_vwr(sums, ZERO_POINT.ilog2() as i32);
        let offset = hvx::vw_vsub_vwvw(hvx::v_vsplat_r(MIDDLE << dropped), surplus);
        let plane = |shift: u32| Bias {
            // The exponent field, with which HMX stores bits `shift` to `shift + 7` of a sum.
            low: hvx::v_vsplat_r((24 - shift as i32) << 10),
            high: offset,
        };
        self.biases = [plane(dropped), plane(dropped + u8::BITS)];
        self.gain = twice(gain);
        self.reach = units_in(WINDOW, gain);
        (self.peak, self.total) = (lanes::opaque_zero(), lanes::opaque_zero());
    }

    /// Replaces the planes of the scores against a chunk of so many `keys` by tiles of weights.
    pub(super) fn weigh(&mut self, scores: &mut [Tile], keys: usize, rescale: &mut Rescale) {
        let tiles = keys.div_ceil(SIDE);
        // Padding repeats a real key, so it cannot be the top by itself.
        let top = join_planes(cast_slice_mut(&mut scores[..tiles.next_multiple_of(2)]));
        let scores = &mut scores[..tiles];
        if let edge @ [_, ..] = &mut cast_slice_mut(scores)[keys / 2..] {
            softmax_hide(edge, halves(keys as i16 % 2), Vector::zero());
        }

        // The weights of a chunk far below the peak are taken from a higher top, as in FP16.
        let peak = hvx::vuh_vmax_vuhvuh(self.peak, top);
        let furthest = hvx::vuh_vmpy_vuhvuh_rs16(self.reach, const { share_of_window(BELOW) });
        let top = hvx::vuh_vmax_vuhvuh(top, hvx::vh_vsub_vhvh(peak, furthest));
        let sum = integer_weights(scores, hvx::vh_vsub_vhvh(top, self.reach), self.gain);

        let [earlier, latest] = [self.factor(self.peak, peak), self.factor(top, peak)];
        let (size, bias) = chunk_size(sum);
        *rescale = Rescale {
            bias,
            earlier,
            latest: lanes::narrow_twice(mul(latest, single_power(size))),
        };
        self.total = lanes::mul_add(self.total, earlier, mul(sum, latest));
        self.peak = peak;
    }

    /// The weight of `score` over that of `peak`, in FP32. It has no more bits than FP16 keeps.
    #[inline(always)]
    fn factor(&self, score: Vector, peak: Vector) -> Vector {
        let gap = hvx::wuw_vmpy_vuhvuh(hvx::vh_vsub_vhvh(peak, score), self.gain).lo;
        let exponent = hvx::vw_vsub_vwvw(Vector::zero(), gap);
        let least = hvx::v_vsplat_r(i32::from(LEAST_DECAY) * OCTAVE);
        let exponent = hvx::vw_vmax_vwvw(exponent, least);
        // From 0 up to 1, the bits of an FP16 power are those of its significand.
        let fraction = exp2_fixed(hvx::v_vand_vv(exponent, hvx::v_vsplat_r(OCTAVE - 1)));
        let significand =
            hvx::vw_vasl_vwr(fraction, f32::MANTISSA_DIGITS as i32 - 1 - FRACTION_BITS);
        hvx::vw_vadd_vwvw(
            single_power(hvx::vw_vasr_vwr(exponent, FRACTION_BITS)),
            significand,
        )
    }
}

/// The whole units of a score in `span`, in both halves of each word.
fn units_in(span: i32, gain: Vector) -> Vector {
    let inverse = lanes::inverse(hvx::vsf_equals_vw(gain));
    twice(hvx::vw_equals_vsf(mul(
        inverse,
        Vector::splat_sf(span as f32),
    )))
}

/// So many powers of two, as a 16-bit fraction of [`WINDOW`].
const fn share_of_window(octaves: i16) -> Vector {
    Vector::from_lanes([(((octaves as i32 * OCTAVE) << 16) / WINDOW) as u16; 64])
}

/// Turns each low and high plane of 64 keys into two tiles of 32 keys' scores. Returns the largest
/// of each query, in both halves of its word.
#[inline(never)]
fn join_planes(planes: &mut [[Tile; 2]]) -> Vector {
    let mut tops = [Vector::zero(); 2];
    for [Tile(low), Tile(high)] in hot!(2 * SIDE * SIDE, planes) {
        for at in 0..PAIRS {
            let scores = hvx::wb_vshuffoe_vbvb(high[at], low[at]);
            (low[at], high[at]) = (scores.lo, scores.hi);
            tops[0] = hvx::vuh_vmax_vuhvuh(tops[0], scores.lo);
            tops[1] = hvx::vuh_vmax_vuhvuh(tops[1], scores.hi);
        }
    }
    let top = hvx::vuh_vmax_vuhvuh(tops[0], tops[1]);
    hvx::vuh_vmax_vuhvuh(twice(top), hvx::vh_vshuffo_vhvh(top, top))
}

/// Replaces each score by its weight, which is zero at `floor`, and returns each query's FP32 sum.
#[inline(never)]
fn integer_weights(scores: &mut [Tile], floor: Vector, gain: Vector) -> Vector {
    let mut total = Vector::zero();
    for tile in hot!(SIDE * SIDE, scores) {
        total = weigh_each(tile, total, |scores| {
            hvx::vh_vmpyi_vhvh(hvx::vuh_vsub_vuhvuh_sat(scores, floor), gain)
        });
    }
    total
}
