//! HVX instructions, under the names of Qualcomm's intrinsics in lower case and without `Q6_`.
//!
//! A name reads result, operation, operands, options: `vh_vadd_vhvh_sat` is
//! `Vd.h = vadd(Vu.h, Vv.h):sat`. `v` is a vector, `w` a pair, `q` a predicate, `r` a scalar and
//! `p` a 64-bit scalar. Lanes are `b`, `h`, `w` (signed), `ub`, `uh`, `uw`, `hf` (FP16), `sf`
//! (FP32), `qf16` and `qf32`.

/// Declares instructions: each line gives the function, its model and its entry in `TABLE`.
///
/// The first word says what runs on Hexagon: `integer` is real under QEMU too, `unemulated` is not.
macro_rules! instructions {
    ($class:ident: $(
        $(#[$doc:meta])* $name:ident($($arg:ident: $type:ty),*) -> $out:ty = $model:expr;
    )*) => {
        $(
            #[doc = concat!("The intrinsic `q6_", stringify!($name), "`.\n")]
            $(#[$doc])*
            #[cfg_attr(target_arch = "hexagon", inline(always))]
            #[must_use]
            pub fn $name($($arg: $type),*) -> $out {
                dispatch!($class $name($($arg: $type),*) -> $out)
            }
        )*

        mod modelled {
            #![allow(unused_imports)]
            use super::*;
            use crate::model::qfloat::{Qf16, Qf32, Qf32Pair};

            $(
                #[cfg_attr(target_arch = "hexagon", inline(never))]
                #[cfg_attr(not(target_arch = "hexagon"), inline(always))]
                pub(super) fn $name($($arg: $type),*) -> $out {
                    $model
                }
            )*
        }

        pub(crate) const TABLE: &[crate::check::Instruction] = &[$(
            crate::check::Instruction {
                name: stringify!($name),
                emulated: emulated!($class),
                real: |_samples| {
                    use crate::check::{Input, Output};
                    $(let $arg = <$type as Input>::draw(_samples);)*
                    $name($(<$type as Input>::load($arg)),*).plain()
                },
                modelled: |_samples| {
                    use crate::check::{Input, Output};
                    #[allow(unused_imports)]
                    use crate::model::qfloat::{Qf16, Qf32, Qf32Pair};
                    $(let $arg = <$type as Input>::draw(_samples);)*
                    modelled::$name($(<$type as Input>::load($arg)),*).plain()
                },
            }
        ),*];

        #[allow(dead_code)]
        pub(crate) const RAW: &[(&str, crate::raw::Operation)] = &[$(
            (stringify!($name), |_operands| {
                use crate::raw::Operand;
                modelled::$name($({ let $arg = Operand::take(_operands); $arg }),*).registers()
            })
        ),*];
    };
}

macro_rules! emulated {
    (integer) => {
        true
    };
    (unemulated) => {
        false
    };
}

#[cfg(all(target_arch = "hexagon", not(target_feature = "hvx")))]
macro_rules! dispatch {
    ($class:ident $name:ident($($arg:ident: $type:ty),*) -> $out:ty) => {
        modelled::$name($($arg),*)
    };
}

#[cfg(target_feature = "hvx")]
macro_rules! dispatch {
    (integer $name:ident($($arg:ident: $type:ty),*) -> $out:ty) => {
        crate::silicon::intrinsic!($name($($arg),*))
    };
    (unemulated $name:ident($($arg:ident: $type:ty),*) -> $out:ty) => {
        cfg_select! {
            feature = "qemu" => modelled::$name($($arg),*),
            _ => crate::silicon::intrinsic!($name($($arg),*)),
        }
    };
}

#[cfg(not(target_arch = "hexagon"))]
macro_rules! dispatch {
    ($class:ident $name:ident($($arg:ident: $type:ty),*) -> $out:ty) => {{
        crate::count::instruction();
        $(crate::model::poison::Readable::check(&$arg);)*
        crate::model::cpu::fastest!(modelled::$name, ($($arg: $type),*) -> $out)
    }};
}

mod arithmetic;
mod float;
mod logic;
mod multiply;
mod permute;
mod shift;

pub use self::{arithmetic::*, float::*, logic::*, multiply::*, permute::*, shift::*};

pub(crate) const TABLES: [&[crate::check::Instruction]; 6] = [
    arithmetic::TABLE,
    logic::TABLE,
    multiply::TABLE,
    permute::TABLE,
    shift::TABLE,
    float::TABLE,
];

pub(crate) const UNEMULATED: &[(&str, crate::raw::Operation)] = float::RAW;
