//! Integer instructions are compared with QEMU's by `heterovdiff selftest`.

use half::f16;
use hvx_hmx_sys::model::{Qfloat, Settings};
use hvx_hmx_sys::{Qf32Pair, Vector, check, hvx};

use crate::property;

fn hf(vector: Vector) -> f16 {
    vector.lanes()[0]
}

fn sf(vector: Vector) -> f32 {
    vector.lanes()[0]
}

/// A normal number whose products stay normal in FP16.
fn moderate(bits: u16) -> f16 {
    f16::from_bits((bits & 0x9FFF) + 0x2C00)
}

#[test]
fn the_fast_and_portable_forms_agree() {
    for settings in Settings::roundings() {
        for instruction in check::instructions() {
            let mismatches = settings.apply(|| instruction.mismatches(20));
            assert_eq!(mismatches, 0, "{}", instruction.name());
        }
    }
}

#[test]
fn one_qf16_operation_rounds_as_ieee_does() {
    property(
        (|a, b| {
            let (a, b) = (moderate(a), moderate(b));
            let (u, v) = (Vector::splat_h(a.to_bits()), Vector::splat_h(b.to_bits()));
            let result = |qfloat| hf(hvx::vhf_equals_vqf16(qfloat));
            result(hvx::vqf16_vadd_vhfvhf(u, v)) == a + b
                && result(hvx::vqf16_vsub_vhfvhf(u, v)) == a - b
                && result(hvx::vqf16_vmpy_vhfvhf(u, v)) == a * b
        }) as fn(u16, u16) -> bool,
    );
}

#[test]
fn one_qf32_operation_is_within_a_unit_of_its_operands() {
    property(
        (|a, b| {
            let [a, b] = [a, b].map(|bits: u32| f32::from_bits((bits & 0x9FFF_FFFF) + 0x3000_0000));
            let (u, v) = (Vector::splat_sf(a), Vector::splat_sf(b));
            Settings::roundings().into_iter().all(|settings| {
                let [sum, product] = settings.apply(|| {
                    [hvx::vqf32_vadd_vsfvsf(u, v), hvx::vqf32_vmpy_vsfvsf(u, v)]
                        .map(|qfloat| sf(hvx::vsf_equals_vqf32(qfloat)))
                });
                let is_odd = settings.qfloat == Qfloat::Odd;
                let unit = if is_odd { f32::EPSILON } else { 0.0 };
                (sum - (a + b)).abs() <= unit * (a.abs() + b.abs())
                    && (product - a * b).abs() <= unit * (a * b).abs()
            })
        }) as fn(u32, u32) -> bool,
    );
}

#[test]
fn a_product_of_a_cancelled_difference_loses_bits() {
    let [close, one, third] = [1.0 + 4.0 / 1024.0, 1.0, 4.0 / 3.0].map(Vector::splat_hf);
    let difference = hvx::vqf16_vsub_vhfvhf(close, one);
    let direct = hvx::vqf16_vmpy_vqf16vhf(difference, third);
    let normalised = hvx::vqf16_vmpy_vhfvhf(hvx::vhf_equals_vqf16(difference), third);
    assert_eq!(hf(hvx::vhf_equals_vqf16(direct)).to_f32(), 5.0 / 1024.0);
    let exact = f16::from_f32(16.0 / 3.0 / 1024.0);
    assert_eq!(hf(hvx::vhf_equals_vqf16(normalised)), exact);

    let [close, one, third] = [1.0 + 4.0 * f32::EPSILON, 1.0, 4.0 / 3.0].map(Vector::splat_sf);
    let third = hvx::vqf32_vadd_vsfvsf(third, Vector::zero());
    let direct = hvx::vqf32_vmpy_vqf32vqf32(hvx::vqf32_vsub_vsfvsf(close, one), third);
    assert_eq!(sf(hvx::vsf_equals_vqf32(direct)), 5.0 * f32::EPSILON);
}

#[test]
fn qf16_underflows_to_zero_and_overflows_to_infinity() {
    let square = |value| {
        let value = Vector::splat_hf(value);
        hf(hvx::vhf_equals_vqf16(hvx::vqf16_vmpy_vhfvhf(value, value)))
    };
    assert_eq!(square(1.0 / 256.0), f16::ZERO);
    assert_eq!(square(512.0), f16::INFINITY);
}

#[test]
fn before_v79_even_an_exact_result_ends_in_an_odd_bit() {
    let mut settings = Settings::DEFAULT;
    settings.qfloat = Qfloat::Odd;
    let sum = settings.apply(|| hvx::vqf16_vadd_vhfvhf(Vector::splat_hf(1.5), Vector::zero()));
    assert_eq!(hf(hvx::vhf_equals_vqf16(sum)).to_bits().abs_diff(0x3E00), 1);
}

#[test]
fn widening_separates_even_and_odd_lanes_and_narrowing_interleaves_them() {
    let numbers = Vector::from_lanes::<f16, 64>(std::array::from_fn(|i| f16::from(i as u8)));
    let wide = hvx::wqf32_vmpy_vhfvhf(numbers, Vector::splat_hf(1.0));
    let [even, odd] = [wide.lo(), wide.hi()].map(hvx::vsf_equals_vqf32);
    assert_eq!(even.lanes::<f32>()[..3], [0.0, 2.0, 4.0]);
    assert_eq!(odd.lanes::<f32>()[..3], [1.0, 3.0, 5.0]);
    let narrow = hvx::vhf_equals_wqf32(Qf32Pair::new(wide.lo(), wide.hi()));
    assert_eq!(narrow, numbers);
}

#[test]
fn conversion_to_an_integer_truncates_and_saturates() {
    let whole = |value| hvx::vh_equals_vhf(Vector::splat_hf(value)).lanes::<i16>()[0];
    assert_eq!([2.75, -2.75].map(whole), [2, -2]);
    assert_eq!([6e4, f32::NEG_INFINITY].map(whole), [i16::MAX, i16::MIN]);
    let wide = hvx::vw_equals_vsf(Vector::splat_sf(-3e9));
    assert_eq!(wide.lanes::<i32>()[0], i32::MIN);
}

#[test]
fn floats_are_ordered_by_value() {
    property(
        (|a, b| {
            let (a, b) = (moderate(a), moderate(b));
            let (u, v) = (Vector::splat_h(a.to_bits()), Vector::splat_h(b.to_bits()));
            hf(hvx::vhf_vmax_vhfvhf(u, v)) == a.max(b)
                && hf(hvx::vhf_vmin_vhfvhf(u, v)) == a.min(b)
                && hf(hvx::v_vmux_qvv(hvx::q_vcmp_gt_vhfvhf(u, v), u, v)) == a.max(b)
        }) as fn(u16, u16) -> bool,
    );
}
