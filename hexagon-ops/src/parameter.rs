//! One FP32 value a column, brought into VTCM.

use hvx_hmx_sys::{Vector, hot, hvx};

use crate::arena::Arena;
use crate::fault::Fault;
use crate::jobs::jobs;
use crate::lanes::{self, WORDS};
use crate::npu::Threads;
use crate::pipeline::clear;
use crate::{Error, Grid, GridMut, Npu};

/// Values in ordinary memory.
#[derive(Clone, Copy)]
pub(crate) enum Parameter<'a> {
    /// Whole vectors.
    Plain(&'a [f32]),
    /// So many values, in whole pairs of vectors, each plus a constant. Missing values count as
    /// zeros. Even 0 is added, since that checks them.
    Offset(usize, &'a [f32], f32),
}

impl Parameter<'_> {
    /// What [`Parameter::stage`] takes of VTCM.
    pub(crate) fn bytes(&self) -> usize {
        match *self {
            Self::Plain(values) => size_of_val(values),
            Self::Offset(len, ..) => len * size_of::<f32>(),
        }
    }

    pub(crate) fn stage<'v>(
        &self,
        threads: &Threads<'_>,
        vtcm: &mut Arena<'v>,
    ) -> Result<&'v [Vector], Error> {
        match *self {
            Self::Plain(values) => Ok(fetch(threads, vtcm, values, values.len())?),
            Self::Offset(len, [], 0.0) => Ok(fetch(threads, vtcm, &[], len)?),
            Self::Offset(len, values, constant) => {
                let (vectors, fault) = (fetch(threads, vtcm, values, len)?, threads.fault());
                let add = |vectors| add_and_check(vectors, constant, fault);
                threads.phase(jobs([&mut *vectors].into_iter(), add), |_| ());
                Ok(vectors)
            }
        }
    }
}

#[inline(never)]
fn add_and_check(values: &mut [Vector], constant: f32, fault: &Fault) {
    let (constant, mut peak) = (Vector::splat_sf(constant), Vector::zero());
    for two in hot!(64, values.as_chunks_mut::<2>().0) {
        peak = lanes::peak_of(peak, *two);
        *two = [lanes::add(two[0], constant), lanes::add(two[1], constant)];
    }
    fault.check_floats(peak);
}

/// Brings `values` into VTCM, padded with zeros to `len`, which is whole vectors.
pub(crate) fn fetch<'v>(
    threads: &Threads<'_>,
    vtcm: &mut Arena<'v>,
    values: &[f32],
    len: usize,
) -> Result<&'v mut [Vector], Error> {
    let vectors = vtcm.take::<Vector>(len / WORDS)?;
    if values.len() < len {
        let padding = &mut vectors[values.len() / WORDS..];
        threads.phase(jobs([padding].into_iter(), clear), |_| ());
    }
    if !values.is_empty() {
        let to: &mut [f32] = &mut bytemuck::cast_slice_mut(vectors)[..values.len()];
        threads.phase((), |lead| lead.copy(Grid::from(values), GridMut::from(to)));
    }
    Ok(vectors)
}

/// The power of two of the largest magnitude among `values`, which are whole vectors.
pub(crate) fn largest_power(npu: &mut Npu<'_>, values: &[f32]) -> Result<f32, Error> {
    let (threads, mut vtcm) = npu.parts();
    let (vectors, mut power) = (&*fetch(&threads, &mut vtcm, values, values.len())?, 0.0);
    let find = |power: &mut f32| *power = find_largest_power(vectors);
    threads.phase(jobs([&mut power].into_iter(), find), |_| ());
    Ok(power)
}

#[inline(never)]
fn find_largest_power(vectors: &[Vector]) -> f32 {
    // Infinity's bits are the exponent's mask. Positive floats order as integers.
    let (mask, mut largest) = (Vector::splat_sf(f32::INFINITY), Vector::zero());
    for &vector in hot!(32, vectors) {
        largest = hvx::vw_vmax_vwvw(largest, hvx::v_vand_vv(vector, mask));
    }
    for bytes in [64, 32, 16, 8, 4] {
        largest = hvx::vw_vmax_vwvw(largest, hvx::v_vror_vr(largest, bytes));
    }
    f32::from_bits(hvx::r_vextract_vr(largest, 0).cast_unsigned())
}
