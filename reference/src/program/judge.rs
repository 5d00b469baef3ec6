//! Compares what a run left in its buffers with FP64.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt;

use heterovdiff_layout::program::{Kind, Op, Operation, Place, Select, Tensor};

use super::bound::chain;
use super::case::Run;
use super::groups::products;
use super::values::{Index, Values, address, indices, load, round};
use super::{Case, Engine, Measure};
use crate::bounds;
use crate::metrics::{relative_l1, relative_l2};
use crate::ops::dot;

/// A mean over a large result would hide one wrong value, so none may be off by more than this many
/// bounds, relative to the values around it.
const OUTLIER: f64 = 20.0;
/// So few values may all be near 0 by chance. They are measured against their operands' size of 1.
const FEW_VALUES: usize = 64;

/// The error of a result against FP64.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measured {
    /// How it is measured.
    pub measure: Measure,
    /// What was found.
    pub error: f64,
    /// What is allowed.
    pub bound: f64,
}

impl Measured {
    /// Of a run that has no result to measure.
    pub(super) const NONE: Self = Self {
        measure: Measure::RelativeL2,
        error: 0.0,
        bound: 0.0,
    };

    /// Whether the error is within its bound.
    #[must_use]
    pub fn holds(&self) -> bool {
        self.error <= self.bound
    }

    /// Whether there was nothing to measure, because the case had to be refused, and was.
    #[must_use]
    pub fn is_refusal(&self) -> bool {
        *self == Self::NONE
    }

    pub(super) fn within_bound(self) -> Result<Self, Fault> {
        let fault = || Fault(format!("{self}"));
        self.holds().then_some(self).ok_or_else(fault)
    }

    pub(super) fn or_worse(self, other: Self) -> Self {
        let is_closer = other.error * self.bound >= self.error * other.bound && !other.is_refusal();
        if self.holds() && (is_closer || !other.holds()) {
            other
        } else {
            self
        }
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (measure, error, bound) = (self.measure, self.error, self.bound);
        match measure {
            _ if self.is_refusal() => f.write_str("refused, as it must be"),
            Measure::Misrounded => write!(f, "{error} {measure}"),
            _ => write!(f, "{measure} {error:.2e}, at most {bound:.2e}"),
        }
    }
}

/// What an engine did wrong in a [`Case`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault(String);

