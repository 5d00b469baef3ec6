//! GELU, by the error function and in its tanh form.
//!
//! `z = |x| / 2 - 1` maps 0 to 4 onto -1 to 1, which fills a signed 16-bit fraction. A polynomial
//! of degree 8 in `z` gives the tail within 0.0002, and exactly 0 from 4 on.

use hvx_hmx_sys::{Vector, hot, hvx};

use super::{constant, fixed_magnitude, gate};
use crate::fault::Fault;
use crate::lanes;

/// `g(-2 - 2z)` for `z` from -1 to 1, in units of 2^-15, highest power first. Each term is within
/// one unit of that function's Chebyshev series, cut at degree 8 and expanded in powers of `z`.
pub(super) type Tail = [i16; 9];

pub(super) const ERF: Tail = [635, -287, -2527, 2813, 2249, -7186, 7090, -3531, 746];
pub(super) const TANH: Tail = [603, -246, -2449, 2712, 2185, -7100, 7109, -3557, 744];

#[inline(never)]
pub(super) fn activate(&tail: &Tail, values: &mut [[Vector; 4]]) {
    for four in hot!(256, values) {
        let [a, b, c, d] = *four;
        *four = [gelu(tail, a), gelu(tail, b), gelu(tail, c), gelu(tail, d)];
    }
}

#[inline(always)]
fn gelu(terms: Tail, x: Vector) -> Vector {
    let fixed = fixed_magnitude(x, 2);
    // Twice that, less 1. The sums wrap, and the result fits.
    let z = hvx::vh_vadd_vhvh(hvx::vh_vadd_vhvh(fixed, fixed), constant(i16::MIN));
    gate(x, hvx::vh_vasr_vhr(horner(terms, z), 1))
}

/// A cubic in `z` that, times `1 - |x| / 4` and squared, is half the tail. In units of 2^-15,
/// highest power first, and fitted for the least error of the result.
pub(super) type Root = [i16; 4];

pub(super) const ERF_ROOT: Root = [3949, 3390, -9969, 6974];
pub(super) const TANH_ROOT: Root = [4179, 3620, -9992, 6950];

/// Within 0.1% plus 0.001 min(|x|, 1), in five products and not eight. It also checks `values`.
#[inline(never)]
pub(super) fn activate_coarsely(&root: &Root, values: &mut [[Vector; 8]], fault: &Fault) {
    let mut peak = Vector::zero();
    for eight in hot!(512, values) {
        for value in eight {
            peak = lanes::half_peak_of(peak, *value);
            *value = coarse_gelu(root, *value);
        }
    }
    fault.check_halves(peak);
}

#[inline(always)]
fn coarse_gelu(terms: Root, x: Vector) -> Vector {
    let fixed = fixed_magnitude(x, 2);
    let rest = hvx::vh_vsub_vhvh(constant(i16::MAX), fixed);
    let z = hvx::vh_vsub_vhvh(fixed, rest);
    let root = hvx::vh_vmpy_vhvh_s1_rnd_sat(horner(terms, z), rest);
    gate(x, hvx::vh_vmpy_vhvh_s1_rnd_sat(root, root))
}

/// Each product of two fractions is rounded back to units of 2^-15.
#[inline(always)]
fn horner<const N: usize>(terms: [i16; N], z: Vector) -> Vector {
    let mut sum = constant(terms[0]);
    for &term in &terms[1..] {
        sum = hvx::vh_vadd_vhvh(hvx::vh_vmpy_vhvh_s1_rnd_sat(sum, z), constant(term));
    }
    sum
}
