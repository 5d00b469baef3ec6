//! The HVX half of softmax, on scores with a key a row and a query a column.
//!
//! A vector holds two keys for 32 queries, so word `n` belongs to query `n` and every statistic is
//! lane-wise. Scores are in powers of two. HMX has already subtracted a *reference* near the
//! query's peak from them, before it rounded them to FP16.
//!
//! ```text
//! top     = ceil(max(scores))              a whole number, so every rescale is exact
//! weights = 2^(scores - top + 4)           at most 16, and 1,024 of them at most 2^14
//! peak    = max(peak, reference + top)
//! total   = total * 2^(old peak - peak) + sum(weights) * 2^(reference + top - peak)
//! ```
//!
//! A weight is a probability before its division by `total`. Each chunk's are relative to its own
//! `top`, not to the peak, so that a chunk of low scores still has FP16's range.

use bytemuck::{Pod, Zeroable};
use hvx_hmx_sys::{Bias, Tile, Vector, count, hot, hvx};

use super::heads::Heads;
use super::subtraction::{Subtraction, size};
use crate::exp2::{FRACTION_BITS, HALF_BIAS, exp2_fixed, to_fixed};
use crate::fault::{Fault, any_bits};
use crate::lanes::{self, HALF_ONE};
use crate::tiled::{PAIRS, SIDE};

/// The largest weight is at most two to this power.
pub(super) const HEADROOM: i16 = 4;
/// The exponent of the largest sum of a chunk, whose inverse is the least normal FP16 number.
const LARGEST_SUM: i32 = 14;
/// How far below and above its reference a peak may lie. FP16 numbers are at most 2^-7 apart
/// there, and [`softmax_weights`] needs its floor, 19 under the top, to be from -31 to -1.
pub(super) const BELOW: i16 = 12;
const ABOVE: i16 = 16;
/// Scores of this size overflow, and a key is hidden below its negative. It is 11,090 in base e.
const LIMIT: i16 = 16000;
/// The least exponent of the factor on earlier chunks. It keeps that factor inside FP32, and loses
/// nothing: their total is at most 2^24, and the chunk that raised the peak adds at least 2^2.
pub(super) const LEAST_DECAY: i16 = -60;

/// The score of a key that is not seen.
pub(super) const HIDDEN: f32 = -65504.0;

const SINGLE_BIAS: i32 = 127;
const SINGLE_FRACTION_BITS: i32 = 23;

/// The running statistics of 32 queries.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Statistics {
    /// For the scores: the scale, and minus the reference.
    pub(super) bias: Bias,
    /// Two integers a word: in the low half the largest score so far, rounded up, and in the high
    /// half the reference.
    levels: Vector,
    /// FP32: the sum of `2^(score - peak + HEADROOM)`.
    total: Vector,
}

impl Statistics {
    /// In both halves of each word.
    fn peak(&self) -> Vector {
        lanes::twice(self.levels)
    }

    /// In both halves of each word.
    fn reference(&self) -> Vector {
        hvx::vh_vshuffo_vhvh(self.levels, self.levels)
    }

    /// Returns the reference: `wanted`, or an FP16 number within 8 of it.
    fn set_levels(&mut self, peak: Vector, wanted: Vector) -> Vector {
        let wanted = hvx::vh_vmin_vhvh(wanted, halves(LIMIT));
        let reference = hvx::vh_equals_vhf(hvx::vhf_equals_vh(wanted));
        self.levels = hvx::vh_vshuffe_vhvh(reference, peak);
        reference
    }
}

/// How one chunk's result joins the earlier ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rescale {
    /// For the PV product: a scale below the inverse of the weights' sum. The result is then
    /// no larger than the largest value, so HMX cannot saturate.
    pub(super) bias: Bias,
    /// FP32: the factor on the earlier chunks.
    pub(super) earlier: Vector,
    /// FP16: the factor on this chunk.
    pub(super) latest: Vector,
}

#[derive(PartialEq, Eq)]
pub(super) enum Outcome {
    Weighed,
    /// The scores lost too many bits. The reference has moved, so a retry will do better.
    TooFar,
}

/// What the jobs of one call share.
pub(super) struct Softmax<'a> {
    heads: &'a Heads,
    fault: &'a Fault,
    /// Whether a query may see no key at all.
    may_be_blind: bool,
    pub(super) subtraction: Subtraction,
    last_key_bonus: f32,
    /// Keeps those bits of a lane's number that count queries, and not folded heads.
    query_bits: i16,
}

