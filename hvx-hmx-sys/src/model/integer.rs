//! HMX's integer arithmetic.
//!
//! Every conversion has the same stages. The sum with its input bias is shifted until bit 32 is
//! just above the result. A window of 35 bits is cut from that, without the bits below the
//! fraction that survives. The window is multiplied, the output bias is added, and what is left
//! after the floor saturates or wraps.

use super::cpu::fastest;
use super::lanes::at;
use crate::{Bias, NarrowTile, Tile, Vector};

/// An accumulator, by row and column.
pub(crate) type Sums = [[i32; 32]; 64];

/// Two inputs, `k` and `k + 16`, as the two halves of a word.
type Inputs = [i16; 2];

pub(crate) fn accumulate(sums: &mut Sums, activation: &Tile, weight: &NarrowTile) {
    #[cfg(target_arch = "x86_64")]
    if super::cpu::has_vnni() {
        // SAFETY: the CPU has these features.
        return unsafe { step_by_vnni(sums, activation, weight) };
    }
    fastest!(step, (sums: &mut Sums, activation: &Tile, weight: &NarrowTile) -> ());
}

#[inline(always)]
fn step(sums: &mut Sums, activation: &Tile, weight: &NarrowTile) {
    let mut weights = [[0_u32; 32]; 16];
    for (k, weights) in weights.iter_mut().enumerate() {
        for (column, pair) in weights.iter_mut().enumerate() {
            let half = |k: usize| at::<i32>(&weight.0[k / 4], column) << (24 - k % 4 * 8) >> 24;
            *pair = half(k) as u32 & 0xFFFF | (half(k + 16) as u32) << 16;
        }
    }
    for (rows, four) in sums.as_chunks_mut::<4>().0.iter_mut().zip(&activation.0) {
        // Padding is common.
        if cfg!(target_arch = "hexagon") && *four == Vector::zero() {
            continue;
        }
        let mut inputs = [[0_u32; 16]; 4];
        for (row, inputs) in inputs.iter_mut().enumerate() {
            for (k, pair) in inputs.iter_mut().enumerate() {
                let half = |k| at::<u32>(four, k) >> (8 * row) & 0xFF;
                *pair = half(k) | half(k + 16) << 16;
            }
        }
        let rows = rows.as_chunks_mut().0.iter_mut();
        for (rows, inputs) in rows.zip(inputs.as_chunks().0) {
            two_rows(rows, inputs, &weights);
        }
    }
}

#[inline(always)]
fn two_rows(rows: &mut [[i32; 32]; 2], inputs: &[[u32; 16]; 2], weights: &[[u32; 32]; 16]) {
    #[cfg(target_arch = "x86_64")]
    if super::cpu::has_avx2() {
        use core::arch::x86_64::{__m256i, _mm256_add_epi32, _mm256_madd_epi16, _mm256_set1_epi32};
        let mut sums: [[__m256i; 4]; 2] = bytemuck::cast(*rows);
        for (k, weights) in weights.iter().enumerate() {
            let weights: [__m256i; 4] = bytemuck::cast(*weights);
            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                for (sum, weight) in sums.iter_mut().zip(weights) {
                    // SAFETY: the CPU has AVX2.
                    *sum = unsafe {
                        let input = _mm256_set1_epi32(inputs[k].cast_signed());
                        _mm256_add_epi32(*sum, _mm256_madd_epi16(input, weight))
                    };
                }
            }
        }
        *rows = bytemuck::cast(sums);
        return;
    }
    for (sums, inputs) in rows.iter_mut().zip(inputs) {
        for (&input, weights) in inputs.iter().zip(weights).filter(|(input, _)| **input != 0) {
            let input = bytemuck::cast::<u32, Inputs>(input).map(i32::from);
            for (sum, &weight) in sums.iter_mut().zip(weights) {
                let weight = bytemuck::cast::<u32, Inputs>(weight).map(i32::from);
                *sum = sum.wrapping_add(input[0] * weight[0] + input[1] * weight[1]);
            }
        }
    }
}

