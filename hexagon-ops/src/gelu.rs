//! GELU in its tanh form, on FP16 values.
//!
//! It is `x * g(x)`, where `g` rises from 0 to 1 and `g(-x) = 1 - g(x)`. A fixed-point polynomial
//! gives `g(-|x|)` within 0.0002, and exactly 0 from 4 on.

use hvx_hmx_sys::{Vector, hvx};

use crate::lanes;

/// `g(-2 - 2z)` for `z` from -1 to 1, in units of 2^-15, highest power first: a Chebyshev fit.
const TAIL: [i16; 9] = [603, -246, -2449, 2712, 2185, -7100, 7109, -3557, 744];
/// The bits of the last FP16 number under 4.
const LIMIT: u16 = 0x43FF;

#[inline(always)]
pub(crate) fn gelu(x: Vector) -> Vector {
    let constant = |value: i16| Vector::splat_h(value.cast_unsigned());
    let size = hvx::vh_vmin_vhvh(lanes::half_magnitudes(x), Vector::splat_h(LIMIT));
    let fixed = hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(size, constant(13 << 10)));
    let z = hvx::vh_vadd_vhvh(hvx::vh_vadd_vhvh(fixed, fixed), constant(i16::MIN));
    let mut tail = constant(TAIL[0]);
    for &term in &TAIL[1..] {
        tail = hvx::vh_vadd_vhvh(hvx::vh_vmpy_vhvh_s1_rnd_sat(tail, z), constant(term));
    }
    gate(x, hvx::vh_vasr_vhr(tail, 1))
}

/// `x * g(x)` for a `g` with `g(-x) = 1 - g(x)`. `tail` is `g(-|x|)` in units of 2^-14, so that 1 fits.
#[inline(always)]
pub(crate) fn gate(x: Vector, tail: Vector) -> Vector {
    let negative = hvx::q_vcmp_gt_vhvh(Vector::zero(), x);
    let share = hvx::v_vmux_qvv(
        negative,
        tail,
        hvx::vh_vsub_vhvh(Vector::splat_h(1 << 14), tail),
    );
    let share = hvx::vuh_vsub_vuhvuh_sat(hvx::vhf_equals_vh(share), Vector::splat_h(14 << 10));
    lanes::half_mul(x, share)
}

#[cfg(test)]
mod tests {
    use half::f16;
    use heterovdiff_reference::ops;
    use hvx_hmx_sys::model::Settings;

    use super::*;

    #[test]
    fn every_finite_input_is_within_the_bound() {
        for settings in Settings::roundings() {
            for first in (0..0x7C00).chain(0x8000..0xFC00).step_by(64) {
                let inputs: [u16; 64] = core::array::from_fn(|lane| first + lane as u16);
                let outputs = settings.apply(|| gelu(Vector::from_lanes(inputs)));
                for (&bits, found) in inputs.iter().zip(outputs.lanes::<f16>()) {
                    let x = f16::from_bits(bits).to_f64();
                    let expected = ops::gelu(x);
                    let allowed = 0.001 * expected.abs() + 0.0002 * x.abs().min(4.0) + 1e-7;
                    assert!(
                        (found.to_f64() - expected).abs() <= allowed,
                        "{settings:?}: {x} gave {found}"
                    );
                }
            }
        }
    }
}
