//! Shares each output column's scale between its FP16 weights, HMX and the epilogue.
//!
//! A scale may be far outside FP16's range. So the weights keep only its significand, and its
//! power of two is applied after the sum.

use bytemuck::{Pod, Zeroable};
use hvx_hmx_sys::{Bias, Vector, hot, hvx};

use super::linear::Linear;
use crate::Error;
use crate::arena::Arena;
use crate::dequant::Multiplier;
use crate::fault::Fault;
use crate::jobs::{Jobs, jobs};
use crate::lanes::{self, mul};
use crate::npu::Threads;
use crate::parameter;

/// INT8 values times inputs of unit size add up to about this. With deferred scaling HMX divides by
/// it before it stores FP16, so a sum may be 65,504 times larger.
pub(super) const HEADROOM: f32 = 4096.0;
/// Scales below this count as this, in choosing a power of two.
pub(super) const LEAST_POWER: f32 = 1.0 / (1_u64 << 60) as f32;
/// The powers of two that are normal FP16 numbers.
const HALF_POWERS: [f32; 2] = [1.0 / 16384.0, 32768.0];
const DEFERRED_POWERS: [f32; 2] = [LEAST_POWER, 1.0 / LEAST_POWER];
const COLUMNS_PER_JOB: usize = 8;

/// What HMX stores.
#[derive(Clone, Copy)]
pub(crate) enum Scaling<'v> {
    /// The result, with its bias.
    Whole,
    /// A value near 1, which the epilogue scales in FP32, with this gate if there is one.
    Deferred(Option<&'v [Vector]>),
}

/// The constants of one column tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Column {
    pub(crate) bias: Bias,
    pub(super) base: Multiplier,
    pub(super) adapter: Multiplier,
    /// With deferred scaling, the result is what HMX stored times `gain`, plus `offset`.
    pub(super) gain: Vector,
    pub(super) offset: Vector,
}

/// Fills `columns` for `linear`.
pub(super) fn prepare(
    threads: &Threads<'_>,
    mut vtcm: Arena<'_>,
    linear: &Linear<'_>,
    scaling: Scaling<'_>,
    columns: &mut [Column],
) -> Result<(), Error> {
    let sources = Sources::fetch(threads, &mut vtcm, linear)?;
    threads.phase(sources.jobs(scaling, columns, threads.fault()), |_| ());
    Ok(())
}

/// The base scales, the adapter's scales and the bias, each with a factor.
pub(super) struct Sources<'v>([(&'v [Vector], f32); 3]);

impl<'v> Sources<'v> {
    pub(super) fn fetch(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
        linear: &Linear<'_>,
    ) -> Result<Self, Error> {
        let mut fetch = |values: &[f32]| {
            parameter::fetch(threads, vtcm, values, linear.outputs()).map(|vectors| &*vectors)
        };
        // What is missing is the base scales times zero.
        let base = (fetch(linear.base.scales)?, linear.base.gain);
        let mut optional = |values: Option<(&[f32], f32)>| {
            values.map_or(Ok((base.0, 0.0)), |(values, gain)| {
                fetch(values).map(|values| (values, gain))
            })
        };
        let adapter = optional(linear.up().map(|up| (up.scales, up.gain)))?;
        let bias = optional(linear.bias.map(|bias| (bias, 1.0)))?;
        Ok(Self([base, adapter, bias]))
    }

    /// Jobs that fill `columns`.
    pub(super) fn jobs(
        &self,
        scaling: Scaling<'_>,
        columns: &mut [Column],
        fault: &Fault,
    ) -> impl Jobs {
        let work = move |(job, columns): (usize, &mut [Column])| {
            let first = job * COLUMNS_PER_JOB;
            let sources = Sources(self.0.map(|(values, gain)| (&values[first..], gain)));
            match scaling {
                Scaling::Whole => set_whole(columns, &sources, fault),
                Scaling::Deferred(gate) => {
                    set_deferred(columns, &sources, fault);
                    if let Some(gate) = gate {
                        apply_gate(columns, &gate[first..]);
                    }
                }
            }
        };
        jobs(columns.chunks_mut(COLUMNS_PER_JOB).enumerate(), work)
    }

    /// What HMX stores in column tile `at` is the sum of the base matrix's INT8 values times their
    /// inputs, times the first of these, plus the second.
    #[inline(always)]
    pub(super) fn stored(&self, at: usize, scaling: Scaling<'_>) -> [Vector; 2] {
        let [base, adapter, bias] = self.read(at, &mut Vector::zero());
        if let Scaling::Whole = scaling {
            return [base, bias];
        }
        let [_, inverse] = shared_power([base, adapter], DEFERRED_POWERS);
        let scale = mul(mul(base, inverse), Vector::splat_sf(1.0 / HEADROOM));
        [scale, lanes::opaque_zero()]
    }

