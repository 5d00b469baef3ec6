//! An operand after the norm and SiLU, as unsigned 16-bit integers.
//!
//! All taps share one accumulator, so every pixel of every frame needs the same quantisation scale.
//! The norm gives one: it leaves no value above `sqrt(channels) * max|gain|`, and SiLU leaves none
//! above that or below -0.28. So 65,536 integers cover a *range*, a power of two of at least 8, of
//! which a sixteenth is below zero. Nothing can saturate.
//!
//! HVX converts FP16 only to signed integers, and truncates. Two conversions make up for both. The
//! part of a value up to a sixteenth of the range is converted with three more bits, and rounded.
//! Above that, FP16's own spacing is at least 4, so half the value converts exactly.

use hvx_hmx_sys::{Vector, hot, hvx};

use crate::exp2::{FRACTION_BITS, HALF_BIAS};
use crate::jobs::jobs;
use crate::lanes;
use crate::npu::Threads;

/// The integer that stands for 0.
pub(super) const ZERO_POINT: i32 = 4096;
/// The powers of two that a range may be.
const RANGES: core::ops::RangeInclusive<u16> = 3..=15;
/// The range over the largest value, squared: 16 / 15 for the part below zero, and 0.5% for rounding.
const MARGIN: f32 = 1.15;
/// The most that the range may be, over the mean gain. An ordinary channel then keeps 9 bits
/// below its usual size, about as many as in FP16.
const MOST_RANGE_OVER_GAIN: f32 = 128.0;

#[derive(Clone, Copy)]
pub(super) struct Quantiser {
    /// The range is two to this power.
    range: u16,
}

impl Quantiser {
    /// For the operands of a norm with this FP32 `gain`, unless an outlier in it would leave the
    /// other channels too few bits.
    pub(super) fn new(threads: &Threads<'_>, gain: &[Vector], channels: usize) -> Option<Self> {
        let mut found = [0.0; 2];
        let measure = |found: &mut [f32; 2]| *found = peak_and_sum(gain);
        threads.phase(jobs([&mut found].into_iter(), measure), |_| ());
        let ([peak, sum], channels) = (found, channels as f32);
        let mut ranges = RANGES.map(|range| (range, f32::from(1_u16 << range)));
        let (range, size) =
            ranges.find(|(_, size)| size * size >= MARGIN * channels * peak * peak)?;
        // Zeros are exact in any range.
        (peak == 0.0 || size * channels <= MOST_RANGE_OVER_GAIN * sum).then_some(Self { range })
    }

    /// What 1 in an integer stands for.
    pub(super) fn scale(self) -> f32 {
        f32::from(1_u16 << self.range) / 65536.0
    }

    /// Converts FP16 values in place.
    #[inline(never)]
    pub(super) fn apply(self, values: &mut [[Vector; 8]]) {
        let knee = (HALF_BIAS + self.range - 4) << FRACTION_BITS;
        // Adding `n` to the exponent field multiplies by 2^n. A zero becomes at most 2, which is
        // still rounded to zero.
        let times_8 = Vector::splat_h((19 - self.range) << FRACTION_BITS);
        let halved = Vector::splat_h((15 - self.range) << FRACTION_BITS);
        let knee = Vector::splat_h(knee);
        let convert = |x, gain| hvx::vh_equals_vhf(hvx::vh_vadd_vhvh(x, gain));
        for eight in hot!(512, values) {
            for x in eight {
                // As integers, negative numbers are below the knee too.
                let low = convert(hvx::vh_vmin_vhvh(*x, knee), times_8);
                let low = hvx::vh_vmpy_vhrh_s1_rnd_sat(low, 0x1000_1000);
                // Both parts count the knee, which is the zero point.
                let high = convert(hvx::vh_vmax_vhvh(*x, knee), halved);
                *x = hvx::vh_vmpyiacc_vhvhrb(low, high, 0x0202_0202);
            }
        }
    }
}

/// Of the magnitudes of FP32 values. The peak is NaN if any value is.
#[inline(never)]
fn peak_and_sum(values: &[Vector]) -> [f32; 2] {
    let [mut peak, mut sum] = [Vector::zero(); 2];
    for &values in hot!(32, values) {
        let values = lanes::magnitudes(values);
        (peak, sum) = (hvx::vw_vmax_vwvw(peak, values), lanes::add(sum, values));
    }
    let first = |values| f32::from_bits(hvx::r_vextract_vr(values, 0).cast_unsigned());
    [first(lanes::largest(peak)), first(lanes::total(sum))]
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn every_value_in_range_becomes_the_nearest_integer() {
        for quantiser in RANGES.map(|range| Quantiser { range }) {
            for first in (0..=u16::MAX).step_by(512) {
                let inputs: [u16; 512] = core::array::from_fn(|lane| first + lane as u16);
                let mut values = [bytemuck::cast(inputs)];
                quantiser.apply(&mut values);
                for (&bits, &found) in inputs.iter().zip(bytemuck::cast_slice::<_, u16>(&values)) {
                    let exact = f16::from_bits(bits).to_f32() / quantiser.scale();
                    if exact > -4096.0 && exact <= 61_439.0 {
                        // The three more bits are truncated.
                        let error = (i32::from(found) - ZERO_POINT) as f32 - exact;
                        assert!(error.abs() <= 0.625, "{exact} gave {found}");
                    }
                }
            }
        }
    }
}
