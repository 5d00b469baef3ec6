//! Two to a power, in FP16.
//!
//! The bits of a positive FP16 number, read as a fixed-point number with 10 fraction bits, are
//! nearly its logarithm plus 15. So `2^x` has nearly the bits `(x + 15) * 1024`, and a cubic in the
//! fraction `f` takes off the difference between `1 + f` and `2^f`:
//!
//! ```text
//! bits = 1024 * (x + 15) - f * (1 - f) * (316 + 81 * f)
//! ```
//!
//! All of it is 16-bit integer arithmetic, so every Hexagon gives the same bits.

use half::f16;
use hvx_hmx_sys::{Vector, hot, hvx};

use crate::{Error, Grid, GridMut, Npu, Operation, map};

pub(crate) const FRACTION_BITS: i32 = 10;
/// The exponent bias of FP16.
pub(crate) const HALF_BIAS: u16 = 15;

/// The cubic's constant and slope. They are the pair with the least error after truncation.
const BEND: [u16; 2] = [316, 81];

/// The least VTCM that [`exp2`] needs.
pub const VTCM_BYTES: usize = map::elementwise_vtcm_bytes::<f16, f16>();

/// Writes two to the power of each value of `input` into the same place of `output`.
///
/// | | |
/// |---|---|
/// | Layout | Row-major with any stride. A slice converts to a matrix of one row |
/// | Alignment | That of `f16` |
/// | Scratch | None, and [`VTCM_BYTES`] of VTCM |
/// | Error | At most 0.2% from -14 up to 16, and none at whole numbers |
///
/// The result never decreases as the input grows. It falls to zero at -15, and stays at 65,184 from
/// 16 on. It is never NaN: a NaN counts as the infinity of its sign.
///
/// # Errors
/// If the sizes differ or VTCM is short.
pub fn exp2(
    npu: &mut Npu<'_>,
    input: Grid<'_, f16>,
    output: GridMut<'_, f16>,
) -> Result<(), Error> {
    map::elementwise(npu, Operation::Exp2, input, output, exp2_row)
}

#[inline(never)]
pub(crate) fn exp2_row(from: &[Vector], to: &mut [Vector]) {
    for (&from, to) in hot!(64, from.iter().zip(to)) {
        *to = exp2_vector(from);
    }
}

/// [`exp2`] on 64 values.
#[inline(always)]
pub(crate) fn exp2_vector(x: Vector) -> Vector {
    const MINUS_15: u16 = 0xCB80;
    const UNDER_16: u16 = 0x4BFF;
    // Negative numbers order as unsigned integers, and positive ones as signed. NaNs come last.
    let x = hvx::vh_vmin_vhvh(
        hvx::vuh_vmin_vuhvuh(x, Vector::splat_h(MINUS_15)),
        Vector::splat_h(UNDER_16),
    );
    exp2_fixed(hvx::vh_vadd_vhvh(
        to_fixed(x),
        Vector::splat_h(HALF_BIAS << FRACTION_BITS),
    ))
}

/// FP16 values of a size below 32, times 1,024 and truncated.
#[inline(always)]
pub(crate) fn to_fixed(x: Vector) -> Vector {
    // Zeros and subnormals turn into other numbers below one, which truncate to zero all the same.
    let times_1024 = Vector::splat_h((FRACTION_BITS as u16) << FRACTION_BITS);
    hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(x, times_1024))
}

/// `2^(fixed / 1024 - 15)` in FP16, and zero for zero.
#[inline(always)]
pub(crate) fn exp2_fixed(fixed: Vector) -> Vector {
    let [constant, slope] = BEND.map(Vector::splat_h);
    // A product, because conversions and float sums keep the one shifter busy.
    let fraction = hvx::vh_vmpyi_vhrb(fixed, i32::from_ne_bytes([1 << (16 - FRACTION_BITS); 4]));
    let arch = hvx::vuh_vmpy_vuhvuh_rs16(fraction, hvx::v_vnot_v(fraction));
    let height = hvx::vh_vadd_vhvh(constant, hvx::vuh_vmpy_vuhvuh_rs16(fraction, slope));
    hvx::vh_vsub_vhvh(fixed, hvx::vuh_vmpy_vuhvuh_rs16(arch, height))
}