impl<'a> Softmax<'a> {
    /// Each query head has `head_rows` rows of a tile.
    pub(super) fn new(heads: &'a Heads, fault: &'a Fault, masked: bool, head_rows: usize) -> Self {
        Self {
            heads,
            fault,
            may_be_blind: masked || heads.horizon(0) <= 0,
            subtraction: Subtraction::new(heads.scale()),
            last_key_bonus: log2(heads.last_key_count),
            query_bits: head_rows as i16 - 1,
        }
    }

    /// Readies a tile's queries for their seed scores, with a reference of zero.
    pub(super) fn start(&self, statistics: &mut Statistics) {
        statistics.bias = self.subtraction.of_zero();
        statistics.total = Vector::zero();
    }

    /// Starts each query's peak and reference at the largest of a sample of its `scores`.
    pub(super) fn seed(&self, scores: &[Tile], statistics: &mut Statistics) {
        // FP16 may have rounded a score up, and the peak must stay near one that is really there.
        let top = ceiling(softmax_maximum(scores));
        let top = hvx::vh_vsub_vhvh_sat(top, hvx::vh_vasr_vhr(size(top), FRACTION_BITS));
        // A query that saw none of the sample knows nothing, and keeps its reference of zero.
        let seen = hvx::q_vcmp_gt_vhvh(top, halves(-LIMIT));
        let peak = hvx::vh_vmax_vhvh(top, halves(-LIMIT));
        let reference = statistics.set_levels(peak, hvx::v_vand_qv(seen, top));
        statistics.bias = self.subtraction.by_input_bias(reference);
    }

    /// The final sums of weights, or 1 for a query that saw nothing.
    pub(super) fn total(&self, statistics: &Statistics) -> Vector {
        let unseen = hvx::vh_vsub_vhvh(halves(1 - LIMIT), statistics.peak());
        if !self.may_be_blind && any(hvx::vh_vmax_vhvh(unseen, Vector::zero())) {
            self.fault.overflow();
        }
        hvx::vw_vmax_vwvw(statistics.total, Vector::splat_sf(1.0))
    }

    /// Weights the last key, and hides padding and the future. Most tiles need neither.
    pub(super) fn trim(&self, scores: &mut [Tile], query_tile: usize, first_key_tile: usize) {
        let (keys, first) = (self.heads.keys, first_key_tile * SIDE);
        let vectors: &mut [Vector] = bytemuck::cast_slice_mut(scores);
        if self.heads.last_key_count > 1
            && let Some(last) = vectors.get_mut((keys - 1 - first) / 2)
        {
            *last = add_to_key(*last, (keys - 1) % 2, self.last_key_bonus);
        }

        // The first `clear` vectors hold only keys that every query sees.
        let rows = 2 * vectors.len() as isize;
        let within = |key: isize| (key - first as isize).clamp(-(SIDE as isize), rows) as i16;
        let horizon = within(self.heads.horizon(query_tile * SIDE));
        let end = within(keys as isize);
        let clear = horizon.min(end).max(0) / 2;
        if let edge @ [_, ..] = &mut vectors[clear as usize..] {
            let queries = hvx::v_vand_vv(QUERY_OF_LANE, halves(self.query_bits));
            let limits =
                hvx::vh_vmin_vhvh(hvx::vh_vadd_vhvh(halves(horizon), queries), halves(end));
            let limits = hvx::vh_vsub_vhvh(limits, halves(2 * clear));
            softmax_hide(edge, limits, Vector::splat_hf(HIDDEN));
        }
    }

