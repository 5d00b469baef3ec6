//! SiLU on FP16 values.
//!
//! With `u = (1 - |x| / 16)^8`, a fixed-point quartic in `u` gives the logistic function of `-|x|`,
//! and exactly 0 from 16 on.

use hvx_hmx_sys::{Vector, hot, hvx};

use super::gate;
use crate::lanes;

/// The quartic in units of 2^-14, highest power first, without its constant of 0: a minimax fit of
/// SiLU's absolute error, which it holds to 0.0005.
const TAIL: [i16; 4] = [2738, -12325, 16376, 1408];
/// The bits of the last FP16 number under 16.
const LIMIT: u16 = 0x4BFF;

#[inline(never)]
pub(crate) fn activate(values: &mut [[Vector; 4]]) {
    for four in hot!(256, values) {
        *four = [silu(four[0]), silu(four[1]), silu(four[2]), silu(four[3])];
    }
}

#[inline(always)]
fn silu(x: Vector) -> Vector {
    let constant = |value: i16| Vector::splat_h(value.cast_unsigned());
    let size = hvx::vh_vmin_vhvh(lanes::half_magnitudes(x), Vector::splat_h(LIMIT));
    let fixed = hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(size, constant(11 << 10)));
    let mut u = hvx::vh_vsub_vhvh(constant(i16::MAX), fixed);
    for _ in 0..3 {
        u = hvx::vh_vmpy_vhvh_s1_rnd_sat(u, u);
    }
    let mut tail = hvx::vh_vmpy_vhvh_s1_rnd_sat(constant(TAIL[0]), u);
    for &term in &TAIL[1..] {
        tail = hvx::vh_vmpy_vhvh_s1_rnd_sat(hvx::vh_vadd_vhvh(tail, constant(term)), u);
    }
    gate(x, tail)
}
