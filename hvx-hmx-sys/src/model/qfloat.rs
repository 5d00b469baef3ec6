//! Qfloat arithmetic.
//!
//! A qfloat is a signed significand below 2 and an exponent, and is not kept normalised. An
//! operation derives its exponent from its operands' exponents, raises it by one if the significand
//! would reach 2, and rounds there. So a difference that cancels is exact, but a product of it
//! keeps only as many bits as it had.
//!
//! As on V79, a value needs more than its register's 128 bytes. The encoding is the model's own.

use super::fp16::{from_f32, to_f32};
use super::lanes::{at, build};
use super::rounding::{log2, nearest_16, nearest_32, odd_16, odd_32, settle, sum_exponent};
use super::{Qfloat, settings};
use crate::Vector;

/// 64 qf16 lanes. They can be neither stored nor shuffled.
// Each lane is an `f32` whose low five bits, which its value never needs, hold the exponent.
#[derive(Clone, Copy)]
pub struct Qf16(pub(crate) [Vector; 2]);

/// 32 qf32 lanes. They can be neither stored nor shuffled.
// The values as `f32`, then the exponents.
#[derive(Clone, Copy)]
pub struct Qf32(pub(crate) [Vector; 2]);

/// Two [`Qf32`] registers.
#[derive(Clone, Copy)]
pub struct Qf32Pair(pub(crate) [Qf32; 2]);

/// A vector read as FP16.
pub(crate) struct Hf(pub(crate) Vector);
/// A vector read as FP32.
pub(crate) struct Sf(pub(crate) Vector);

/// `N` values with their exponents.
pub(crate) trait Lanes<const N: usize> {
    fn unpack(&self) -> ([f32; N], [i32; N]);
}

#[inline(always)]
fn array<T: Copy + Default, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut out = [T::default(); N];
    for (i, out) in out.iter_mut().enumerate() {
        *out = lane(i);
    }
    out
}

impl Lanes<64> for Hf {
    #[inline(always)]
    fn unpack(&self) -> ([f32; 64], [i32; 64]) {
        let values = to_f32(&self.0);
        (values, array(|i| log2(values[i]).max(-14)))
    }
}

impl Lanes<64> for Qf16 {
    #[inline(always)]
    fn unpack(&self) -> ([f32; 64], [i32; 64]) {
        let bits: &[u32; 64] = bytemuck::cast_ref(&self.0);
        let values = array(|i| f32::from_bits(bits[i] & !31));
        (values, array(|i| (bits[i] & 31) as i32 - 15))
    }
}

impl Lanes<32> for Sf {
    #[inline(always)]
    fn unpack(&self) -> ([f32; 32], [i32; 32]) {
        let exponents = array(|i| log2(at(&self.0, i)).max(-126));
        (bytemuck::cast(self.0), exponents)
    }
}

impl Lanes<32> for Qf32 {
    #[inline(always)]
    fn unpack(&self) -> ([f32; 32], [i32; 32]) {
        (bytemuck::cast(self.0[0]), bytemuck::cast(self.0[1]))
    }
}

/// Packs values that have at most 11 significant bits.
#[inline(always)]
fn pack_16(lane: impl Fn(usize) -> (f32, i32)) -> Qf16 {
    let mut out = [0; 64];
    for (i, out) in out.iter_mut().enumerate() {
        let (value, exponent) = lane(i);
        *out = value.to_bits() & !31 | (exponent + 15) as u32;
    }
    Qf16(bytemuck::cast(out))
}

#[inline(always)]
fn pack_32(lane: impl Fn(usize) -> (f32, i32)) -> Qf32 {
    let (mut values, mut exponents) = ([0.0; 32], [0; 32]);
    for i in 0..32 {
        (values[i], exponents[i]) = lane(i);
    }
    Qf32([Vector::from_lanes(values), Vector::from_lanes(exponents)])
}

/// Rounds each lane as the settings say.
macro_rules! rounded {
    ($pack:ident, |$i:ident| $nearest:expr, $odd:expr) => {
        match settings().qfloat {
            Qfloat::Nearest => $pack(
                #[inline(always)]
                |$i| $nearest,
            ),
            Qfloat::Odd => $pack(
                #[inline(always)]
                |$i| $odd,
            ),
        }
    };
}

