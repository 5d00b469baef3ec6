//! Qfloat registers. From V79 on each lane has bits that a store, a spill or a copy drops.

use core::arch::hexagon::v128::{HvxVector, HvxVectorPair};

use super::{Native, native};
use crate::{Pair, Vector};

/// 64 qf16 lanes. They can be neither stored nor shuffled.
#[derive(Clone, Copy)]
pub struct Qf16(Vector);

/// 32 qf32 lanes. They can be neither stored nor shuffled.
#[derive(Clone, Copy)]
pub struct Qf32(Vector);

/// Two [`Qf32`] registers.
#[derive(Clone, Copy)]
pub struct Qf32Pair(Pair);

impl Qf32Pair {
    /// Puts two registers side by side.
    #[inline(always)]
    pub fn new(lo: Qf32, hi: Qf32) -> Self {
        Self(Pair { lo: lo.0, hi: hi.0 })
    }

    /// The even register.
    #[inline(always)]
    pub fn lo(self) -> Qf32 {
        Qf32(self.0.lo)
    }

    /// The odd register.
    #[inline(always)]
    pub fn hi(self) -> Qf32 {
        Qf32(self.0.hi)
    }
}

native! {
    Qf16 as HvxVector: |v| v.0.0, Qf16(Vector(v));
    Qf32 as HvxVector: |v| v.0.0, Qf32(Vector(v));
    Qf32Pair as HvxVectorPair: |w| w.0.native(), Qf32Pair(Pair::wrap(w));
}
