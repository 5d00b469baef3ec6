//! One FP32 value a column, brought into VTCM.

use hvx_hmx_sys::{Vector, hot};

use crate::arena::Arena;
use crate::fault::Fault;
use crate::jobs::jobs;
use crate::lanes::{self, WORDS};
use crate::npu::Team;
use crate::pipeline::clear;
use crate::{Error, Grid, GridMut};

/// Values in ordinary memory, or a sum of them.
#[derive(Clone, Copy)]
pub(crate) enum Parameter<'a> {
    /// Whole vectors.
    Plain(&'a [f32]),
    /// So many values, in whole vectors: two rows and a constant. A short row is padded with zeros.
    Sum(usize, [&'a [f32]; 2], f32),
}

impl<'a> Parameter<'a> {
    /// `values`, which may be missing, plus `constant`. Even 0 is added, since that checks them.
    pub(crate) fn offset(len: usize, values: Option<&'a [f32]>, constant: f32) -> Self {
        Self::Sum(len, [values.unwrap_or_default(), &[]], constant)
    }

    /// What [`Parameter::stage`] keeps of VTCM. It borrows as much again.
    pub(crate) fn bytes(&self) -> usize {
        match *self {
            Self::Plain(values) => size_of_val(values),
            Self::Sum(len, ..) => len * size_of::<f32>(),
        }
    }

    pub(crate) fn stage<'v>(
        &self,
        team: &Team<'_>,
        vtcm: &mut Arena<'v>,
    ) -> Result<&'v [Vector], Error> {
        match *self {
            Self::Plain(values) => Ok(fetch(team, vtcm, values, values.len())?),
            Self::Sum(len, [[], []], 0.0) => Ok(fetch(team, vtcm, &[], len)?),
            Self::Sum(len, [first, second], constant) => {
                let sums = fetch(team, vtcm, first, len)?;
                let terms = &*fetch(team, &mut vtcm.lend(), second, len)?;
                let fault = team.fault();
                let add = |sums| add_terms(sums, terms, constant, fault);
                team.phase(jobs([&mut *sums].into_iter(), add), |_| ());
                Ok(sums)
            }
        }
    }
}

#[inline(never)]
fn add_terms(sums: &mut [Vector], terms: &[Vector], constant: f32, fault: &Fault) {
    let mut peak = Vector::zero();
    for (sum, &term) in hot!(32, sums.iter_mut().zip(terms)) {
        peak = lanes::peak_of(peak, [*sum, term]);
        *sum = lanes::add(lanes::add(*sum, term), Vector::splat_sf(constant));
    }
    fault.check_floats(peak);
}

/// Brings `values` into VTCM, padded with zeros to `len`, which is whole vectors.
pub(crate) fn fetch<'v>(
    team: &Team<'_>,
    vtcm: &mut Arena<'v>,
    values: &[f32],
    len: usize,
) -> Result<&'v mut [Vector], Error> {
    let vectors = vtcm.take::<Vector>(len / WORDS)?;
    if values.len() < len {
        let padding = &mut vectors[values.len() / WORDS..];
        team.phase(jobs([padding].into_iter(), clear), |_| ());
    }
    if !values.is_empty() {
        let to: &mut [f32] = &mut bytemuck::cast_slice_mut(vectors)[..values.len()];
        team.phase((), |lead| lead.copy(Grid::from(values), GridMut::from(to)));
    }
    Ok(vectors)
}
