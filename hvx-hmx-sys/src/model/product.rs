//! HMX's arithmetic.

use super::cpu::fastest;
use super::fp16::{from_f32, to_f32, widen};
use super::lanes::{at, build};
use super::{EarlyRounding, HmxRounding};
use crate::{Bias, Tile, Vector};

/// The accumulator or a tile of weights, by row and column.
pub(crate) type Matrix = [[f32; 32]; 32];

/// Where a store saturates.
pub(crate) const LARGEST: f32 = 65504.0;

/// The last bits of an FP32 sum, which HMX cuts before the scale. That leaves 15 significant ones.
const CUT: u32 = (1 << 9) - 1;

pub(crate) fn accumulate(
    accumulators: &mut Matrix,
    activation: &Tile,
    weight: &Tile,
    mode: HmxRounding,
) {
    fastest!(step, (accumulators: &mut Matrix, activation: &Tile, weight: &Tile) -> ());
    if mode == HmxRounding::Truncating {
        for sum in accumulators.as_flattened_mut() {
            *sum = f32::from_bits(sum.to_bits() & !1);
        }
    }
}

#[inline(always)]
fn step(accumulators: &mut Matrix, activation: &Tile, weight: &Tile) {
    let mut weights = [[0.0; 32]; 32];
    for (rows, pair) in weights.as_chunks_mut::<2>().0.iter_mut().zip(&weight.0) {
        let pair = to_f32(pair);
        for column in 0..32 {
            rows[0][column] = pair[2 * column];
            rows[1][column] = pair[2 * column + 1];
        }
    }
    if cfg!(target_arch = "hexagon") && is_finite(weight) && is_finite(activation) {
        return step_past_zeros(accumulators, activation, &weights);
    }
    for (rows, pair) in accumulators
        .as_chunks_mut::<2>()
        .0
        .iter_mut()
        .zip(&activation.0)
    {
        two_rows(rows, &to_f32(pair), &weights);
    }
}

/// Padding is common and emulated arithmetic is slow. Among finite values, a zero changes no sum.
fn step_past_zeros(accumulators: &mut Matrix, activation: &Tile, weights: &Matrix) {
    let is_zero = |value: f32| value.to_bits() << 1 == 0;
    let widths = weights.each_ref().map(|row| {
        let last = row.iter().rposition(|&weight| !is_zero(weight));
        last.map_or(0, |last| last + 1)
    });
    for (rows, pair) in accumulators
        .as_chunks_mut::<2>()
        .0
        .iter_mut()
        .zip(&activation.0)
    {
        if *pair == Vector::zero() {
            continue;
        }
        for (at, value) in to_f32(pair).into_iter().enumerate() {
            let (k, row) = (at / 2, at % 2);
            if !is_zero(value) {
                for (sum, weight) in rows[row].iter_mut().zip(&weights[k][..widths[k]]) {
                    *sum += value * weight;
                }
            }
        }
    }
}

fn is_finite(tile: &Tile) -> bool {
    let halves: &[u16; 1024] = bytemuck::cast_ref(tile);
    halves.iter().all(|half| half & 0x7C00 != 0x7C00)
}

