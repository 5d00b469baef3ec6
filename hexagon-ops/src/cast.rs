//! FP32 to FP16, exactly as IEEE 754 rounds.
//!
//! It uses only integer instructions, so it gives the same bits on every Hexagon. The faster
//! [`convert::to_tiles`](crate::convert::to_tiles) leaves the rounding to the float unit.
//!
//! Each magnitude becomes an integer whose upper bits are the FP16 result. That is rounded by a sum
//! and a shift, and a carry out of the significand raises the exponent, as it should.

use half::f16;
use hvx_hmx_sys::{Vector, hot, hvx};

use crate::{Error, Grid, GridMut, Npu, Operation, lanes, map};

/// The least VTCM that [`to_half`] needs.
pub const VTCM_BYTES: usize = map::elementwise_vtcm_bytes::<f32, f16>();

/// Rounds each value of `input` into the same place of `output`.
///
/// | | |
/// |---|---|
/// | Layout | Row-major with any stride. A slice converts to a matrix of one row |
/// | Alignment | That of the element type |
/// | Scratch | None, and [`VTCM_BYTES`] of VTCM |
/// | Error | None: to nearest, ties to even, with subnormals and infinities. A NaN becomes `0x7E00` with its sign |
///
/// # Errors
/// If the sizes differ or VTCM is short.
pub fn to_half(
    npu: &mut Npu<'_>,
    input: Grid<'_, f32>,
    output: GridMut<'_, f16>,
) -> Result<(), Error> {
    map::elementwise(npu, Operation::Cast, input, output, cast_row)
}

#[inline(never)]
pub(crate) fn cast_row(from: &[Vector], to: &mut [Vector]) {
    for (words, halves) in hot!(64, from.chunks(2).zip(to)) {
        *halves = hvx::vh_vpacke_vwvw(round(words[words.len() - 1]), round(words[0]));
    }
}

/// The FP16 bits of each word, in its low half.
#[inline(always)]
fn round(values: Vector) -> Vector {
    /// The FP32 exponent field of FP16's least normal number.
    const LEAST_NORMAL: u32 = 113;
    let constant = Vector::splat_w;
    let magnitude = lanes::magnitudes(values);
    let exponent = hvx::vw_vmin_vwvw(hvx::vuw_vlsr_vuwr(magnitude, 23), constant(LEAST_NORMAL));
    // Rebiases a normal result. Of a subnormal one it leaves the significand, with its leading one.
    let rebias = hvx::vw_vasl_vwr(hvx::vw_vsub_vwvw(exponent, constant(1)), 23);
    let bits = hvx::vw_vsub_vwvw(magnitude, rebias);
    // FP32 has 13 more fraction bits, and a subnormal result drops others. 25 leave only zero.
    let dropped = hvx::vw_vsub_vwvw(constant(LEAST_NORMAL + 13), exponent);
    let dropped = hvx::vw_vmin_vwvw(dropped, constant(25));
    // Adding just under half of the last kept bit, and 1 if that bit is set, rounds ties to even.
    let kept = hvx::vw_vsub_vwvw(constant(32), dropped);
    let under_half = hvx::vw_vlsr_vwvw(constant(0x7FFF_FFFF), kept);
    let odd = hvx::v_vand_vv(hvx::vw_vlsr_vwvw(bits, dropped), constant(1));
    let sum = hvx::vw_vadd_vwvw(hvx::vw_vadd_vwvw(bits, under_half), odd);
    let rounded = hvx::vw_vlsr_vwvw(sum, dropped);
    // Whatever is too large becomes infinity, 0x7C00, and a NaN also gets the quiet bit.
    let nan = hvx::vw_vasr_vwr(hvx::vw_vsub_vwvw(constant(0x7F80_0000), magnitude), 31);
    let quiet = hvx::v_vand_vv(nan, constant(0x0200));
    let sign = hvx::v_vand_vv(hvx::vuw_vlsr_vuwr(values, 16), constant(0x8000));
    let capped = hvx::vw_vmin_vwvw(rounded, constant(0x7C00));
    hvx::v_vor_vv(hvx::v_vor_vv(capped, quiet), sign)
}
