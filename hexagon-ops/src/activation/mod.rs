//! Activation functions on FP16 values.
//!
//! GELU and SiLU are `x * g(x)`, where `g` rises from 0 to 1 and `g(-x) = 1 - g(x)`. So each needs
//! only its *tail* `g(-|x|)`, which a fixed-point polynomial gives. There are three stages:
//! [`fixed_magnitude`], the polynomial, and [`gate`]. Only the last product is floating-point
//! arithmetic. Scaling by a power of two is an integer sum on FP16's exponent field.

mod gelu;
pub(crate) mod silu;

use heterovdiff_layout::program::Activation;
use hvx_hmx_sys::{Vector, hot, hvx};

use crate::exp2::{FRACTION_BITS, HALF_BIAS};
use crate::fault::Fault;
use crate::lanes;

/// Applies `function` in place. Four vectors at a time hide the latency of a polynomial's chain.
pub(crate) fn activate(function: Activation, values: &mut [[Vector; 4]]) {
    match function {
        Activation::Gelu => gelu::activate(&gelu::ERF, values),
        Activation::GeluTanh => gelu::activate(&gelu::TANH, values),
        Activation::Silu => silu::activate(values),
        Activation::Relu => relu(values),
        _ => unreachable!("an activation function has no kernel"),
    }
}

/// Either GELU, faster, for values that come from 8-bit activations. It also looks for saturation.
pub(crate) fn coarse_gelu(function: Activation, values: &mut [[Vector; 8]], fault: &Fault) {
    match function {
        Activation::Gelu => gelu::activate_coarsely(&gelu::ERF_ROOT, values, fault),
        _ => gelu::activate_coarsely(&gelu::TANH_ROOT, values, fault),
    }
}

/// The second half of a gated form.
#[inline(never)]
pub(crate) fn multiply(values: &mut [[Vector; 4]], factors: &[[Vector; 4]]) {
    for (four, factors) in hot!(256, values.iter_mut().zip(factors)) {
        let product = |at: usize| lanes::half_mul(four[at], factors[at]);
        *four = [product(0), product(1), product(2), product(3)];
    }
}

#[inline(never)]
fn relu(values: &mut [[Vector; 4]]) {
    // As integers, negative numbers are below zero too.
    let clamp = |x| hvx::vh_vmax_vhvh(x, Vector::zero());
    for four in hot!(256, values) {
        let [a, b, c, d] = *four;
        *four = [clamp(a), clamp(b), clamp(c), clamp(d)];
    }
}

/// `|x| / 2^range` in units of 2^-15. From `2^range` on, it stays just under 1.
#[inline(always)]
fn fixed_magnitude(x: Vector, range: u16) -> Vector {
    let just_under = Vector::splat_h(((HALF_BIAS + range) << FRACTION_BITS) - 1);
    let size = hvx::vh_vmin_vhvh(lanes::half_magnitudes(x), just_under);
    // Adding `n` to the exponent field multiplies by 2^n.
    let gain = Vector::splat_h((15 - range) << FRACTION_BITS);
    hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(size, gain))
}

#[inline(always)]
fn constant(value: i16) -> Vector {
    Vector::splat_h(value.cast_unsigned())
}

/// `x * g(x)`. `tail` is `g(-|x|)` in units of 2^-14, so that 1 fits.
#[inline(always)]
fn gate(x: Vector, tail: Vector) -> Vector {
    let negative = hvx::q_vcmp_gt_vhvh(Vector::zero(), x);
    let share = hvx::v_vmux_qvv(negative, tail, hvx::vh_vsub_vhvh(constant(1 << 14), tail));
    // Taking 14 from the exponent field divides by 2^14, and saturation keeps a zero.
    let share = hvx::vuh_vsub_vuhvuh_sat(hvx::vhf_equals_vh(share), constant(14 << FRACTION_BITS));
    lanes::half_mul(x, share)
}

#[cfg(test)]
mod tests {
    use half::f16;
    use heterovdiff_reference::ops;
    use hvx_hmx_sys::model::Settings;

    use super::*;

    fn check_every_input(function: Activation, exact: fn(f64) -> f64) {
        for settings in Settings::roundings() {
            for first in (0..0x7C00).chain(0x8000..0xFC00).step_by(256) {
                let inputs: [u16; 256] = core::array::from_fn(|lane| first + lane as u16);
                let mut values = [bytemuck::cast(inputs)];
                settings.apply(|| activate(function, &mut values));
                for (&bits, found) in inputs.iter().zip(bytemuck::cast_slice::<_, f16>(&values)) {
                    let x = f16::from_bits(bits).to_f64();
                    let allowed = 0.001 * exact(x).abs() + 0.0002 * x.abs().min(4.0) + 1e-7;
                    assert!(
                        (found.to_f64() - exact(x)).abs() <= allowed,
                        "{function:?}, {settings:?}: {x} gave {found}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_coarse_gelu_of_every_finite_input_is_within_its_bound() {
        let forms = [
            (Activation::Gelu, ops::gelu_erf as fn(f64) -> f64),
            (Activation::GeluTanh, ops::gelu),
        ];
        for (function, exact) in forms {
            for first in (0..0x7C00).chain(0x8000..0xFC00).step_by(512) {
                let inputs: [u16; 512] = core::array::from_fn(|lane| first + lane as u16);
                let mut values = [bytemuck::cast(inputs)];
                coarse_gelu(function, &mut values, &Fault::default());
                for (&bits, found) in inputs.iter().zip(bytemuck::cast_slice::<_, f16>(&values)) {
                    let x = f16::from_bits(bits).to_f64();
                    let allowed = 0.001 * (exact(x).abs() + x.abs().min(1.0)) + 1e-7;
                    let error = (found.to_f64() - exact(x)).abs();
                    assert!(error <= allowed, "{function:?}: {x} gave {found}");
                }
            }
        }
    }

    #[test]
    fn every_finite_input_is_within_the_bound() {
        check_every_input(Activation::Gelu, ops::gelu_erf);
        check_every_input(Activation::GeluTanh, ops::gelu);
        check_every_input(Activation::Relu, |x| x.max(0.0));
    }
}
