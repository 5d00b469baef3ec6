//! From FP16 rows to unsigned integers, in place, with a quantisation scale for each row.
//!
//! One pass measures an [`Octet`]'s rows, and a second converts them. The scale bounds the row's
//! quantised values and their L2 norm, from which [`window`](super::window) bounds the sums:
//!
//! | | Zero point | No value passes | The norm stays under |
//! |---|---|---|---|
//! | 16 bits | 32,768 | 32,640 | 65,320, with the rounding of 4,608 values |
//! | 8 bits | 128 | 127 | 127 times the root of their number |
//!
//! Outliers make the scale coarse for the rest of their row. The guard cannot tell whether that
//! matters in columns that it does not see, so 16 bits refuse such a row here, whatever the weights.

use bytemuck::{Pod, Zeroable};
use hvx_hmx_sys::{Tile, Vector, hot, hvx};

use super::Bits;
use super::octet::{Octet, fold, four, spread};
use crate::jobs::{Jobs, jobs};
use crate::lanes::{self, HALF_ONE, inverse_root, mul};
use crate::tiled::SIDE;

/// FP16's exponent field, which is also the bits of infinity.
const HALF_EXPONENT: u16 = 0x7C00;
/// The square of the least FP16 value.
const LEAST_SQUARE: f32 = 1.0 / (1_u64 << 48) as f32;
/// A row's *size* is the larger of its peak and half its L2 norm. Its 16-bit sums err by 0.0023% for
/// each time that this holds its typical value, if only such values meet weights. So this is 0.15%.
const MOST_TYPICAL_VALUES: f32 = 64.0;

/// Of an octet's rows, folded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowScales {
    /// FP32, for the even rows and for the odd ones.
    pub(super) scales: [Vector; 2],
    /// A halfword for each row, which the guard adds to its score. It is 0 for a row that was
    /// quantised, the highest for zeros and padding, and the lowest for a row that is refused.
    pub(super) verdicts: Vector,
}

/// `tiles` is an even number of rows of `depth` tiles, in which `valid` rows are not padding.
/// Bytes are left in the upper of each two row tiles.
pub(super) fn quantise_jobs(
    bits: Bits,
    tiles: &mut [Tile],
    depth: usize,
    valid: usize,
    scales: &mut [RowScales],
) -> impl Jobs {
    let both = Octet::by_job(tiles, depth).zip(scales.chunks_mut(Octet::per_job(depth)));
    jobs(both, move |(octets, scales)| {
        for (mut octet, scales) in octets.zip(scales) {
            let valid = valid.saturating_sub(octet.first_row).min(2 * SIDE) as u16;
            let recipe = match bits {
                Bits::Sixteen => measure_for_halfwords(&mut octet, valid, scales),
                Bits::Eight => measure_for_bytes(&mut octet, valid, scales),
            };
            match bits {
                Bits::Sixteen => to_halfwords(&mut octet, &recipe),
                Bits::Eight => to_bytes(&mut octet, &recipe),
            }
        }
    })
}

/// How the second pass converts each row, folded.
struct Recipe {
    /// A halfword for each row.
    factors: Vector,
    /// What carries the power of two. For 16 bits, FP32 for the even rows and for the odd ones.
    /// For 8 bits, the first has a halfword for each row.
    addends: [Vector; 2],
}

/// Rows whose peak is outside `least..limit`, as FP16 bits, cannot be quantised.
#[inline(always)]
fn verdicts(peaks: Vector, valid: u16, [least, limit]: [u16; 2]) -> Vector {
    let above_least = hvx::vh_vsub_vhvh(peaks, Vector::splat_h(least));
    let fits = hvx::q_vcmp_gt_vuhvuh(Vector::splat_h(limit - least), above_least);
    let of_data = hvx::v_vand_qnv(fits, Vector::splat_h(0x8000));
    let is_valid = hvx::q_vcmp_gt_vhvh(Vector::splat_h(valid), Octet::ROWS);
    let has_data = hvx::q_vcmp_gt_vhvh(hvx::v_vand_qv(is_valid, peaks), Vector::zero());
    hvx::v_vmux_qvv(has_data, of_data, Vector::splat_h(0x7FFF))
}

