//! exp2 against FP64, on all 65,536 inputs.

use half::f16;
use heterovdiff_reference::bounds;
use hexagon_ops::exp2::{VTCM_BYTES, exp2};

use crate::fixture::Fixture;

/// Every FP16 input with its result, from the negative NaNs up to the positive ones.
fn table(fixture: &Fixture) -> Vec<(f16, f16)> {
    let mut input: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    input.sort_by(f16::total_cmp);
    let mut output = vec![f16::NAN; input.len()];
    fixture.succeeds(|npu| exp2(npu, input[..].into(), (&mut output[..]).into()));
    input.into_iter().zip(output).collect()
}

#[test]
fn exp2_is_within_its_bound_and_exact_at_whole_numbers() {
    let mut worst: f64 = 0.0;
    for (x, found) in table(&Fixture::with_vtcm(VTCM_BYTES)) {
        let x = x.to_f64();
        if (-14.0..16.0).contains(&x) {
            let error = (found.to_f64() / x.exp2() - 1.0).abs();
            let bound = if x.fract() == 0.0 { 0.0 } else { bounds::EXP2 };
            assert!(error <= bound, "2^{x} gave {found}");
            worst = worst.max(error);
        }
    }
    println!("largest relative error {worst:.5}");
}

#[test]
fn exp2_rises_from_zero_and_is_never_nan() {
    let table = table(&Fixture::default());
    assert!(table.is_sorted_by_key(|(_, found)| found.to_bits()));
    for (x, found) in table {
        assert!(found.is_finite() && found.is_sign_positive(), "2^{x}");
        if x.to_f32() <= -15.0 {
            assert_eq!(found, f16::ZERO, "2^{x}");
        } else if x.to_f32() >= 16.0 {
            assert_eq!(found.to_f32(), 65_184.0, "2^{x}");
        }
    }
}

#[test]
fn exp2_does_not_depend_on_rounding() {
    let bits = |fixture| Vec::from_iter(table(&fixture).iter().map(|(_, y)| y.to_bits()));
    let expected = bits(Fixture::default());
    for fixture in Fixture::each_rounding() {
        assert!(bits(fixture) == expected, "{fixture:?}");
    }
}
