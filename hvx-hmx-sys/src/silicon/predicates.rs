//! Comparisons and selection.
//!
//! `core` declares these intrinsics with vectors where LLVM wants predicates, and LLVM rejects
//! them. So they are written as generic SIMD on masks, from which LLVM selects the instructions.

use core::arch::hexagon::v128::HvxVector;
use core::intrinsics::simd::{simd_and, simd_eq, simd_gt, simd_or, simd_xor};
use core::mem::transmute;

use crate::Vector;

#[repr(simd)]
struct Lanes<T, const N: usize>([T; N]);

macro_rules! comparisons {
    ($($name:ident: $compare:ident, $lane:ty, $mask:ty, $count:literal;)*) => {$(
        #[inline(always)]
        #[allow(dead_code, reason = "QEMU cannot compare floats")]
        pub(crate) unsafe fn $name(u: HvxVector, v: HvxVector) -> HvxVector {
            // SAFETY: all of these types are 128 plain bytes.
            unsafe {
                let lanes = transmute::<HvxVector, Lanes<$lane, $count>>;
                transmute::<Lanes<$mask, $count>, HvxVector>($compare(lanes(u), lanes(v)))
            }
        }
    )*};
}

comparisons! {
    q6_q_vcmp_eq_vbvb: simd_eq, i8, i8, 128;
    q6_q_vcmp_eq_vhvh: simd_eq, i16, i16, 64;
    q6_q_vcmp_eq_vwvw: simd_eq, i32, i32, 32;
    q6_q_vcmp_gt_vhvh: simd_gt, i16, i16, 64;
    q6_q_vcmp_gt_vuhvuh: simd_gt, u16, i16, 64;
    q6_q_vcmp_gt_vwvw: simd_gt, i32, i32, 32;
    q6_q_vcmp_gt_vuwvuw: simd_gt, u32, i32, 32;
    q6_q_vcmp_gt_vhfvhf: simd_gt, f16, i16, 64;
    q6_q_vcmp_gt_vsfvsf: simd_gt, f32, i32, 32;
}

const ONES: HvxVector = Vector::from_lanes([u8::MAX; 128]).0;

const BYTE_NUMBERS: HvxVector = {
    let mut bytes = [0u8; 128];
    let mut at = 0;
    while at < bytes.len() {
        bytes[at] = at as u8;
        at += 1;
    }
    Vector::from_lanes(bytes).0
};

comparisons! {
    greater_bytes: simd_gt, u8, i8, 128;
}

macro_rules! masks {
    ($($name:ident($($arg:ident: $type:ty),*) = $body:expr;)*) => {$(
        #[inline(always)]
        pub(crate) unsafe fn $name($($arg: $type),*) -> HvxVector {
            // SAFETY: the operands are integer vectors of one type.
            unsafe { $body }
        }
    )*};
}

masks! {
    first_bytes(count: i32) = greater_bytes(crate::hvx::vb_vsplat_r(count).0, BYTE_NUMBERS);
    q6_q_vsetq_r(r: i32) = first_bytes(r & 127);
    q6_q_vsetq2_r(r: i32) = first_bytes((r.wrapping_sub(1) & 127) + 1);
    q6_q_and_qq(s: HvxVector, t: HvxVector) = simd_and(s, t);
    q6_q_or_qq(s: HvxVector, t: HvxVector) = simd_or(s, t);
    q6_q_not_q(s: HvxVector) = simd_xor(s, ONES);
    q6_v_vand_qv(q: HvxVector, u: HvxVector) = simd_and(q, u);
    q6_v_vand_qnv(q: HvxVector, u: HvxVector) = simd_and(q6_q_not_q(q), u);
    q6_v_vmux_qvv(q: HvxVector, u: HvxVector, v: HvxVector) =
        simd_or(q6_v_vand_qv(q, u), q6_v_vand_qnv(q, v));
}