/// `u + sign v`.
#[inline(always)]
pub(crate) fn add_16(u: impl Lanes<64>, v: impl Lanes<64>, sign: f32) -> Qf16 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let b: [f32; 64] = array(|i| sign * b[i]);
    rounded!(
        pack_16,
        |i| nearest_16(a[i] + b[i], sum_exponent::<true>(a[i], ea[i], b[i], eb[i])),
        odd_16(a[i] + b[i], sum_exponent::<false>(a[i], ea[i], b[i], eb[i]))
    )
}

/// `u + sign v`.
#[inline(always)]
pub(crate) fn add_32(u: impl Lanes<32>, v: impl Lanes<32>, sign: f32) -> Qf32 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let b: [f32; 32] = array(|i| sign * b[i]);
    rounded!(
        pack_32,
        // With the guard bit, such a sum is exact or normalised: its value is IEEE's.
        |i| settle(a[i] + b[i], sum_exponent::<true>(a[i], ea[i], b[i], eb[i])),
        odd_32(
            f64::from(a[i]) + f64::from(b[i]),
            sum_exponent::<false>(a[i], ea[i], b[i], eb[i])
        )
    )
}

#[inline(always)]
pub(crate) fn multiply_16(u: impl Lanes<64>, v: impl Lanes<64>) -> Qf16 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    rounded!(
        pack_16,
        |i| nearest_16(a[i] * b[i], ea[i] + eb[i]),
        odd_16(a[i] * b[i], ea[i] + eb[i])
    )
}

#[inline(always)]
pub(crate) fn multiply_32(u: impl Lanes<32>, v: impl Lanes<32>) -> Qf32 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    rounded!(
        pack_32,
        |i| nearest_32(a[i] * b[i], ea[i].wrapping_add(eb[i])),
        odd_32(f64::from(a[i]) * f64::from(b[i]), ea[i].wrapping_add(eb[i]))
    )
}

/// Products of 11 bits are exact in FP32.
#[inline(always)]
pub(crate) fn multiply_wide(u: impl Lanes<64>, v: impl Lanes<64>) -> Qf32Pair {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let products: [f32; 64] = array(|i| a[i] * b[i]);
    let exponents: [i32; 64] = array(|i| ea[i] + eb[i]);
    Qf32Pair([
        every_other::<0>(&products, &exponents),
        every_other::<1>(&products, &exponents),
    ])
}

#[inline(always)]
fn every_other<const FIRST: usize>(exact: &[f32; 64], exponents: &[i32; 64]) -> Qf32 {
    let exact: [f32; 32] = array(|i| exact[2 * i + FIRST]);
    let exponents: [i32; 32] = array(|i| exponents[2 * i + FIRST]);
    rounded!(
        pack_32,
        |i| settle(exact[i], exponents[i]),
        odd_32(exact[i].into(), exponents[i])
    )
}

impl Qf16 {
    #[inline(always)]
    pub(crate) fn to_hf(self) -> Vector {
        from_f32(&self.unpack().0)
    }
}

impl Qf32 {
    #[inline(always)]
    pub(crate) fn to_sf(self) -> Vector {
        build(|i| at::<f32>(&self.0[0], i))
    }
}

impl Qf32Pair {
    /// Puts two registers side by side.
    #[inline(always)]
    #[allow(dead_code, reason = "a silicon build has its own")]
    pub fn new(lo: Qf32, hi: Qf32) -> Self {
        Self([lo, hi])
    }

    /// The even register.
    #[inline(always)]
    pub fn lo(self) -> Qf32 {
        self.0[0]
    }

    /// The odd register.
    #[inline(always)]
    pub fn hi(self) -> Qf32 {
        self.0[1]
    }

    #[inline(always)]
    pub(crate) fn to_hf(self) -> Vector {
        let [lo, hi] = &self.0;
        let pairs: [[f32; 2]; 32] = array(|i| [at(&lo.0[0], i), at(&hi.0[0], i)]);
        from_f32(bytemuck::cast_ref(&pairs))
    }
}