#[inline(always)]
fn peaks_of(peaks: [Vector; 4], values: [Vector; 4]) -> [Vector; 4] {
    four!(|at| lanes::half_peak_of(peaks[at], values[at]))
}

#[inline(never)]
fn measure_for_halfwords(octet: &mut Octet<'_>, valid: u16, to: &mut RowScales) -> Recipe {
    let limit = octet.tiles().len() as f32 / (MOST_TYPICAL_VALUES * MOST_TYPICAL_VALUES);
    // The sums start above zero, since their logarithms are taken.
    let (mut peaks, mut squares) = (
        [Vector::zero(); 4],
        [[Vector::splat_sf(LEAST_SQUARE); 2]; 4],
    );
    for part in hot!(256, octet.tiles()) {
        let values = part.get();
        squares = four!(|at| lanes::wide_mul_add(values[at], values[at], squares[at]));
        peaks = peaks_of(peaks, values);
    }
    let (even, odd) = (four!(|at| squares[at][0]), four!(|at| squares[at][1]));
    let peaks = fold(peaks, hvx::vh_vmax_vhvh);
    let [even_peak, odd_peak] = lanes::widen(hvx::vh_vmax_vhvh(peaks, Vector::splat_h(1)));
    let (even, even_margin) = halfword_gain(even_peak, even, Vector::splat_sf(limit));
    let (odd, odd_margin) = halfword_gain(odd_peak, odd, Vector::splat_sf(limit));
    // A row with a negative margin is refused, as if it held an infinity.
    let refused = hvx::vh_vasr_vhr(hvx::vh_vshuffo_vhvh(odd_margin, even_margin), 15);
    let infinities = hvx::v_vand_vv(refused, Vector::splat_h(HALF_EXPONENT));
    *to = RowScales {
        scales: [lanes::inverse(even), lanes::inverse(odd)],
        verdicts: verdicts(hvx::v_vor_vv(peaks, infinities), valid, [0, HALF_EXPONENT]),
    };
    let fractions = hvx::v_vand_vv(hvx::vh_vasr_vwvwr(odd, even, 13), Vector::splat_h(0x3FF));
    Recipe {
        factors: hvx::v_vor_vv(fractions, Vector::splat_h(HALF_ONE)),
        addends: [shifter(even), shifter(odd)],
    }
}

/// One over a row's quantisation scale, with no more bits than FP16 has. And its margin, which is
/// negative if its size squared, times `limit`, is more than is typical of its lanes' `squares`.
#[inline(always)]
fn halfword_gain(peak: Vector, squares: [Vector; 4], limit: Vector) -> (Vector, Vector) {
    let quarter = mul(fold(squares, lanes::add), Vector::splat_sf(0.25));
    let size = hvx::vw_vmax_vwvw(mul(peak, peak), quarter);
    let gain = mul(inverse_root(size), Vector::splat_sf(32640.0));
    (
        hvx::v_vand_vv(gain, Vector::splat_w(!0 << 13)),
        hvx::vw_vsub_vwvw(typical(squares), mul(size, limit)),
    )
}

/// Of each vector's positive FP32 lanes, folded: about the geometric mean of the smaller of each
/// two, which a few outliers hardly move. A float's bits are nearly its logarithm.
#[inline(always)]
fn typical(vectors: [Vector; 4]) -> Vector {
    let shares = four!(|at| {
        let smaller = hvx::vw_vmin_vwvw(vectors[at], hvx::v_vror_vr(vectors[at], 64));
        hvx::vuw_vlsr_vuwr(smaller, 5)
    });
    fold(shares, hvx::vw_vadd_vwvw)
}

