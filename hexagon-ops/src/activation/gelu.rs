//! GELU, by the error function and in its tanh form.
//!
//! The polynomial gives the tail within 0.0002, and exactly 0 from 4 on.

use hvx_hmx_sys::{Vector, hot, hvx};

use super::gate;
use crate::lanes;

/// `g(-2 - 2z)` for `z` from -1 to 1, in units of 2^-15, highest power first: a Chebyshev fit.
pub(super) type Tail = [i16; 9];

pub(super) const ERF: Tail = [635, -287, -2527, 2813, 2249, -7186, 7090, -3531, 746];
pub(super) const TANH: Tail = [603, -246, -2449, 2712, 2185, -7100, 7109, -3557, 744];
/// The bits of the last FP16 number under 4.
const LIMIT: u16 = 0x43FF;

#[inline(never)]
pub(super) fn activate(&tail: &Tail, values: &mut [[Vector; 4]]) {
    for four in hot!(256, values) {
        let [a, b, c, d] = *four;
        *four = [gelu(tail, a), gelu(tail, b), gelu(tail, c), gelu(tail, d)];
    }
}

#[inline(always)]
fn gelu(terms: Tail, x: Vector) -> Vector {
    let constant = |value: i16| Vector::splat_h(value.cast_unsigned());
    let size = hvx::vh_vmin_vhvh(lanes::half_magnitudes(x), Vector::splat_h(LIMIT));
    // Adding 13 to the exponent field multiplies by 2^13.
    let fixed = hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(size, constant(13 << 10)));
    let z = hvx::vh_vadd_vhvh(hvx::vh_vadd_vhvh(fixed, fixed), constant(i16::MIN));
    let mut tail = constant(terms[0]);
    for &term in &terms[1..] {
        tail = hvx::vh_vadd_vhvh(hvx::vh_vmpy_vhvh_s1_rnd_sat(tail, z), constant(term));
    }
    gate(x, hvx::vh_vasr_vhr(tail, 1))
}