/// A product of two FP16 values is exact in FP32, so fusing it with the sum changes no bit.
#[inline(always)]
fn two_rows(rows: &mut [[f32; 32]; 2], pair: &[f32; 64], weights: &Matrix) {
    #[cfg(target_arch = "x86_64")]
    if super::cpu::has_avx2() {
        use core::arch::x86_64::{__m256, _mm256_fmadd_ps, _mm256_set1_ps};
        let mut accumulators: [[__m256; 4]; 2] = bytemuck::cast(*rows);
        for (k, weights) in weights.iter().enumerate() {
            let weights: [__m256; 4] = bytemuck::cast(*weights);
            for (row, accumulators) in accumulators.iter_mut().enumerate() {
                for (sum, weight) in accumulators.iter_mut().zip(weights) {
                    // SAFETY: the CPU has FMA.
                    *sum =
                        unsafe { _mm256_fmadd_ps(_mm256_set1_ps(pair[2 * k + row]), weight, *sum) };
                }
            }
        }
        *rows = bytemuck::cast(accumulators);
        return;
    }
    for (k, weights) in weights.iter().enumerate() {
        for (row, accumulators) in rows.iter_mut().enumerate() {
            for (sum, weight) in accumulators.iter_mut().zip(weights) {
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
    let unit = (far.clamp(-65536.0, 65536.0) - near) / (1 << bits) as f32;
    if extra == 0 {
        near
    } else {
        near + unit * extra as f32
    }
}

/// A bias block, decoded.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    before: [f32; 32],
    /// The factors of positive and of negative sums.
    positive: [f32; 32],
    negative: [f32; 32],
    after: [f32; 32],
}

impl Columns {
    pub(crate) fn new(bias: &Bias) -> Self {
        fastest!(decode, (bias: &Bias) -> Columns)
    }

    /// The sums as far as `early`, where they are rounded, and what is then left to do.
    #[cold]
    pub(crate) fn round_early(&self, sums: &Matrix, early: EarlyRounding) -> (Matrix, Self) {
        let (mut sums, mut rest) = (*sums, *self);
        for (at, value) in sums.as_flattened_mut().iter_mut().enumerate() {
            let at = at % 32;
            let sum = match early {
                EarlyRounding::BeforeScale => *value + self.before[at],
                EarlyRounding::BeforeOutputBias => self.scaled(*value, at),
            };
            *value = half::f16::from_f32(sum.clamp(-LARGEST, LARGEST)).to_f32();
        }
        rest.before = [0.0; 32];
        if early == EarlyRounding::BeforeOutputBias {
            (rest.positive, rest.negative) = ([1.0; 32], [1.0; 32]);
        }
        (sums, rest)
    }

    /// All of a store but the output bias and the rounding.
    #[inline(always)]
    fn scaled(&self, sum: f32, column: usize) -> f32 {
        // The last bit that is kept is set if any that was cut was.
        let bits = (sum + self.before[column]).to_bits();
        let sum = f32::from_bits((bits | ((bits & CUT) + CUT)) & !CUT);
        let (if_positive, if_negative) = (self.positive[column] * sum, self.negative[column] * sum);
        if sum > 0.0 { if_positive } else { if_negative }
    }
}

#[inline(always)]
fn decode(bias: &Bias) -> Columns {
    let [mut before, mut positive, mut negative, mut after] = [[0.0; 32]; 4];
    for column in 0..32 {
        let (low, high): (u32, u32) = (at(&bias.low, column), at(&bias.high, column));
        let scale = extended(low, high, 4) * if high >> 10 & 1 == 0 { 1.0 } else { -1.0 };
        let shape = high >> 8 & 3;
        positive[column] = if shape == 1 { 0.0 } else { scale };
        negative[column] = scale * if shape < 2 { 1.0 } else { 2.0 - shape as f32 };
        before[column] = extended(high >> 16, high >> 11, 5);
        after[column] = extended(low >> 16, high >> 4, 4);
    }
    Columns {
        before,
        positive,
        negative,
        after,
    }
}

/// Scales `accumulators` and rounds them into `out`, with results no lower than `least`.
pub(crate) fn convert(
    accumulators: &Matrix,
    columns: &Columns,
    least: f32,
    mode: HmxRounding,
    out: &mut [Vector; 16],
) {
    // Setting the last bit moves a tie away from zero, and changes no other rounding.
    let sticky = u32::from(mode != HmxRounding::NearestEven);
    fastest!(
        scale_and_round,
        (accumulators: &Matrix, columns: &Columns, least: f32, sticky: u32, out: &mut [Vector; 16]) -> ()
    );
}

#[inline(always)]
fn scale_and_round(
    accumulators: &Matrix,
    columns: &Columns,
    least: f32,
    sticky: u32,
    out: &mut [Vector; 16],
) {
    for (rows, out) in accumulators.as_chunks::<2>().0.iter().zip(out) {
        let mut rows = *rows;
        for row in &mut rows {
            for (at, value) in row.iter_mut().enumerate() {
                let scaled = columns.scaled(*value, at) + columns.after[at];
                // NaN becomes the least value, as on HMX.
                let scaled = if scaled > least { scaled } else { least };
                let scaled = if scaled < LARGEST { scaled } else { LARGEST };
                *value = f32::from_bits(scaled.to_bits() | sticky);
            }
        }
        let halves = from_f32(bytemuck::cast_ref(&rows));
        *out = build(|column| [at::<u16>(&halves, column), at(&halves, 32 + column)]);
    }
}