    /// Replaces a chunk's scores by weights, or else readies `for_retry` with the new reference.
    pub(super) fn weigh(
        &self,
        is_retry: bool,
        scores: &mut [Tile],
        statistics: &mut Statistics,
        rescale: &mut Rescale,
        for_retry: &mut Tile,
    ) -> Outcome {
        // Find the new peak, and make it the next reference. `top` and `rise` count from the old.
        let (reference, old_peak) = (statistics.reference(), statistics.peak());
        let mut top = ceiling(softmax_maximum(scores));
        if scores.len() * SIDE > 1 << (LARGEST_SUM - i32::from(HEADROOM)) {
            // Sparse attention may bring twice a chunk's keys, so their weights must be half the size.
            top = hvx::vh_vadd_vhvh(top, halves(1));
        }
        let peak = hvx::vh_vmax_vhvh(old_peak, hvx::vh_vadd_vhvh_sat(reference, top));
        let rise = hvx::vh_vsub_vhvh_sat(peak, reference);
        let near = hvx::vh_vmin_vhvh(hvx::vh_vmax_vhvh(rise, halves(-BELOW)), halves(ABOVE));
        let mut faults = hvx::v_vxor_vv(rise, near);
        if !is_retry {
            // A reference that was subtracted only roughly will do for a query that has seen nothing.
            let seen = hvx::q_vcmp_gt_vhvh(peak, halves(-LIMIT));
            let rough = hvx::v_vand_qv(seen, self.subtraction.excess(reference));
            faults = hvx::v_vor_vv(faults, rough);
        }
        if any(faults) {
            let reference = statistics.set_levels(old_peak, peak);
            statistics.bias = self.subtraction.by_tile(reference, for_retry);
            return Outcome::TooFar;
        }
        let next = statistics.set_levels(peak, peak);
        statistics.bias = self.subtraction.by_input_bias(next);

        // Make the weights. Those of a chunk far below the peak are taken from a higher top. They
        // keep fewer bits, but every exponent from here on is bounded.
        let least = hvx::vh_vsub_vhvh(hvx::vh_vmax_vhvh(rise, Vector::zero()), halves(BELOW));
        let top = hvx::vh_vmax_vhvh(top, least);
        let sum = softmax_weights(scores, top);

        // Bring this chunk and the earlier ones to the new peak. `shortfall`, from -12 to 0, is how
        // far this chunk's top lies under it, and `decay` how far the old peak does.
        let shortfall = words(hvx::vh_vsub_vhvh(top, rise));
        let decay = hvx::vh_vsub_vhvh(old_peak, peak);
        let decay = words(hvx::vh_vmax_vhvh(decay, halves(LEAST_DECAY)));
        let (size, bias) = chunk_size(sum);
        let latest = half_power(hvx::vw_vadd_vwvw(shortfall, size));
        *rescale = Rescale {
            bias,
            earlier: single_power(decay),
            latest: lanes::twice(latest),
        };
        let added = lanes::mul(sum, single_power(shortfall));
        statistics.total = lanes::mul_add(statistics.total, rescale.earlier, added);
        Outcome::Weighed
    }
}

/// An exponent such that a chunk's `sum` is at most two to it, and the bias that makes HMX divide
/// the PV product by that power. [`Rescale::latest`] undoes it.
#[inline(always)]
pub(super) fn chunk_size(sum: Vector) -> (Vector, Bias) {
    let exponent = hvx::vuw_vlsr_vuwr(sum, SINGLE_FRACTION_BITS);
    let size = hvx::vw_vsub_vwvw(exponent, hvx::v_vsplat_r(SINGLE_BIAS - 1));
    let size = hvx::vw_vmax_vwvw(size, Vector::zero());
    let size = hvx::vw_vmin_vwvw(size, hvx::v_vsplat_r(LARGEST_SUM));
    let bias = Bias {
        low: half_power(hvx::vw_vsub_vwvw(Vector::zero(), size)),
        high: Vector::zero(),
    };
    (size, bias)
}

/// Gives all but the first `limits` keys of each query the score `hidden`.
#[inline(never)]
pub(super) fn softmax_hide(scores: &mut [Vector], limits: Vector, hidden: Vector) {
    // Each lane's key: 0 in the low half of a word, and 1 in the high half.
    let mut key = hvx::v_vsplat_r(1 << 16);
    for scores in hot!(64, scores) {
        let seen = hvx::q_vcmp_gt_vhvh(limits, key);
        *scores = hvx::v_vmux_qvv(seen, *scores, hidden);
        key = hvx::vh_vadd_vhvh(key, halves(2));
    }
}

/// The largest FP16 score of each query, in both halves of its word.
#[inline(never)]
fn softmax_maximum(scores: &[Tile]) -> Vector {
    // Separate chains, so that no maximum waits for the one before it.
    let mut tops = [Vector::splat_hf(HIDDEN); 4];
    for Tile(vectors) in hot!(SIDE * SIDE, scores) {
        for (at, &scores) in vectors.iter().enumerate() {
            tops[at % 4] = hvx::vhf_vmax_vhfvhf(tops[at % 4], scores);
        }
    }
    let max = hvx::vhf_vmax_vhfvhf;
    let top = max(max(tops[0], tops[1]), max(tops[2], tops[3]));
    max(lanes::twice(top), hvx::vh_vshuffo_vhvh(top, top))
}

/// Replaces each score by `2^(score - top + HEADROOM)`, and returns each query's FP32 sum.
#[inline(never)]
fn softmax_weights(scores: &mut [Tile], top: Vector) -> Vector {
    // A score of `zero_at` or less has a weight of zero. `origin` is that score in fixed point.
    let zero_at = hvx::vh_vsub_vhvh(top, halves(HALF_BIAS as i16 + HEADROOM));
    let floor = hvx::vhf_equals_vh(zero_at);
    let origin = hvx::vh_vasl_vhr(zero_at, FRACTION_BITS);
    let mut total = Vector::zero();
    for tile in hot!(SIDE * SIDE, scores) {
        total = weigh_each(tile, total, |scores| {
            // The floor is negative, so the smaller bit pattern is the larger number.
            hvx::vh_vsub_vhvh(to_fixed(hvx::vuh_vmin_vuhvuh(scores, floor)), origin)
        });
    }
    total
}

