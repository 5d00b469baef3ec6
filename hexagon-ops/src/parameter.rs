//! One FP32 value a column, brought into VTCM.

use hvx_hmx_sys::{Vector, hot};

use crate::arena::Arena;
use crate::fault::Fault;
use crate::jobs::jobs;
use crate::lanes::{self, WORDS};
use crate::npu::Team;
use crate::{Error, Grid, GridMut};

/// Whole vectors of values in ordinary memory, or a sum of them.
#[derive(Clone, Copy)]
pub(crate) enum Parameter<'a> {
    Plain(&'a [f32]),
    /// Two rows and a constant.
    Sum([&'a [f32]; 2], f32),
}

impl Parameter<'_> {
    /// What [`Parameter::stage`] keeps of VTCM. It borrows as much again.
    pub(crate) fn bytes(&self) -> usize {
        let (Self::Plain(values) | Self::Sum([values, _], _)) = self;
        size_of_val(*values)
    }

    pub(crate) fn stage<'v>(
        &self,
        team: &Team<'_>,
        vtcm: &mut Arena<'v>,
    ) -> Result<&'v [Vector], Error> {
        match *self {
            Self::Plain(values) => Ok(fetch(team, vtcm, values)?),
            Self::Sum([first, second], constant) => {
                let sums = fetch(team, vtcm, first)?;
                let terms = &*fetch(team, &mut vtcm.lend(), second)?;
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

fn fetch<'v>(
    team: &Team<'_>,
    vtcm: &mut Arena<'v>,
    values: &[f32],
) -> Result<&'v mut [Vector], Error> {
    let vectors = vtcm.take::<Vector>(values.len() / WORDS)?;
    if !values.is_empty() {
        team.phase((), |lead| {
            lead.copy(Grid::from(values), GridMut::from(&mut *vectors))
        });
    }
    Ok(vectors)
}