impl Fault {
    pub(super) fn in_run(number: usize, lengths: &[usize], what: &str) -> Self {
        Self(format!("run {number}, with lengths {lengths:?}: {what}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl core::error::Error for Fault {}

/// One value of a result.
struct Pair {
    index: Index,
    found: f64,
    expected: f64,
    /// The root mean square of its row.
    row_size: f64,
}

pub(super) struct Judge<'a> {
    case: &'a Case,
    engine: Engine,
    run: &'a Run,
    found: &'a [&'a mut [u8]],
    /// For each byte of each slot, whether a cache or a result that has been judged holds it.
    claimed: Vec<Vec<bool>>,
}

impl<'a> Judge<'a> {
    pub fn new(
        case: &'a Case,
        engine: Engine,
        run: &'a Run,
        found: &'a [&'a mut [u8]],
        caches: &[Tensor],
    ) -> Self {
        let mut claimed: Vec<_> = found.iter().map(|one| vec![false; one.len()]).collect();
        for cache in caches {
            claimed[cache.place.slot().unwrap_or(0)][cache.bytes(&[])].fill(true);
        }
        Self {
            case,
            engine,
            run,
            found,
            claimed,
        }
    }

    /// `results` has each operation's, in FP64.
    pub fn judge(mut self, results: &[Values]) -> Result<Measured, String> {
        let operations: Vec<_> = self.run.program().operations().collect();
        let mut worst = Measured::NONE;
        // From the end, since a value is judged as the result of the last operation to write it.
        for (number, operation) in operations.iter().enumerate().rev() {
            let pairs = self.claim(&operation.output, &results[number]);
            if !pairs.is_empty() {
                worst = worst.or_worse(match &operation.op {
                    Op::Select(op) if self.case.measure.is_none() => {
                        self.selection(number, op, results, &pairs)?
                    }
                    _ => self.measure(number, operation, &pairs)?,
                });
            }
        }
        for (slot, before) in self.run.buffers.iter().enumerate() {
            let (after, claimed) = (&self.found[slot], &self.claimed[slot]);
            if let Some(at) = (0..before.len()).find(|&at| !claimed[at] && before[at] != after[at])
            {
                return Err(format!(
                    "byte {at} of slot {slot} is no result, and changed"
                ));
            }
        }
        Ok(worst)
    }

    /// The values of `output` that no later operation has written over.
    fn claim(&mut self, output: &Tensor, expected: &Values) -> Vec<Pair> {
        let (Place::Buffer(slot), mut pairs) = (output.place, Vec::new()) else {
            return Vec::new();
        };
        let rows = expected.data.chunks(expected.width());
        let rows = rows.flat_map(|row| row.iter().zip(core::iter::repeat(root_mean_square(row))));
        // Only an append has fewer tokens than its output, and they go last.
        let first = output.shape.tokens.at(&self.run.lengths) - expected.sizes[1];
        for (mut index, (&expected, row_size)) in indices(expected.sizes).zip(rows) {
            index[1] += first;
            let at = address(output, index);
            let claimed = &mut self.claimed[slot][at..][..output.element.bytes()];
            if !claimed.contains(&true) {
                pairs.push(Pair {
                    index,
                    found: load(output.element, &self.found[slot][at..]),
                    expected,
                    row_size,
                });
            }
            claimed.fill(true);
        }
        pairs
    }

    /// Rounding may swap keys whose scores are nearly equal, so the flags need not be the reference's.
    fn selection(
        &self,
        number: usize,
        op: &Select,
        results: &[Values],
        pairs: &[Pair],
    ) -> Result<Measured, String> {
        let [queries, keys] = [op.queries, op.keys].map(|tensor| match tensor.maker() {
            Some(maker) => results[maker].clone(),
            None => Values::load(&tensor, self.found[tensor.place.slot().unwrap_or(0)], &[]),
        });
        let (scores, mut error) = (products(&queries, &keys), 0_f64);
        for row in pairs.chunks(keys.sizes[1]) {
            let flagged = |flag: f64| {
                let pairs = row.iter().filter(move |pair| pair.found == flag);
                pairs.map(|pair| scores.at(pair.index))
            };
            let counts = [1.0, 0.0].map(|flag| flagged(flag).count());
            if counts != [op.count, row.len() - op.count] {
                let ([ones, zeros], at) = (counts, row[0].index);
                return Err(format!(
                    "operation {number} (select) gave {ones} ones and {zeros} zeros from {at:?} on"
                ));
            }
            let worst_taken = flagged(1.0).fold(f64::MAX, f64::min);
            let best_left = flagged(0.0).fold(worst_taken, f64::max);
            // So few scores may all be near 0 by chance, as in `measure`.
            let is_few = row.len() < FEW_VALUES;
            let least = libm::sqrt(keys.sizes[3] as f64) * f64::from(is_few);
            let sizes = row.iter().map(|pair| scores.at(pair.index).abs());
            // `max` passes over the NaN of a row of zeros.
            error = error.max((best_left - worst_taken) / sizes.fold(least, f64::max));
        }
        Ok(Measured {
            measure: Measure::Inversion,
            error,
            bound: chain(self.engine, self.run.program(), number),
        })
    }

    fn measure(&self, number: usize, last: &Operation, pairs: &[Pair]) -> Result<Measured, String> {
        let (kind, element) = (last.op.kind(), last.output.element);
        let measure = self.case.measure.unwrap_or(match kind {
            Kind::Attention => Measure::RelativeL1,
            _ => Measure::RelativeL2,
        });
        // Large scores in INT8 can swap a query's two best keys, so only their mean error is bounded.
        // The GPU redoes such queries.
        let is_int8 = matches!(self.engine, Engine::NpuInt8);
        let (bound, outlier) = if self.case.has_large_scores && is_int8 {
            (bounds::ATTENTION_LARGE_SCORES_GPU, f64::MAX)
        } else {
            let bound = chain(self.engine, self.run.program(), number);
            (bound, OUTLIER * bound)
        };

        let count = |(_, x): (_, Tensor)| x.shape.at(&self.run.lengths).iter().product();
        let distinct = last.op.inputs().map(count).fold(0, usize::max);
        let is_few = distinct.min(pairs.len()) < FEW_VALUES;
        let (found, expected): (Vec<_>, Vec<_>) =
            pairs.iter().map(|x| (x.found, x.expected)).unzip();
        let size = root_mean_square(&expected).max(is_few.into());

        let is_near = |pair: &&Pair| {
            let around = size.max(pair.row_size).max(pair.expected.abs());
            (pair.found - pair.expected).abs() <= outlier * around
        };
        let mut far = pairs.iter().filter(|pair| !is_near(pair));
        if let Some(pair) = far.next() {
            return Err(format!(
                "operation {number} ({}) gave {:e} for {:e} at {:?}, and {} more of {} are far out",
                kind.name(),
                pair.found,
                pair.expected,
                pair.index,
                far.count(),
                pairs.len()
            ));
        }

        let errors = pairs.iter().map(|pair| pair.found - pair.expected);
        let error = match measure {
            Measure::Worst => {
                let relative = errors.zip(&expected).map(|(error, x)| (error / x).abs());
                // `max` passes over the NaN of an exact zero.
                relative.fold(0.0, f64::max)
            }
            Measure::Misrounded => {
                let is_wrong =
                    |x: &&Pair| x.found.to_bits() != round(element, x.expected).to_bits();
                pairs.iter().filter(is_wrong).count() as f64
            }
            _ if is_few => root_mean_square(&errors.collect::<Vec<_>>()) / size,
            Measure::RelativeL1 => relative_l1(&found, &expected),
            _ => relative_l2(&found, &expected),
        };
        let is_exact = measure == Measure::Misrounded;
        Ok(Measured {
            measure,
            error,
            bound: if is_exact { 0.0 } else { bound },
        })
    }
}

fn root_mean_square(values: &[f64]) -> f64 {
    libm::sqrt(dot(values, values) / values.len() as f64)
}