/// x86 has an instruction for these very weights. It needs four inputs of one row side by side.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512vnni")]
fn step_by_vnni(sums: &mut Sums, activation: &Tile, weight: &NarrowTile) {
    use core::arch::x86_64::{
        __m512i, _mm512_dpbusd_epi32, _mm512_set1_epi32, _mm512_shuffle_epi8,
    };
    use core::mem::transmute;
    let transpose: [u8; 64] = core::array::from_fn(|at| (at % 4 * 4 + at / 4 % 4) as u8);
    // SAFETY: each `transmute` is between plain data of one size.
    unsafe {
        let weights: [[__m512i; 2]; 8] = transmute(*weight);
        let mut inputs: [__m512i; 32] = transmute(*activation);
        let transpose: __m512i = transmute(transpose);
        for four in &mut inputs {
            *four = _mm512_shuffle_epi8(*four, transpose);
        }
        let inputs: [[[i32; 4]; 8]; 16] = transmute(inputs);
        // From memory, a broadcast is free.
        let inputs = core::hint::black_box(&inputs);
        for (rows, inputs) in sums.as_chunks_mut::<4>().0.iter_mut().zip(inputs) {
            let mut sums: [[__m512i; 2]; 4] = transmute(*rows);
            for (inputs, weights) in inputs.iter().zip(&weights) {
                for (sums, &input) in sums.iter_mut().zip(inputs) {
                    for (sum, &weight) in sums.iter_mut().zip(weights) {
                        *sum = _mm512_dpbusd_epi32(*sum, _mm512_set1_epi32(input), weight);
                    }
                }
            }
            *rows = transmute::<[[__m512i; 2]; 4], [[i32; 32]; 4]>(sums);
        }
    }
}

/// The fraction bits of the longest significand.
const POINT: u32 = 19;

/// What a conversion does to each column, decoded from its bias words.
#[derive(Clone, Copy)]
pub(crate) struct Scaling {
    input_bias: [i32; 32],
    exponent: [u32; 32],
    /// With [`POINT`] fraction bits.
    significand: [i32; 32],
    /// In sixteenths.
    output_bias: [u32; 32],
    wraps: bool,
    /// Whether a window that is not 0 gains half of its last bit. The one-instruction stores' do not.
    pub(crate) centres: bool,
}

/// One column's low word.
#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn bits(self, lowest: u32, count: u32) -> u32 {
        self.0 >> lowest & ((1 << count) - 1)
    }

    /// Twelve bits, of which the first is stored inverted.
    fn significand(self) -> u32 {
        (self.bits(16, 1) ^ 1) << 11 | self.bits(0, 10) << 1 | self.bits(31, 1)
    }

    fn output_bias(self) -> u32 {
        self.bits(19, 12)
    }
}

impl Scaling {
    /// Of `cvt.ub`.
    pub(crate) fn bytes(bias: &Bias, wraps: bool) -> Self {
        Self::new(bias, wraps, true, |word| {
            [word.significand() << 8, word.output_bias()]
        })
    }

    /// Of the one-instruction `:2x1` store, which wraps.
    pub(crate) fn halfwords(bias: &Bias) -> Self {
        Self::new(bias, true, false, |word| {
            [
                word.significand() << 8 | word.bits(23, 8),
                word.output_bias() & 8,
            ]
        })
    }

    /// `scale` gives a low word's significand and output bias.
    #[inline(always)]
    fn new(bias: &Bias, wraps: bool, centres: bool, scale: impl Fn(Word) -> [u32; 2]) -> Self {
        const SHAPE: u32 = 0b1101 << 15;
        let words: [u32; 32] = bytemuck::cast(bias.low);
        assert!(
            words.iter().all(|word| word & SHAPE == 0),
            "an integer bias has a shape, which is not modelled"
        );
        let words = words.map(Word);
        Self {
            input_bias: bytemuck::cast(bias.high),
            exponent: words.map(|word| word.bits(10, 5)),
            significand: words.map(|word| scale(word)[0].cast_signed()),
            output_bias: words.map(|word| scale(word)[1]),
            wraps,
            centres,
        }
    }

