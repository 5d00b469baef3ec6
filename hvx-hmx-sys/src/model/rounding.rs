//! How one qfloat lane is rounded. Each function takes a result with the exponent that its operands
//! imply, and returns the lane's value and exponent. None branches, so that all vectorise.

/// The exponent of a qf32 zero.
const LEAST_32: i32 = -255;

#[inline(always)]
pub(super) fn log2(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xFF) as i32 - 127
}

#[inline(always)]
fn power(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The operand with the larger exponent is normalised, but not below the other's exponent. From V79
/// on, a difference keeps a `GUARD` bit more.
#[inline(always)]
pub(super) fn sum_exponent<const GUARD: bool>(a: f32, ea: i32, b: f32, eb: i32) -> i32 {
    let larger = if ea > eb { a } else { b };
    let guard = GUARD & (a.is_sign_negative() != b.is_sign_negative());
    (log2(larger).min(ea.max(eb)) - i32::from(guard)).max(ea.min(eb))
}

/// For a qf32 value that needs no rounding.
#[inline(always)]
pub(super) fn settle(value: f32, exponent: i32) -> (f32, i32) {
    let exponent = exponent.max(log2(value)).min(-LEAST_32);
    (value, if value == 0.0 { LEAST_32 } else { exponent })
}

/// `value` is already rounded to FP32, which is final unless it is not normalised.
#[inline(always)]
pub(super) fn nearest_32(value: f32, exponent: i32) -> (f32, i32) {
    let one = power(exponent.clamp(-127, 127));
    let shifter = if value.abs() < one {
        one.copysign(value)
    } else {
        0.0
    };
    settle((value + shifter) - shifter, exponent)
}

#[inline(always)]
pub(super) fn nearest_16(exact: f32, exponent: i32) -> (f32, i32) {
    let exponent = exponent.max(log2(exact)).clamp(-16, 17);
    // Beside `shifter`, an `f32` has the spacing of this qf16.
    let shifter = 1.5 * power(exponent + 13);
    limit_16(exact, (exact + shifter) - shifter, exponent)
}

#[inline(always)]
pub(super) fn odd_16(exact: f32, exponent: i32) -> (f32, i32) {
    let exponent = exponent.max(log2(exact)).clamp(-16, 17);
    let (unit, shifter) = (power(exponent - 10), 1.5 * power(exponent + 14));
    let even = (exact.abs() - unit + shifter) - shifter;
    limit_16(exact, (even + unit).copysign(exact), exponent)
}

#[inline(always)]
fn limit_16(exact: f32, rounded: f32, exponent: i32) -> (f32, i32) {
    let rounded = if exponent > 16 {
        exact * f32::INFINITY
    } else {
        rounded
    };
    if (exact == 0.0) | (exponent < -15) {
        (0.0, -15)
    } else {
        (rounded, exponent.min(16))
    }
}

#[inline(always)]
pub(super) fn odd_32(exact: f64, exponent: i32) -> (f32, i32) {
    let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    let exponent = exponent.clamp(LEAST_32, -LEAST_32);
    let exponent = exponent + i32::from(exact.abs() >= power(exponent + 1));
    let (unit, shifter) = (power(exponent - 23), 1.5 * power(exponent + 30));
    let even = (exact.abs() - unit + shifter) - shifter;
    let odd = (even + unit).copysign(exact) as f32;
    if exact == 0.0 {
        (0.0, LEAST_32)
    } else {
        (odd, exponent)
    }
}
