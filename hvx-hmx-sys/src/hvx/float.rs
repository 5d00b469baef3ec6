//! What QEMU cannot run: floating point, and the integer instructions that came with V69.
//!
//! V79 has no IEEE arithmetic, so sums and products give qfloats, which only a conversion ends.

use crate::model::fp16::{from_f32, to_f32};
use crate::model::lanes::{Int, build, compare, map, zip};
use crate::model::qfloat::{self, Hf, Sf};
use crate::{Pred, Qf16, Qf32, Qf32Pair, Vector};

/// Maps the bits of a float to an integer of the same order, with -0 below +0.
macro_rules! rank {
    ($bits:expr, $int:ty) => {
        $bits ^ (($bits >> (<$int>::BITS - 1)) & <$int>::MAX)
    };
}

#[inline(always)]
fn greater_hf(a: i16, b: i16) -> bool {
    rank!(a, i16) > rank!(b, i16)
}

#[inline(always)]
fn greater_sf(a: i32, b: i32) -> bool {
    rank!(a, i32) > rank!(b, i32)
}

/// Saturates, a NaN by its sign. Unlike `as`, this vectorises.
#[inline(always)]
fn truncate(value: f32) -> i32 {
    let fits = value.abs() < 2_147_483_648.0;
    // SAFETY: the operand is finite and within range.
    let whole = unsafe { if fits { value } else { 0.0 }.to_int_unchecked() };
    if fits {
        whole
    } else {
        i32::MAX ^ (value.to_bits().cast_signed() >> 31)
    }
}

instructions! { unemulated:
    vqf16_vadd_vhfvhf(u: Vector, v: Vector) -> Qf16 = qfloat::add_16(Hf(u), Hf(v), 1.0);
    vqf16_vadd_vqf16vhf(u: Qf16, v: Vector) -> Qf16 = qfloat::add_16(u, Hf(v), 1.0);
    vqf16_vadd_vqf16vqf16(u: Qf16, v: Qf16) -> Qf16 = qfloat::add_16(u, v, 1.0);
    vqf16_vsub_vhfvhf(u: Vector, v: Vector) -> Qf16 = qfloat::add_16(Hf(u), Hf(v), -1.0);
    vqf16_vsub_vqf16vhf(u: Qf16, v: Vector) -> Qf16 = qfloat::add_16(u, Hf(v), -1.0);
    vqf16_vsub_vqf16vqf16(u: Qf16, v: Qf16) -> Qf16 = qfloat::add_16(u, v, -1.0);
    vqf16_vmpy_vhfvhf(u: Vector, v: Vector) -> Qf16 = qfloat::multiply_16(Hf(u), Hf(v));
    vqf16_vmpy_vqf16vhf(u: Qf16, v: Vector) -> Qf16 = qfloat::multiply_16(u, Hf(v));
    vqf16_vmpy_vqf16vqf16(u: Qf16, v: Qf16) -> Qf16 = qfloat::multiply_16(u, v);

    vqf32_vadd_vsfvsf(u: Vector, v: Vector) -> Qf32 = qfloat::add_32(Sf(u), Sf(v), 1.0);
    vqf32_vadd_vqf32vsf(u: Qf32, v: Vector) -> Qf32 = qfloat::add_32(u, Sf(v), 1.0);
    vqf32_vadd_vqf32vqf32(u: Qf32, v: Qf32) -> Qf32 = qfloat::add_32(u, v, 1.0);
    vqf32_vsub_vsfvsf(u: Vector, v: Vector) -> Qf32 = qfloat::add_32(Sf(u), Sf(v), -1.0);
    vqf32_vsub_vqf32vsf(u: Qf32, v: Vector) -> Qf32 = qfloat::add_32(u, Sf(v), -1.0);
    vqf32_vsub_vqf32vqf32(u: Qf32, v: Qf32) -> Qf32 = qfloat::add_32(u, v, -1.0);
    vqf32_vmpy_vsfvsf(u: Vector, v: Vector) -> Qf32 = qfloat::multiply_32(Sf(u), Sf(v));
    vqf32_vmpy_vqf32vqf32(u: Qf32, v: Qf32) -> Qf32 = qfloat::multiply_32(u, v);

    /// Even lanes go to `lo`, odd lanes to `hi`.
    wqf32_vmpy_vhfvhf(u: Vector, v: Vector) -> Qf32Pair = qfloat::multiply_wide(Hf(u), Hf(v));
    wqf32_vmpy_vqf16vhf(u: Qf16, v: Vector) -> Qf32Pair = qfloat::multiply_wide(u, Hf(v));
    wqf32_vmpy_vqf16vqf16(u: Qf16, v: Qf16) -> Qf32Pair = qfloat::multiply_wide(u, v);

    vhf_equals_vqf16(u: Qf16) -> Vector = u.to_hf();
    vsf_equals_vqf32(u: Qf32) -> Vector = u.to_sf();
    /// `lo` gives the even lanes, `hi` the odd ones.
    vhf_equals_wqf32(u: Qf32Pair) -> Vector = u.to_hf();
    /// Truncates and saturates.
    vh_equals_vhf(u: Vector) -> Vector = {
        let values = to_f32(&u);
        build(|i| i16::saturate(truncate(values[i])))
    };
    vhf_equals_vh(u: Vector) -> Vector =
        from_f32(&bytemuck::cast::<_, [i16; 64]>(u).map(f32::from));
    /// Truncates and saturates.
    vw_equals_vsf(u: Vector) -> Vector = map(u, truncate);
    vsf_equals_vw(u: Vector) -> Vector = map(u, |a: i32| a as f32);

    vhf_vmax_vhfvhf(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a, b| if greater_hf(a, b) { a } else { b });
    vhf_vmin_vhfvhf(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a, b| if greater_hf(a, b) { b } else { a });
    vsf_vmax_vsfvsf(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a, b| if greater_sf(a, b) { a } else { b });
    vsf_vmin_vsfvsf(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a, b| if greater_sf(a, b) { b } else { a });
    q_vcmp_gt_vhfvhf(u: Vector, v: Vector) -> Pred = compare(u, v, greater_hf);
    q_vcmp_gt_vsfvsf(u: Vector, v: Vector) -> Pred = compare(u, v, greater_sf);

    /// The high half of the unsigned product.
    vuh_vmpy_vuhvuh_rs16(u: Vector, v: Vector) -> Vector =
        zip(u, v, |a: u16, b: u16| ((u32::from(a) * u32::from(b)) >> 16) as u16);
}