/// HVX converts to integers only by truncating, so a sum rounds instead. Beside 2^16, the highest
/// 16 fraction bits of an FP32 number are its units. They get the zero point, and a half.
///
/// A gain may be too large for FP16. So values are multiplied by its significand alone, and this
/// constant is divided by its power of two, which gives the sum the same fraction bits.
#[inline(always)]
fn shifter(gain: Vector) -> Vector {
    const SHIFTER: f32 = 65536.0 + 32768.0 + 0.5;
    let power = hvx::v_vand_vv(gain, Vector::splat_sf(f32::INFINITY));
    hvx::vw_vsub_vwvw(Vector::splat_w(SHIFTER.to_bits() + 1_f32.to_bits()), power)
}

#[inline(never)]
fn to_halfwords(octet: &mut Octet<'_>, recipe: &Recipe) {
    let factors = spread(recipe.factors);
    let (even, odd) = (spread(recipe.addends[0]), spread(recipe.addends[1]));
    for part in hot!(256, octet.tiles()) {
        let values = part.get();
        part.set(four!(|at| {
            let [even, odd] = lanes::wide_mul_add(values[at], factors[at], [even[at], odd[at]]);
            hvx::vh_vasr_vwvwr(odd, even, 23 - 16)
        }));
    }
}

/// Bytes need less care. A sum on the exponent field brings a row's peak to between 2^14 and 2^15,
/// where truncating to an integer loses nothing that matters, and a fixed-point product rounds.
#[inline(never)]
fn measure_for_bytes(octet: &mut Octet<'_>, valid: u16, to: &mut RowScales) -> Recipe {
    /// That sum takes a zero or a subnormal for a value under 2^-14, which still rounds to 0 in a
    /// row that reaches 2^-6. And it cannot lower a value, so the row must stay under 2^15.
    const PEAKS: [u16; 2] = [(15 - 6) << 10, (15 + 15) << 10];
    let mut peaks = [Vector::zero(); 4];
    for part in hot!(256, octet.tiles()) {
        peaks = peaks_of(peaks, part.get());
    }
    let peaks = fold(peaks, hvx::vh_vmax_vhvh);
    let exponents = hvx::v_vand_vv(peaks, Vector::splat_h(HALF_EXPONENT));
    let raise = hvx::vh_vsub_vhvh(Vector::splat_h((15 + 14) << 10), exponents);
    let (before, after) = (
        lanes::widen(peaks),
        lanes::widen(hvx::vh_vadd_vhvh(peaks, raise)),
    );
    let (even, even_scale) = byte_factor(before[0], after[0]);
    let (odd, odd_scale) = byte_factor(before[1], after[1]);
    *to = RowScales {
        scales: [even_scale, odd_scale],
        verdicts: verdicts(peaks, valid, PEAKS),
    };
    Recipe {
        factors: hvx::vh_vshuffe_vhvh(odd, even),
        addends: [raise; 2],
    }
}

/// The fraction, in units of 2^-15, that brings a `raised` peak to 127 at most, and the scale.
#[inline(always)]
fn byte_factor(peak: Vector, raised: Vector) -> (Vector, Vector) {
    let factor = mul(lanes::inverse(raised), Vector::splat_sf(127.4 * 32768.0));
    let factor = hvx::vw_equals_vsf(factor);
    let quantised = mul(raised, hvx::vsf_equals_vw(factor));
    let peak = mul(peak, Vector::splat_sf(32768.0));
    (factor, mul(peak, lanes::inverse(quantised)))
}

#[inline(never)]
fn to_bytes(octet: &mut Octet<'_>, recipe: &Recipe) {
    let (factors, raise) = (spread(recipe.factors), spread(recipe.addends[0]));
    let zero_point = Vector::splat_h(0x8080);
    for part in hot!(256, octet.tiles()) {
        let values = part.get();
        let [a, b, c, d] = four!(|at| {
            let whole = hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(values[at], raise[at]));
            hvx::vh_vmpy_vhvh_s1_rnd_sat(whole, factors[at])
        });
        // The upper rows become the even bytes, and the lower rows the odd ones.
        *part.upper = [
            hvx::v_vxor_vv(hvx::vb_vshuffe_vbvb(c, a), zero_point),
            hvx::v_vxor_vv(hvx::vb_vshuffe_vbvb(d, b), zero_point),
        ];
    }
}
