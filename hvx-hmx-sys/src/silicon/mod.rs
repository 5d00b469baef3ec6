//! The real instructions.

use core::arch::hexagon::v128::{self, HvxVector, HvxVectorPair};

use crate::{Pair, Pred, Vector};

mod predicates;
#[cfg(not(feature = "qemu"))]
pub(crate) mod qfloat;

/// `core`'s intrinsics, and those that it lacks or gets wrong.
pub(crate) mod intrinsics {
    pub(crate) use core::arch::hexagon::v128::*;

    #[allow(unused_imports, reason = "QEMU cannot compare floats")]
    pub(crate) use super::predicates::{
        q6_q_and_qq, q6_q_not_q, q6_q_or_qq, q6_q_vcmp_eq_vbvb, q6_q_vcmp_eq_vhvh,
        q6_q_vcmp_eq_vwvw, q6_q_vcmp_gt_vhfvhf, q6_q_vcmp_gt_vhvh, q6_q_vcmp_gt_vsfvsf,
        q6_q_vcmp_gt_vuhvuh, q6_q_vcmp_gt_vuwvuw, q6_q_vcmp_gt_vwvw, q6_q_vsetq_r, q6_q_vsetq2_r,
        q6_v_vand_qnv, q6_v_vand_qv, q6_v_vmux_qvv,
    };

    #[allow(improper_ctypes)]
    unsafe extern "unadjusted" {
        #[link_name = "llvm.hexagon.V6.vlut4.128B"]
        pub(crate) fn q6_vh_vlut4_vuhph(u: HvxVector, p: i64) -> HvxVector;
        #[link_name = "llvm.hexagon.V6.vmpahhsat.128B"]
        pub(crate) fn q6_vh_vmpa_vhvhvhph_sat(x: HvxVector, u: HvxVector, p: i64) -> HvxVector;
        #[link_name = "llvm.hexagon.V6.vmpauhuhsat.128B"]
        pub(crate) fn q6_vh_vmpa_vhvhvuhpuh_sat(x: HvxVector, u: HvxVector, p: i64) -> HvxVector;
        #[link_name = "llvm.hexagon.V6.vmpsuhuhsat.128B"]
        pub(crate) fn q6_vh_vmps_vhvhvuhpuh_sat(x: HvxVector, u: HvxVector, p: i64) -> HvxVector;
    }
}

macro_rules! intrinsic {
    ($name:ident($($arg:ident),*)) => {{
        use crate::silicon::{Native, intrinsics};
        // SAFETY: the crate is built for an HVX that has this instruction, which touches no memory.
        Native::wrap(unsafe { intrinsics::${concat(q6_, $name)}($($arg.native()),*) })
    }};
}

pub(crate) use intrinsic;

/// A type that the intrinsics know under another name.
pub(crate) trait Native {
    type Raw;

    fn native(self) -> Self::Raw;
    fn wrap(raw: Self::Raw) -> Self;
}

macro_rules! native {
    ($($type:ty as $raw:ty: |$value:ident| $native:expr, $wrap:expr;)*) => {$(
        impl Native for $type {
            type Raw = $raw;

            #[inline(always)]
            fn native(self) -> $raw {
                let $value = self;
                $native
            }

            #[inline(always)]
            fn wrap($value: $raw) -> Self {
                $wrap
            }
        }
    )*};
}

#[cfg(not(feature = "qemu"))]
use native;

native! {
    i32 as i32: |r| r, r;
    i64 as i64: |p| p, p;
    Vector as HvxVector: |v| v.0, Vector(v);
    Pred as HvxVector: |q| q.0.0, Pred(Vector(q));
    Pair as HvxVectorPair: |w|
        // SAFETY: these only name registers.
        unsafe { v128::q6_w_vcombine_vv(w.hi.0, w.lo.0) },
        // SAFETY: as above.
        unsafe { Pair { lo: Vector(v128::q6_v_lo_w(w)), hi: Vector(v128::q6_v_hi_w(w)) } };
}
