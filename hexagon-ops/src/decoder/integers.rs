//! A convolution's product in integers: [16-bit operands](super::quantise) times the stored INT8
//! weights, 64 outputs a step.
//!
//! HMX sums exactly, in 32 bits and in units of 256, but stores 16 bits at a time. No window of 16
//! bits is both safe and fine enough for sums of 10,000 terms, so it stores both halves, and HVX
//! joins and scales them. A sum is below `256 * 128 * 27 * 512`, or 2^29, so none can wrap.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use hvx_hmx_sys::{Bias, Convert, Qf32Pair, Tile, Vector, hot, hvx};

use super::halves::add_pairs;
use super::quantise::{Quantiser, ZERO_POINT};
use super::sweep::Taps;
use crate::arena::Arena;
use crate::fault::Fault;
use crate::gemm::{IntegerPanel, Linear};
use crate::jobs::jobs;
use crate::lead::Lead;
use crate::npu::Threads;
use crate::tiled::PAIRS;
use crate::{Error, lanes, parameter};

/// What 1 in a sum stands for, in products of an operand's integer and a weight's.
const SUM_UNIT: i32 = 256;
/// The tables with which HMX stores a sum's low half, and its high half.
const HALVES: [Bias; 2] = [Bias::integer(16), Bias::integer(0)];
/// Vectors in a trip of the epilogue. With more, the compiler spills qfloats.
const PART: usize = 4;
const PARTS: usize = PAIRS / PART;

type Part = [Vector; PART];

/// A result is its sum times `gain`, plus `offset`. Both are FP32, for one tile of outputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rescale {
    gain: Vector,
    offset: Vector,
}

pub(super) struct IntegerWeights<'v> {
    panel: IntegerPanel<'v>,
    halves: &'v [Bias],
    rescales: &'v [Rescale],
}

impl<'v> IntegerWeights<'v> {
    pub(super) fn load(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
        quantiser: Quantiser,
    ) -> Result<Self, Error> {
        let panel = IntegerPanel::load(threads, vtcm, linear)?;
        let halves = vtcm.take::<Bias>(HALVES.len())?;
        let rescales = vtcm.take::<Rescale>(panel.totals.len())?;
        let mut staging = vtcm.lend();
        let mut fetch = |values| parameter::fetch(threads, &mut staging, values, linear.outputs());
        let sources = [
            &*fetch(linear.base.scales)?,
            fetch(linear.bias.unwrap_or_default())?,
        ];
        let (unit, fault) = (quantiser.scale() * SUM_UNIT as f32, threads.fault());
        let fill = |(halves, rescales): (&mut [Bias], _)| {
            [halves[0], halves[1]] = HALVES;
            set_rescales(rescales, &panel, sources, unit, fault);
        };
        threads.phase(
            jobs([(&mut *halves, &mut *rescales)].into_iter(), fill),
            |_| (),
        );
        Ok(Self {
            panel,
            halves,
            rescales,
        })
    }

    /// Computes `columns` columns of each of `rows`. Each sum takes two tiles, its low half first.
    #[inline(never)]
    pub(super) fn multiply<'p>(
        &self,
        lead: &mut Lead<'_, '_>,
        rows: impl Iterator<Item = Taps<'p>>,
        columns: usize,
        sums: &mut [Tile],
    ) {
        // This store can only use bias set 0. Starting with the half whose table is there saves a load.
        let mut half = 0;
        lead.integer_bias(0, &self.halves[half]);
        let mut store = |lead: &mut Lead<'_, '_>, sum: &mut [Tile; 2]| {
            lead.store_integers(Convert::WrappedHalfwords { keep: true }, &mut sum[half]);
            half ^= 1;
            lead.integer_bias(0, &self.halves[half]);
            lead.store_integers(Convert::WrappedHalfwords { keep: false }, &mut sum[half]);
        };
        let (sums, outputs) = (sums.as_chunks_mut::<2>().0, self.rescales.len());
        for (taps, sums) in rows.zip(sums.chunks_mut(columns * outputs)) {
            for (column, sums) in sums.chunks_mut(outputs).enumerate() {
                let (pairs, odd) = sums.as_chunks_mut::<2>();
                for (weights, [first, second]) in self.panel.wide.iter().zip(pairs) {
                    taps.each(column, weights, |tiles, weights| {
                        lead.accumulate_integers(tiles, weights);
                    });
                    store(lead, first);
                    store(lead, second);
                }
                if let [last] = odd {
                    taps.each(column, self.panel.narrow, |tiles, weights| {
                        lead.accumulate_integers(tiles, weights);
                    });
                    store(lead, last);
                }
            }
        }
    }

    /// Makes whole columns of `results` from their `sums`. If it `adds`, they hold the residual.
    pub(super) fn finish(&self, results: &mut [Tile], sums: &[Tile], adds: bool, fault: &Fault) {
        let sums = Sums {
            tiles: cast_slice(&sums[..2 * results.len()]),
            rescales: self.rescales,
            done: [0; 2],
        };
        match adds {
            true => rescale_and_add(cast_slice_mut(results), sums, fault),
            false => rescale(cast_slice_mut(results), sums, fault),
        }
    }
}

