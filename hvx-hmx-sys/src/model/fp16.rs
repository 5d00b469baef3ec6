//! Whole vectors to and from FP16, rounding to nearest even.

#[cfg(target_arch = "x86_64")]
use core::arch::x86_64::{__m128i, __m256, _mm256_cvtph_ps, _mm256_cvtps_ph};

use super::lanes::{at, build};
use crate::Vector;

/// The smallest normal FP16 value.
const NORMAL: f32 = 1.0 / 16384.0;
/// The difference of the two exponent biases, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
pub(crate) fn to_f32(vector: &Vector) -> [f32; 64] {
    #[cfg(target_arch = "x86_64")]
    if super::cpu::has_avx2() {
        let mut out = [bytemuck::zeroed::<__m256>(); 8];
        for (i, out) in out.iter_mut().enumerate() {
            // SAFETY: the CPU has F16C.
            *out = unsafe { _mm256_cvtph_ps(at::<__m128i>(vector, i)) };
        }
        return bytemuck::cast(out);
    }
    core::array::from_fn(|i| widen(at(vector, i)))
}

#[inline(always)]
pub(crate) fn from_f32(values: &[f32; 64]) -> Vector {
    #[cfg(target_arch = "x86_64")]
    if super::cpu::has_avx2() {
        let mut out = [bytemuck::zeroed::<__m128i>(); 8];
        for (out, values) in out.iter_mut().zip(values.as_chunks::<8>().0) {
            // SAFETY: the CPU has F16C.
            *out = unsafe { _mm256_cvtps_ph::<0>(bytemuck::cast(*values)) };
        }
        return Vector::from_lanes(out);
    }
    build(|i| narrow(values[i]))
}

// Unlike `half`'s, these two have no branches: they vectorise, and are quick under QEMU.

#[inline(always)]
pub(crate) fn widen(half: u16) -> f32 {
    let shifted = u32::from(half & 0x7FFF) << 13;
    let magnitude = match half & 0x7C00 {
        0 => (f32::from_bits(shifted + NORMAL.to_bits()) - NORMAL).to_bits(),
        0x7C00 => shifted + 2 * REBIAS,
        _ => shifted + REBIAS,
    };
    f32::from_bits(magnitude | u32::from(half & 0x8000) << 16)
}

#[inline(always)]
fn narrow(value: f32) -> u16 {
    let bits = value.abs().to_bits();
    let magnitude = if bits > f32::INFINITY.to_bits() {
        0x7E00
    } else if bits < NORMAL.to_bits() {
        // Beside 0.5, an `f32` has the spacing of FP16's subnormals.
        (value.abs() + 0.5).to_bits() - 0.5f32.to_bits()
    } else {
        ((bits - REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13).min(0x7C00)
    };
    (magnitude | value.to_bits() >> 16 & 0x8000) as u16
}

#[cfg(test)]
mod tests {
    use half::f16;

    #[test]
    fn portable_conversions_equal_half_at_every_rounding_boundary() {
        for bits in (0..=u16::MAX).filter(|&bits| !f16::from_bits(bits).is_nan()) {
            let exact = f16::from_bits(bits).to_f32();
            assert_eq!(super::widen(bits).to_bits(), exact.to_bits());
            let next = f16::from_bits(bits + 1).to_f32().clamp(-65536.0, 65536.0);
            let tie = exact.midpoint(next);
            for value in [exact, tie.next_down(), tie, tie.next_up()] {
                if !value.is_nan() {
                    assert_eq!(super::narrow(value), f16::from_f32(value).to_bits());
                }
            }
        }
    }
}