    /// A result of `BITS` bits.
    #[inline(always)]
    fn convert<const BITS: u32>(&self, sum: i64, column: usize) -> u32 {
        // Half as many fraction bits survive as the result has. One more below them centres.
        let fraction = BITS / 2 + 1;
        let (biased, top) = (sum + i64::from(self.input_bias[column]), BITS + fraction);
        let shifted = (biased << self.exponent[column]).cast_unsigned();
        let low = (shifted >> (32 - top)) as i32 & ((2 << top) - 2);
        // Above that come one bit for all the rest, and the sign.
        let rest = (shifted >> 33) as i32;
        let high = match biased < 0 {
            true => i32::from(rest == i32::MAX) - 2,
            false => i32::from(rest != 0),
        };
        let window = high << (top + 1) | low;
        let window = window | i32::from(self.centres & (window != 0));
        let scaled = i64::from(window) * i64::from(self.significand[column])
            + (i64::from(self.output_bias[column]) << (fraction + POINT - 4));
        let (result, most) = (
            (scaled.cast_unsigned() >> (fraction + POINT)) as i32,
            (1 << BITS) - 1,
        );
        match self.wraps {
            true => (result & most).cast_unsigned(),
            false => result.clamp(0, most).cast_unsigned(),
        }
    }
}

pub(crate) fn to_bytes(sums: &Sums, scaling: &Scaling, out: &mut [Vector; 16]) {
    fastest!(bytes, (sums: &Sums, scaling: &Scaling, out: &mut [Vector; 16]) -> ());
}

#[inline(always)]
fn bytes(sums: &Sums, scaling: &Scaling, out: &mut [Vector; 16]) {
    for (rows, out) in sums.as_chunks::<4>().0.iter().zip(out) {
        let mut words = [0_u32; 32];
        for (row, sums) in rows.iter().enumerate() {
            for (column, word) in words.iter_mut().enumerate() {
                *word |= scaling.convert::<8>(sums[column].into(), column) << (8 * row);
            }
        }
        *out = Vector::from_lanes(words);
    }
}

pub(crate) fn to_halfwords(sums: &Sums, scaling: &Scaling, out: &mut [Vector; 16]) {
    fastest!(halfwords, (sums: &Sums, scaling: &Scaling, out: &mut [Vector; 16]) -> ());
}

#[inline(always)]
fn halfwords(sums: &Sums, scaling: &Scaling, out: &mut [Vector; 16]) {
    for (rows, out) in sums.as_chunks::<4>().0.iter().zip(out) {
        let mut words = [0_u32; 32];
        for (row, [low, high]) in rows.as_chunks().0.iter().enumerate() {
            for (column, word) in words.iter_mut().enumerate() {
                let sum = i64::from(high[column]) + i64::from(low[column] >> 8);
                *word |= scaling.convert::<16>(sum, column) << (16 * row);
            }
        }
        *out = Vector::from_lanes(words);
    }
}

/// The other tests reach only the form that this CPU is best at.
#[test]
fn every_form_of_a_step_agrees() {
    let noise = |at: usize| ((at * at * 0x9E37 + at * 0x79B9) >> 7) as u8;
    let activation = bytemuck::cast(core::array::from_fn::<u8, 2048, _>(noise));
    let weight = bytemuck::cast(core::array::from_fn::<u8, 1024, _>(|at| noise(at + 999)));
    let [mut best, mut other] = [[[i32::MAX; 32]; 64]; 2];
    accumulate(&mut best, &activation, &weight);
    step(&mut other, &activation, &weight);
    assert_eq!(best, other);
}
