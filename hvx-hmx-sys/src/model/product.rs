//! HMX's arithmetic.

use super::HmxRounding;
use super::cpu::fastest;
use super::fp16::{from_f32, to_f32, widen};
use super::lanes::at;
use crate::{Tile, Vector};

/// The accumulator, by row and column.
pub(super) type Sums = [[f32; 32]; 32];

/// Where a store saturates.
pub(super) const LARGEST: f32 = 65504.0;

pub(super) fn accumulate(sums: &mut Sums, activation: &Tile, weight: &Tile, mode: HmxRounding) {
    fastest!(step, (sums: &mut Sums, activation: &Tile, weight: &Tile) -> ());
    if mode == HmxRounding::Truncating {
        for sum in sums.as_flattened_mut() {
            *sum = f32::from_bits(sum.to_bits() & !1);
        }
    }
}

#[inline(always)]
fn step(sums: &mut Sums, activation: &Tile, weight: &Tile) {
    let mut weights = [[0.0; 32]; 32];
    for (rows, pair) in weights.as_chunks_mut::<2>().0.iter_mut().zip(&weight.0) {
        let pair = to_f32(pair);
        for column in 0..32 {
            rows[0][column] = pair[2 * column];
            rows[1][column] = pair[2 * column + 1];
        }
    }
    for (rows, pair) in sums.as_chunks_mut::<2>().0.iter_mut().zip(&activation.0) {
        // Padding is common, and emulated arithmetic is slow.
        if cfg!(target_arch = "hexagon") && *pair == Vector::zero() && is_finite(weight) {
            continue;
        }
        two_rows(rows, &to_f32(pair), &weights);
    }
}

fn is_finite(tile: &Tile) -> bool {
    let halves: &[u16; 1024] = bytemuck::cast_ref(tile);
    halves.iter().all(|half| half & 0x7C00 != 0x7C00)
}

/// A product of two FP16 values is exact in FP32, so fusing it with the sum changes no bit.
#[inline(always)]
fn two_rows(rows: &mut [[f32; 32]; 2], pair: &[f32; 64], weights: &Sums) {
    #[cfg(target_arch = "x86_64")]
    if super::cpu::has_avx2() {
        use core::arch::x86_64::{__m256, _mm256_fmadd_ps, _mm256_set1_ps};
        let mut sums: [[__m256; 4]; 2] = bytemuck::cast(*rows);
        for (k, weights) in weights.iter().enumerate() {
            let weights: [__m256; 4] = bytemuck::cast(*weights);
            for (row, sums) in sums.iter_mut().enumerate() {
                for (sum, weight) in sums.iter_mut().zip(weights) {
                    // SAFETY: the CPU has FMA.
                    *sum =
                        unsafe { _mm256_fmadd_ps(_mm256_set1_ps(pair[2 * k + row]), weight, *sum) };
                }
            }
        }
        *rows = bytemuck::cast(sums);
        return;
    }
    for (k, weights) in weights.iter().enumerate() {
        for (row, sums) in rows.iter_mut().enumerate() {
            for (sum, weight) in sums.iter_mut().zip(weights) {
                *sum += pair[2 * k + row] * weight;
            }
        }
    }
}

/// An FP16 value with `bits` more bits of significand.
#[inline(always)]
fn extended(half: u32, extra: u32, bits: u32) -> f32 {
    let (near, far) = (widen(half as u16), widen((half as u16).wrapping_add(1)));
    let extra = extra & ((1 << bits) - 1);
    let step = (far.clamp(-65536.0, 65536.0) - near) / (1 << bits) as f32;
    if extra == 0 {
        near
    } else {
        near + step * extra as f32
    }
}

pub(super) fn convert(
    sums: &Sums,
    bias: &[Vector; 2],
    least: f32,
    mode: HmxRounding,
    out: &mut [Vector; 16],
) {
    fastest!(
        scale_and_round,
        (sums: &Sums, bias: &[Vector; 2], least: f32, mode: HmxRounding, out: &mut [Vector; 16]) -> ()
    );
}

#[inline(always)]
fn scale_and_round(
    sums: &Sums,
    [low, high]: &[Vector; 2],
    least: f32,
    mode: HmxRounding,
    out: &mut [Vector; 16],
) {
    // For each column: the input bias, the factors of positive and negative sums, the output bias.
    let [mut before, mut positive, mut negative, mut after] = [[0.0; 32]; 4];
    for column in 0..32 {
        let (low, high): (u32, u32) = (at(low, column), at(high, column));
        let scale = extended(low, high, 4) * if high >> 10 & 1 == 0 { 1.0 } else { -1.0 };
        (positive[column], negative[column]) = match high >> 8 & 3 {
            0 => (scale, scale),
            1 => (0.0, scale),
            2 => (scale, 0.0),
            _ => (scale, -scale),
        };
        before[column] = extended(high >> 16, high >> 11, 5);
        after[column] = extended(low >> 16, high >> 4, 4);
    }
    // Setting the last bit moves a tie away from zero, and changes no other rounding.
    let tie_breaker = u32::from(mode != HmxRounding::NearestEven);
    for (rows, out) in sums.as_chunks::<2>().0.iter().zip(out) {
        let mut pair = [0.0; 64];
        for column in 0..32 {
            for row in 0..2 {
                let sum = rows[row][column] + before[column];
                let scale = if sum > 0.0 {
                    positive[column]
                } else {
                    negative[column]
                };
                let value = scale * sum + after[column];
                // NaN becomes the least value, as on HMX.
                let value = if value > least { value } else { least };
                let value = if value < LARGEST { value } else { LARGEST };
                pair[2 * column + row] = f32::from_bits(value.to_bits() | tie_breaker);
            }
        }
        *out = from_f32(&pair);
    }
}
