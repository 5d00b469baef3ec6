//! Which 16 bits of each column's sums HMX stores.
//!
//! By Cauchy and Schwarz, no sum is larger than its row's L2 norm times its column's. Quantising
//! bounds the first, so HMX multiplies each column by a *gain* that brings that product under 2^15.
//!
//! The sums also hold the zero point times the column's sum. They are stored with it, modulo 2^16,
//! and HVX subtracts it. So a bias table holds only gains, and both halves of a wide product can
//! share one, with the smaller gain of each two columns. That saves two bias loads a product.
//! Where it would cost a column too many bits, each half gets its own.

use bytemuck::{Pod, Zeroable};
use hvx_hmx_sys::{Bias, Vector, hvx};

use super::panel::Totals;
use super::{Bits, MOST_INPUTS};
use crate::fault::any_bits;
use crate::lanes::{self, inverse_root, mul, mul_add, twice};

/// A column's error grows as the root of the inputs, and as the norm that chose its gain over its
/// own. While the inputs times the square of that ratio stay under this, it is about 0.12%.
const SHARED_SQUARES: usize = 4 * MOST_INPUTS;

/// The constants of one column tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Window {
    /// For 8 bits, those of the low plane and of the high one. For 16 bits, the first.
    pub(super) tables: [Bias; 2],
    /// What the zero point adds, in both halves of each word.
    pub(super) offset: Vector,
    /// A signed sum times this and its row's scale, plus `bias`, is what FP16 HMX would store.
    pub(super) scale: Vector,
    pub(super) bias: Vector,
    /// The mean magnitude that sums need for their error to be small enough, as `offset`.
    pub(super) needed: Vector,
}

/// Fills one column tile's window, or the two of a wide product, and says whether those need a
/// table each. `stored` gives each column tile's weight scale and bias, as HMX would apply them.
#[inline(never)]
pub(super) fn choose(
    bits: Bits,
    error: f32,
    inputs: usize,
    windows: &mut [Window],
    totals: &[Totals],
    stored: &dyn Fn(usize) -> [Vector; 2],
) -> bool {
    let (first, last) = (&totals[0], &totals[totals.len() - 1]);
    let both = Totals {
        sums: hvx::vw_vmax_vwvw(hvx::vw_vabs_vw(first.sums), hvx::vw_vabs_vw(last.sums)),
        squares: hvx::vw_vmax_vwvw(first.squares, last.squares),
    };
    // A column of zeros loses nothing.
    let smaller = hvx::vw_vmin_vwvw(first.squares, last.squares);
    let allowed = Vector::splat_w((SHARED_SQUARES / inputs).min(16) as u32);
    let loses = hvx::q_vcmp_gt_vwvw(both.squares, hvx::vw_vmpyie_vwvuh(smaller, allowed));
    let are_apart = any_bits(hvx::v_vand_qv(loses, smaller)) != 0;
    for (at, (window, own)) in windows.iter_mut().zip(totals).enumerate() {
        let limits = if are_apart { own } else { &both };
        let gain = match bits {
            Bits::Sixteen => window.set_halfwords(limits, own.sums),
            Bits::Eight => window.set_planes(limits, own.sums, inputs),
        };
        let [scale, bias] = stored(at);
        (window.scale, window.bias) = (mul(scale, lanes::inverse(gain)), bias);
        window.needed = needed(bits, error, gain, own.squares);
    }
    are_apart
}

