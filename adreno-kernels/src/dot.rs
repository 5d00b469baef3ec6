//! The ways to spell a dot product of four bytes.

use std::fmt;

/// How kernels multiply four INT8 pairs and add them to an INT32 accumulator. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DotProduct {
    /// `dot_acc_sat_4x8packed_*` of `cl_khr_integer_dot_product`. No accumulator here can saturate.
    Khronos,
    /// `dot_4x8packed_*` of the same extension and an addition, which some drivers run faster.
    KhronosUnsaturated,
    /// `qcom_dot8_acc` of `cl_qcom_dot_product8`, which is signed by unsigned only.
    Qualcomm,
    /// `dp4a` as inline PTX, for compute capability 6.1 and later.
    NvidiaPtx,
    /// OpenCL C 1.2 arithmetic, for any device.
    Plain,
}

impl DotProduct {
    /// Every form, the preferred first.
    pub const ALL: &[Self] = &[
        Self::Khronos,
        Self::KhronosUnsaturated,
        Self::Qualcomm,
        Self::NvidiaPtx,
        Self::Plain,
    ];

    /// The definitions that `product.cl` builds on.
    pub(crate) const fn definitions(self) -> &'static str {
        match self {
            Self::Khronos => {
                "#pragma OPENCL EXTENSION cl_khr_integer_dot_product : enable\n\
                 #define DOT_SIGNED dot_acc_sat_4x8packed_ss_int\n\
                 #define DOT_UNSIGNED dot_acc_sat_4x8packed_su_int\n"
            }
            Self::KhronosUnsaturated => {
                "#pragma OPENCL EXTENSION cl_khr_integer_dot_product : enable\n\
                 #define DOT_SIGNED(a, b, sum) (dot_4x8packed_ss_int(a, b) + (sum))\n\
                 #define DOT_UNSIGNED(a, b, sum) (dot_4x8packed_su_int(a, b) + (sum))\n"
            }
            Self::Qualcomm => {
                "#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable\n\
                 #define DOT_LACKS_SIGNED\n\
                 #define DOT_SIGNED qcom_dot8_acc\n\
                 #define DOT_UNSIGNED qcom_dot8_acc\n"
            }
            Self::NvidiaPtx => include_str!("cl/dot_ptx.cl"),
            Self::Plain => "",
        }
    }
}

impl fmt::Display for DotProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Khronos => "khronos",
            Self::KhronosUnsaturated => "khronos-unsaturated",
            Self::Qualcomm => "qualcomm",
            Self::NvidiaPtx => "nvidia-ptx",
            Self::Plain => "plain",
        })
    }
}
