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

#[inline(always)]
fn log2(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xFF) as i32 - 127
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

/// Rounds exact results, each given with its exponent, to `$fraction` bits.
macro_rules! rounding {
    ($name:ident, $float:ty, $bits:ty, $fraction:literal, $least:literal..=$most:literal) => {
        #[inline(always)]
        fn $name<const ODD: bool>(exact: $float, exponent: i32) -> ($float, i32) {
            const DIGITS: i32 = <$float>::MANTISSA_DIGITS as i32 - 1;
            let power =
                |e: i32| <$float>::from_bits(((e + <$float>::MAX_EXP - 1) as $bits) << DIGITS);
            let exponent = exponent.clamp($least - 2, $most + 1);
            let exponent = exponent + i32::from(exact.abs() >= power(exponent + 1));
            let unit = power(exponent - $fraction);
            // Beside `shifter`, a float is spaced by `unit`.
            let shifter = 1.5 * power(exponent - $fraction + DIGITS);
            let nearest = (exact + shifter) - shifter;
            let rounded = if ODD {
                let below = (exact.abs() - unit + 2.0 * shifter) - 2.0 * shifter;
                (below.max(0.0) + unit).copysign(exact)
            } else {
                nearest
            };
            let vanishes = (exact == 0.0) | (exponent < $least) & exact.is_finite();
            let rounded = if exponent > $most {
                exact * <$float>::INFINITY
            } else {
                rounded
            };
            if vanishes {
                (0.0, $least)
            } else {
                (rounded, exponent.min($most))
            }
        }
    };
}

rounding!(round_16, f32, u32, 10, -15..=16);
rounding!(round_32, f64, u64, 23, -255..=255);

#[inline(always)]
fn pack_16(exact: [f32; 64], exponents: [i32; 64]) -> Qf16 {
    #[inline(always)]
    fn lanes<const ODD: bool>(exact: &[f32; 64], exponents: &[i32; 64]) -> Qf16 {
        let mut out = [0; 64];
        for i in 0..64 {
            let (value, exponent) = round_16::<ODD>(exact[i], exponents[i]);
            out[i] = value.to_bits() & !31 | (exponent + 15) as u32;
        }
        Qf16(bytemuck::cast(out))
    }
    match settings().qfloat {
        Qfloat::Nearest => lanes::<false>(&exact, &exponents),
        Qfloat::Odd => lanes::<true>(&exact, &exponents),
    }
}

#[inline(always)]
fn pack_32(exact: [f64; 32], exponents: [i32; 32]) -> Qf32 {
    #[inline(always)]
    fn lanes<const ODD: bool>(exact: &[f64; 32], mut exponents: [i32; 32]) -> Qf32 {
        let mut values = [0.0; 32];
        for i in 0..32 {
            let (value, exponent) = round_32::<ODD>(exact[i], exponents[i]);
            (values[i], exponents[i]) = (value as f32, exponent);
        }
        Qf32([Vector::from_lanes(values), Vector::from_lanes(exponents)])
    }
    match settings().qfloat {
        Qfloat::Nearest => lanes::<false>(&exact, exponents),
        Qfloat::Odd => lanes::<true>(&exact, exponents),
    }
}

/// The operand with the larger exponent is normalised, but not below the other's exponent.
#[inline(always)]
fn sum_exponent(a: f32, a_exponent: i32, b: f32, b_exponent: i32) -> i32 {
    let (larger, exponent) = if a_exponent > b_exponent {
        (a, a_exponent)
    } else {
        (b, b_exponent)
    };
    log2(larger).min(exponent).max(a_exponent.min(b_exponent))
}

/// `u + sign v`.
#[inline(always)]
pub(crate) fn add_16(u: impl Lanes<64>, v: impl Lanes<64>, sign: f32) -> Qf16 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let exponents = array(|i| sum_exponent(a[i], ea[i], b[i], eb[i]));
    pack_16(array(|i| a[i] + sign * b[i]), exponents)
}

/// `u + sign v`.
#[inline(always)]
pub(crate) fn add_32(u: impl Lanes<32>, v: impl Lanes<32>, sign: f32) -> Qf32 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let exponents = array(|i| sum_exponent(a[i], ea[i], b[i], eb[i]));
    pack_32(
        array(|i| f64::from(a[i]) + f64::from(sign * b[i])),
        exponents,
    )
}

#[inline(always)]
pub(crate) fn multiply_16(u: impl Lanes<64>, v: impl Lanes<64>) -> Qf16 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    pack_16(array(|i| a[i] * b[i]), array(|i| ea[i] + eb[i]))
}

#[inline(always)]
pub(crate) fn multiply_32(u: impl Lanes<32>, v: impl Lanes<32>) -> Qf32 {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let exact = array(|i| f64::from(a[i]) * f64::from(b[i]));
    pack_32(exact, array(|i| ea[i].wrapping_add(eb[i])))
}

#[inline(always)]
pub(crate) fn multiply_wide(u: impl Lanes<64>, v: impl Lanes<64>) -> Qf32Pair {
    let ((a, ea), (b, eb)) = (u.unpack(), v.unpack());
    let products: [f32; 64] = array(|i| a[i] * b[i]);
    let exponents: [i32; 64] = array(|i| ea[i] + eb[i]);
    Qf32Pair([
        pack_32(
            array(|i| products[2 * i].into()),
            array(|i| exponents[2 * i]),
        ),
        pack_32(
            array(|i| products[2 * i + 1].into()),
            array(|i| exponents[2 * i + 1]),
        ),
    ])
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