impl Window {
    /// HMX drops the sum's lowest byte, and multiplies the rest by `j / 128`. With a whole `j`, the
    /// zero point of 2^15 adds exactly `j` times the column's sum. Returns the gain, `j / 2^15`.
    #[inline(always)]
    fn set_halfwords(&mut self, limits: &Totals, sums: Vector) -> Vector {
        /// Only a power of two wraps rightly from any size. Other gains do up to 2^18, and this
        /// leaves a sum with its offset under half of that.
        const LARGEST_OFFSET: u32 = 3 << 15;
        const ROUNDS: u32 = 1 << 22;
        // A row's norm is under 2^16.
        let j = mul(inverse_norm(limits, 1), Vector::splat_sf(16383.0));
        let j = hvx::vw_vmin_vwvw(hvx::vw_equals_vsf(j), Vector::splat_w(128));
        let offset = hvx::vw_vabs_vw(hvx::vw_vmpyie_vwvuh(limits.sums, j));
        let is_far = hvx::q_vcmp_gt_vwvw(offset, Vector::splat_w(LARGEST_OFFSET));
        let j = hvx::vsf_equals_vw(j);
        let j = hvx::v_vmux_qvv(is_far, power_of(j), j);
        // As FP16, in which 2 stands for 1.
        let factor = hvx::vw_vsub_vwvw(j, Vector::splat_w((127 - 15 + 6) << 23));
        self.tables[0] = Bias {
            low: hvx::v_vor_vv(hvx::vuw_vlsr_vuwr(factor, 13), Vector::splat_w(ROUNDS)),
            high: lanes::opaque_zero(),
        };
        self.offset = twice(hvx::vw_vmpyie_vwvuh(sums, hvx::vw_equals_vsf(j)));
        hvx::vw_vsub_vwvw(j, Vector::splat_w(15 << 23))
    }

    /// Two planes fit together only if the gain is a power of two. Returns it.
    #[inline(always)]
    fn set_planes(&mut self, limits: &Totals, sums: Vector, inputs: usize) -> Vector {
        let most = mul(
            inverse_norm(limits, inputs),
            Vector::splat_sf(32760.0 / 127.0),
        );
        let one = Vector::splat_sf(1.0);
        let gain = hvx::vw_vmin_vwvw(power_of(most), one);
        let shift = hvx::vuw_vlsr_vuwr(hvx::vw_vsub_vwvw(one, gain), 23);
        let half = hvx::vuw_vlsr_vuwr(hvx::vw_vasl_vwvw(Vector::splat_w(1), shift), 1);
        // An exponent field of 24 stores a sum's lowest byte.
        for (table, exponent) in self.tables.iter_mut().zip([24, 16]) {
            let exponent = hvx::vw_vsub_vwvw(Vector::splat_w(exponent), shift);
            *table = Bias {
                low: hvx::vw_vasl_vwr(exponent, 10),
                high: half,
            };
        }
        self.offset = twice(hvx::vw_vasr_vwvw(
            hvx::vw_vaslacc_vwvwr(half, sums, 7),
            shift,
        ));
        gain
    }
}

/// One over the root of `times` the squares.
#[inline(always)]
fn inverse_norm(totals: &Totals, times: usize) -> Vector {
    let squares = hvx::vsf_equals_vw(hvx::vw_vmax_vwvw(totals.squares, Vector::splat_w(1)));
    inverse_root(mul(squares, Vector::splat_sf(times as f32)))
}

#[inline(always)]
fn needed(bits: Bits, error: f32, gain: Vector, squares: Vector) -> Vector {
    // Rounding errs by 0.289 in the root mean square, and normal values' mean magnitude is 0.8 of that.
    let per_rounding = 0.289 * 0.8 / error;
    // In the stored sum's units, the variances are those of so many roundings: one for each input,
    // times its weight and the gain squared, and one for the store. Then 16 bits lose a byte that
    // is not rounded, and 8 bits round the offset.
    let (before, after) = match bits {
        Bits::Sixteen => (512.0 * 512.0, 1.0),
        Bits::Eight => (0.0, 2.0),
    };
    let before = lanes::add(hvx::vsf_equals_vw(squares), Vector::splat_sf(before));
    let roundings = mul_add(mul(gain, gain), before, Vector::splat_sf(after));
    let root = mul(roundings, inverse_root(roundings));
    twice(hvx::vw_equals_vsf(mul(
        root,
        Vector::splat_sf(per_rounding),
    )))
}

/// Positive FP32 values, rounded down to powers of two.
#[inline(always)]
fn power_of(values: Vector) -> Vector {
    hvx::v_vand_vv(values, Vector::splat_sf(f32::INFINITY))
}
