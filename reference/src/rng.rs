//! Seeded random numbers that are equal on every target.

use alloc::vec::Vec;
use core::f32::consts::TAU;

use half::f16;

/// A SplitMix64 generator.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    /// Starts the sequence of `seed`.
    #[must_use]
    pub const fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// 64 random bits.
    pub const fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// A whole number from 0 to `limit - 1`.
    pub const fn below(&mut self, limit: usize) -> usize {
        ((self.bits() as u128 * limit as u128) >> 64) as usize
    }

    /// A number in (0, 1].
    pub const fn uniform(&mut self) -> f32 {
        ((self.bits() >> 40) + 1) as f32 / (1 << 24) as f32
    }

    /// A standard normal number.
    pub fn gaussian(&mut self) -> f32 {
        libm::sqrtf(-2.0 * libm::logf(self.uniform())) * libm::cosf(TAU * self.uniform())
    }

    /// `len` normal numbers.
    pub fn gaussians(&mut self, len: usize, mean: f32, deviation: f32) -> Vec<f32> {
        (0..len)
            .map(|_| mean + deviation * self.gaussian())
            .collect()
    }

    /// `len` normal numbers that FP16 holds exactly, so that narrowing them adds no error.
    pub fn half_gaussians(&mut self, len: usize, mean: f32, deviation: f32) -> Vec<f32> {
        let mut values = self.gaussians(len, mean, deviation);
        round_to_half(&mut values);
        values
    }
}

pub(crate) fn round_to_half(values: &mut [f32]) {
    for value in values {
        *value = f16::from_f32(*value).to_f32();
    }
}