/// Refuses the scales and biases that FP16 does.
#[inline(never)]
fn set_rescales(
    rescales: &mut [Rescale],
    panel: &IntegerPanel<'_>,
    [scales, bias]: [&[Vector]; 2],
    unit: f32,
    fault: &Fault,
) {
    let mut peak = Vector::zero();
    let sources = panel.totals.iter().zip(scales.iter().zip(bias));
    for (rescale, (totals, (&scale, &bias))) in hot!(32, rescales.iter_mut().zip(sources)) {
        peak = lanes::peak_of(peak, [scale, bias]);
        let gain = lanes::mul(scale, Vector::splat_sf(unit));
        // What the zero point adds to the sum.
        let excess = hvx::vw_vasl_vwr(totals.sums, (ZERO_POINT / SUM_UNIT).ilog2().cast_signed());
        let offset = lanes::sub(bias, lanes::mul(hvx::vsf_equals_vw(excess), gain));
        *rescale = Rescale { gain, offset };
    }
    fault.check_floats(peak);
    fault.check_as_halves(peak);
}

impl Rescale {
    /// The results of a vector's two pixels.
    #[inline(always)]
    fn apply(self, low: Vector, high: Vector) -> Qf32Pair {
        let result = |sum| {
            let product = hvx::vqf32_vmpy_vsfvsf(hvx::vsf_equals_vw(sum), self.gain);
            hvx::vqf32_vadd_vqf32vsf(product, self.offset)
        };
        let sums = hvx::wh_vshuffoe_vhvh(high, low);
        Qf32Pair::new(result(sums.lo), result(sums.hi))
    }
}

#[inline(never)]
fn rescale(results: &mut [Part], mut sums: Sums<'_>, fault: &Fault) {
    let mut peak = Vector::zero();
    for part in hot!(64 * PART, results) {
        let (rescale, [low, high]) = sums.next();
        for (at, pair) in part.iter_mut().enumerate() {
            *pair = hvx::vhf_equals_wqf32(rescale.apply(low[at], high[at]));
            peak = lanes::half_peak_of(peak, *pair);
        }
    }
    fault.check_halves(peak);
}

#[inline(never)]
fn rescale_and_add(results: &mut [Part], mut sums: Sums<'_>, fault: &Fault) {
    let mut peak = Vector::zero();
    for part in hot!(64 * PART, results) {
        let (rescale, [low, high]) = sums.next();
        for (at, pair) in part.iter_mut().enumerate() {
            let residual = hvx::wqf32_vmpy_vhfvhf(*pair, Vector::splat_h(lanes::HALF_ONE));
            *pair = hvx::vhf_equals_wqf32(add_pairs(rescale.apply(low[at], high[at]), residual));
            peak = lanes::half_peak_of(peak, *pair);
        }
    }
    fault.check_halves(peak);
}

/// Walks through the sums of many columns, and round and round their constants.
struct Sums<'a> {
    /// `[tile][half][part]`.
    tiles: &'a [[[Part; PARTS]; 2]],
    rescales: &'a [Rescale],
    /// Parts so far, in all and in this column.
    done: [usize; 2],
}

impl<'a> Sums<'a> {
    #[inline(always)]
    fn next(&mut self) -> (Rescale, [&'a Part; 2]) {
        let [all, own] = self.done;
        let ends_column = own + 1 == self.rescales.len() * PARTS;
        self.done = [all + 1, if ends_column { 0 } else { own + 1 }];
        let [low, high] = &self.tiles[all / PARTS];
        (
            self.rescales[own / PARTS],
            [&low[all % PARTS], &high[all % PARTS]],
        )
    }
}