    /// Column tile `at` of each. `peak` takes in what was read.
    #[inline(always)]
    fn read(&self, at: usize, peak: &mut Vector) -> [Vector; 3] {
        let mut values = [Vector::zero(); 3];
        for (value, (source, gain)) in values.iter_mut().zip(self.0) {
            *peak = largest(*peak, source[at]);
            *value = mul(source[at], Vector::splat_sf(gain));
        }
        values
    }
}

#[inline(never)]
fn set_whole(columns: &mut [Column], sources: &Sources<'_>, fault: &Fault) {
    let [mut read, mut used] = [Vector::zero(); 2];
    for (at, column) in hot!(32, columns.iter_mut().enumerate()) {
        let [base, adapter, bias] = sources.read(at, &mut read);
        used = largest(lanes::peak_of(used, [base, adapter]), bias);
        let power = column.set_multipliers([base, adapter], HALF_POWERS);
        column.set_hmx(power, lanes::narrow_twice(bias));
    }
    fault.check_floats(read);
    fault.check_as_halves(used);
}

#[inline(never)]
fn set_deferred(columns: &mut [Column], sources: &Sources<'_>, fault: &Fault) {
    let mut read = Vector::zero();
    for (at, column) in hot!(32, columns.iter_mut().enumerate()) {
        let [base, adapter, bias] = sources.read(at, &mut read);
        let power = column.set_multipliers([base, adapter], DEFERRED_POWERS);
        column.set_hmx(Vector::splat_sf(1.0 / HEADROOM), Vector::zero());
        (column.gain, column.offset) = (mul(power, Vector::splat_sf(HEADROOM)), bias);
    }
    fault.check_floats(read);
}

/// Makes HMX store sums unchanged.
#[inline(never)]
pub(super) fn set_identity(columns: &mut [Column]) {
    for column in hot!(32, columns) {
        column.set_hmx(Vector::splat_sf(1.0), Vector::zero());
    }
}

#[inline(never)]
fn apply_gate(columns: &mut [Column], gate: &[Vector]) {
    for (column, &gate) in hot!(32, columns.iter_mut().zip(gate)) {
        (column.gain, column.offset) = (mul(column.gain, gate), mul(column.offset, gate));
    }
}

impl Column {
    /// Divides both scales by the larger one's power of two, kept in `range`, and returns it.
    #[inline(always)]
    fn set_multipliers(&mut self, [base, adapter]: [Vector; 2], range: [f32; 2]) -> Vector {
        let [power, inverse] = shared_power([base, adapter], range);
        self.base = Multiplier::new(mul(base, inverse));
        self.adapter = Multiplier::new(mul(adapter, inverse));
        power
    }

    /// `power` is a normal FP16 power of two, as FP32. `bias` is FP16, in each word's high half.
    #[inline(always)]
    fn set_hmx(&mut self, power: Vector, bias: Vector) {
        // To FP16 in the low half: from an exponent bias of 127 to 15, and from 23 fraction bits to 10.
        let scale = hvx::vuw_vlsr_vuwr(
            hvx::vw_vsub_vwvw(power, Vector::splat_w((127 - 15) << 23)),
            13,
        );
        let bias = hvx::v_vand_vv(bias, Vector::splat_w(0xFFFF_0000));
        self.bias = Bias {
            low: hvx::v_vor_vv(scale, bias),
            high: Vector::zero(),
        };
    }
}

/// The larger scale's power of two, kept in `range`, and its inverse.
#[inline(always)]
fn shared_power([base, adapter]: [Vector; 2], range: [f32; 2]) -> [Vector; 2] {
    // Infinity's bits are the exponent's mask. Positive floats order as integers.
    let power = hvx::v_vand_vv(largest(base, adapter), Vector::splat_sf(f32::INFINITY));
    let power = hvx::vw_vmin_vwvw(
        hvx::vw_vmax_vwvw(power, Vector::splat_sf(range[0])),
        Vector::splat_sf(range[1]),
    );
    // Mirroring the exponent about that of 1 inverts a power of two.
    let inverse = hvx::vw_vsub_vwvw(Vector::splat_w(2 * 1_f32.to_bits()), power);
    [power, inverse]
}

#[inline(always)]
fn largest(a: Vector, b: Vector) -> Vector {
    hvx::vw_vmax_vwvw(lanes::magnitudes(a), lanes::magnitudes(b))
}
