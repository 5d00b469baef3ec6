//! Chooses among candidates: each is checked against a known answer, then timed.

use std::time::{Duration, Instant};

use half::f16;
use heterovdiff_reference::Rng;

use super::{Buffer, Error, Launcher, Result};
use crate::decoder::BANKS;
use crate::{Plan, Role};

/// The scale of a workload on a fast device.
pub(super) const FULL_SCALE: usize = 64;
/// A slower device gets a smaller workload, which takes about this long.
const LONG_ENOUGH: Duration = Duration::from_millis(10);
/// Rates this close are a tie, which the likelier candidate wins. Otherwise noise would choose.
const TIE: f64 = 0.02;
/// What a candidate's rate is marked down by if it spills. Spilled registers travel through the caches,
/// which a short trial has to itself.
const SPILL_PENALTY: f64 = 0.05;

/// One candidate's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// What was tried, such as `GEMM 64x64-8x4-staged`.
    pub candidate: String,
    /// The operations a second that it reached, or why it was dropped.
    pub outcome: Result<f64>,
    /// A lane's private memory in the busiest kernel, as the driver reports it. On a GPU these are
    /// spilled registers.
    pub spilled_bytes: usize,
}

impl Trial {
    fn score(&self) -> Option<f64> {
        let penalty = if self.spilled_bytes > 0 {
            SPILL_PENALTY
        } else {
            0.0
        };
        Some(self.outcome.as_ref().ok()? * (1.0 - penalty))
    }
}

/// The first of `trials` that ties with the best, or else the first one's error.
fn winner(trials: &[Trial]) -> Result<usize> {
    let best = trials.iter().filter_map(Trial::score).fold(0.0, f64::max);
    let ties = |trial: &Trial| {
        trial
            .score()
            .is_some_and(|score| score >= best * (1.0 - TIE))
    };
    trials.iter().position(ties).ok_or_else(|| {
        let first = trials.iter().find_map(|trial| trial.outcome.clone().err());
        first.unwrap_or_else(|| Error::WrongAnswer("there is no candidate".into()))
    })
}

/// One way to do some work.
pub(crate) trait Candidate: Copy {
    fn label(&self) -> String;

    /// Demands a known answer of it.
    fn check(&self, launcher: &mut Launcher) -> Result<()>;

    /// What is timed. At a `scale` of [`FULL_SCALE`] it fills `units` compute units several times over.
    fn workload(&self, units: usize, scale: usize) -> Result<Plan>;

    /// Its source, on which a cached choice depends.
    fn sources(&self) -> Result<Vec<String>> {
        Ok(sources_of(&self.workload(1, 1)?))
    }
}

pub(super) fn sources_of(plan: &Plan) -> Vec<String> {
    let programs = plan.programs().iter();
    Vec::from_iter(programs.map(|program| format!("{} {}", program.options, program.source)))
}

/// The size and the buffers on which a contest's candidates are timed.
struct Workload {
    scale: usize,
    buffers: Vec<(&'static str, Buffer)>,
}

impl Launcher {
    /// Tries all `candidates`, which have the likeliest first, and adds them to `trials`.
    pub(crate) fn contest<C: Candidate>(
        &mut self,
        candidates: &[C],
        trials: &mut Vec<Trial>,
    ) -> Result<C> {
        let (first, mut workload) = (trials.len(), None);
        for candidate in candidates {
            let measured = self.trial(candidate, &mut workload);
            if measured.is_err() {
                // If even a small copy fails now, the fault is the device's and not the candidate's.
                self.upload(&[0_u32])?;
            }
            trials.push(Trial {
                candidate: candidate.label(),
                spilled_bytes: measured.as_ref().map_or(0, |&(_, bytes)| bytes),
                outcome: measured.map(|(rate, _)| rate),
            });
        }
        Ok(candidates[winner(&trials[first..])?])
    }