/// Replaces each score by [`exp2_fixed`] of its `exponent`, and adds each query's to its FP32 `total`.
#[inline(always)]
pub(super) fn weigh_each(
    Tile(vectors): &mut Tile,
    total: Vector,
    exponent: impl Fn(Vector) -> Vector,
) -> Vector {
    let mut weigh = |at: usize| {
        vectors[at] = exp2_fixed(exponent(vectors[at]));
        // Widened, to sum the very weights that HMX will multiply.
        hvx::wqf32_vmpy_vhfvhf(vectors[at], Vector::splat_h(HALF_ONE))
    };
    let first = weigh(0);
    let (mut even, mut odd) = (first.lo(), first.hi());
    for at in 1..PAIRS {
        let more = weigh(at);
        even = hvx::vqf32_vadd_vqf32vqf32(even, more.lo());
        odd = hvx::vqf32_vadd_vqf32vqf32(odd, more.hi());
    }
    let both = hvx::vqf32_vadd_vqf32vqf32(even, odd);
    hvx::vsf_equals_vqf32(hvx::vqf32_vadd_vqf32vsf(both, total))
}

/// The query within its tile that each FP16 lane belongs to.
pub(super) const QUERY_OF_LANE: Vector = {
    let mut words = [0u32; SIDE];
    let mut query = 0;
    while query < SIDE {
        words[query] = query as u32 * 0x1_0001;
        query += 1;
    }
    Vector::from_lanes(words)
};

/// FP16 rounded up to 16-bit integers, as far as they reach.
fn ceiling(value: Vector) -> Vector {
    let largest = 32752.0;
    let value = hvx::vhf_vmax_vhfvhf(value, Vector::splat_hf(-largest));
    let value = hvx::vhf_vmin_vhfvhf(value, Vector::splat_hf(largest));
    let whole = hvx::vh_equals_vhf(value);
    let above = hvx::q_vcmp_gt_vhfvhf(value, hvx::vhf_equals_vh(whole));
    hvx::v_vmux_qvv(above, hvx::vh_vadd_vhvh(whole, halves(1)), whole)
}

/// Adds `bonus` to the even or the odd key of a vector.
fn add_to_key(scores: Vector, parity: usize, bonus: f32) -> Vector {
    let scores = hvx::vhf_vmax_vhfvhf(scores, Vector::splat_hf(HIDDEN));
    let bonus = |key| Vector::splat_sf(if key == parity { bonus } else { 0.0 });
    let [even, odd] = lanes::widen(scores);
    lanes::narrow([lanes::add(even, bonus(0)), lanes::add(odd, bonus(1))])
}

/// Bit by bit, since `core` has no logarithm.
fn log2(count: u32) -> f32 {
    let whole = count.ilog2();
    let mut rest = count as f32 / (1u32 << whole) as f32;
    let (mut sum, mut bit) = (whole as f32, 1.0);
    for _ in 0..16 {
        (rest, bit) = (rest * rest, bit / 2.0);
        if rest >= 2.0 {
            (rest, sum) = (rest / 2.0, sum + bit);
        }
    }
    sum
}

pub(super) fn halves(value: i16) -> Vector {
    hvx::vh_vsplat_r(value.into())
}

/// Widens integers that fill both halves of their words.
fn words(halves: Vector) -> Vector {
    hvx::vw_vasr_vwr(halves, 16)
}

/// Two to each word, as FP16 in its low half.
fn half_power(exponent: Vector) -> Vector {
    let biased = hvx::vw_vadd_vwvw(exponent, hvx::v_vsplat_r(HALF_BIAS.into()));
    hvx::vw_vasl_vwr(biased, FRACTION_BITS)
}

/// Two to each word, as FP32.
pub(super) fn single_power(exponent: Vector) -> Vector {
    let biased = hvx::vw_vadd_vwvw(exponent, hvx::v_vsplat_r(SINGLE_BIAS));
    hvx::vw_vasl_vwr(biased, SINGLE_FRACTION_BITS)
}

/// Whether any bit is set. A dry run has no scores, and takes the usual path.
fn any(vector: Vector) -> bool {
    any_bits(vector) != 0 && !count::is_dry()
}
