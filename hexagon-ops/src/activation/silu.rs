//! SiLU on FP16 values.
//!
//! Its tail, the logistic function of `-|x|`, falls off as an exponential does, which a polynomial
//! in `x` follows badly. Three squarings give `u = (1 - |x| / 16)^8`, which is near `e^(-|x| / 2)`.
//! A fixed-point quartic in `u` then gives the tail, and exactly 0 from 16 on.

use hvx_hmx_sys::{Vector, hot, hvx};

use super::{constant, fixed_magnitude, gate};

/// The quartic in units of 2^-14, highest power first, without its constant of 0. Before any
/// rounding it gives SiLU within 0.00042, where the minimax quartic of this form reaches 0.00040.
const TAIL: [i16; 4] = [2738, -12325, 16376, 1408];

#[inline(never)]
pub(crate) fn activate(values: &mut [[Vector; 4]]) {
    for four in hot!(256, values) {
        *four = [silu(four[0]), silu(four[1]), silu(four[2]), silu(four[3])];
    }
}

#[inline(always)]
fn silu(x: Vector) -> Vector {
    // In units of 2^-15, so a product with it keeps the other factor's units.
    let mut u = hvx::vh_vsub_vhvh(constant(i16::MAX), fixed_magnitude(x, 4));
    for _ in 0..3 {
        u = hvx::vh_vmpy_vhvh_s1_rnd_sat(u, u);
    }
    let mut tail = hvx::vh_vmpy_vhvh_s1_rnd_sat(constant(TAIL[0]), u);
    for &term in &TAIL[1..] {
        tail = hvx::vh_vmpy_vhvh_s1_rnd_sat(hvx::vh_vadd_vhvh(tail, constant(term)), u);
    }
    gate(x, tail)
}