    /// The rate and the spilled bytes. The first candidate that is right sizes the `workload` for the rest.
    fn trial(
        &mut self,
        candidate: &impl Candidate,
        workload: &mut Option<Workload>,
    ) -> Result<(f64, usize)> {
        candidate.check(self)?;
        let units = self.device.compute_units;
        let mut scale = 1;
        let Workload { scale, buffers } = loop {
            if let Some(workload) = workload {
                break workload;
            }
            let plan = candidate.workload(units, scale)?;
            let buffers = self.random_buffers(&plan)?;
            if scale == FULL_SCALE || self.fastest(&plan, &buffers)? >= LONG_ENOUGH {
                *workload = Some(Workload { scale, buffers });
            }
            scale *= 2;
        };
        let plan = candidate.workload(units, *scale)?;
        let seconds = self.fastest(&plan, buffers)?.as_secs_f64().max(1e-9);
        let spilled = self.spilled_bytes(&plan);
        let dispatches = plan.dispatches().iter().zip(spilled).rev();
        let busiest = dispatches.max_by_key(|(dispatch, _)| dispatch.operations);
        Ok((
            plan.operations() as f64 / seconds,
            busiest.map_or(0, |(_, bytes)| bytes),
        ))
    }

    /// The best of three runs, of which the first finds the dispatches' pace.
    fn fastest(&mut self, plan: &Plan, buffers: &[(&'static str, Buffer)]) -> Result<Duration> {
        let named: Vec<_> = buffers
            .iter()
            .map(|(name, buffer)| (*name, buffer))
            .collect();
        (0..3).try_fold(Duration::MAX, |fastest, _| {
            let started = Instant::now();
            let timing = self.run(plan, &named)?;
            Ok(fastest.min(if self.profiling {
                timing.dispatches.iter().sum()
            } else {
                started.elapsed()
            }))
        })
    }

    /// Normal FP16 values, or where INT8 values lie among their scales, words that can be either.
    fn random_buffers(&self, plan: &Plan) -> Result<Vec<(&'static str, Buffer)>> {
        let mut rng = Rng::new(5);
        let halves: Vec<f16> = (0..10_007).map(|_| f16::from_f32(rng.gaussian())).collect();
        // As FP32 these lie between 2^-15 and 2^-13, and three of their bytes are random.
        let words: Vec<u32> = (0..10_007)
            .map(|_| 0x3800_0000 | rng.bits() as u32 >> 8)
            .collect();
        let own = plan
            .buffers()
            .iter()
            .filter(|need| matches!(need.role, Role::Input | Role::Output));
        own.map(|need| {
            let buffer = match need.name {
                "output" => self.buffer(need.bytes),
                name if name == "weights" || BANKS.contains(&name) => {
                    self.repeated(&words, need.bytes / 4)
                }
                _ => self.repeated(&halves, need.bytes / 2),
            };
            Ok((need.name, buffer?))
        })
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rate of 0 stands for a candidate that was dropped.
    fn winner_of(results: &[(f64, usize)]) -> Result<usize> {
        let trial = |&(rate, spilled_bytes): &(f64, usize)| Trial {
            candidate: String::new(),
            outcome: (rate > 0.0).then_some(rate).ok_or(Error::Frozen),
            spilled_bytes,
        };
        winner(&Vec::from_iter(results.iter().map(trial)))
    }

    #[test]
    fn a_later_or_a_spilling_candidate_must_be_clearly_faster() {
        assert_eq!(winner_of(&[(100.0, 0), (101.5, 0)]), Ok(0));
        assert_eq!(winner_of(&[(100.0, 0), (101.5, 0), (103.0, 0)]), Ok(1));
        assert_eq!(winner_of(&[(102.0, 16), (100.0, 0)]), Ok(1));
        assert_eq!(winner_of(&[(100.0, 0), (110.0, 16)]), Ok(1));
        assert_eq!(winner_of(&[(0.0, 0), (1.0, 16)]), Ok(1));
        assert_eq!(winner_of(&[(0.0, 0)]), Err(Error::Frozen));
    }
}
