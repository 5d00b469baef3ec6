//! Activation functions on FP16 values.
//!
//! GELU and SiLU are `x * g(x)`, where `g` rises from 0 to 1 and `g(-x) = 1 - g(x)`. So each needs
//! only its *tail* `g(-|x|)`, which a fixed-point polynomial gives.

mod gelu;
pub(crate) mod silu;

use heterovdiff_layout::program::Activation;
use hvx_hmx_sys::{Vector, hot, hvx};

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
        *four = [
            clamp(four[0]),
            clamp(four[1]),
            clamp(four[2]),
            clamp(four[3]),
        ];
    }
}

/// `x * g(x)`. `tail` is `g(-|x|)` in units of 2^-14, so that 1 fits.
#[inline(always)]
fn gate(x: Vector, tail: Vector) -> Vector {
    let negative = hvx::q_vcmp_gt_vhvh(Vector::zero(), x);
    let share = hvx::v_vmux_qvv(
        negative,
        tail,
        hvx::vh_vsub_vhvh(Vector::splat_h(1 << 14), tail),
    );
    // Taking 14 from the exponent field divides by 2^14, and saturation keeps a zero.
    let share = hvx::vuh_vsub_vuhvuh_sat(hvx::vhf_equals_vh(share), Vector::splat_h(14 << 10));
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
    fn every_finite_input_is_within_the_bound() {
        check_every_input(Activation::Gelu, ops::gelu_erf);
        check_every_input(Activation::GeluTanh, ops::gelu);
        check_every_input(Activation::Relu, |x| x.max(0.0));
    }
}
