//! Plans each video: the rates give the balanced cut, and measured periods say how much of it pays.

use super::drift::Drift;
use super::ladder::{LONGEST_WAIT, Ladder, TOP};
use super::signs::{Sign, Signs};
use super::{Span, Stage};
use crate::Engine;
use crate::plan::{EngineRates, Plan, Rates, least};

/// The share of the period that a new cut must save. Below it, noise would move the cut to and fro.
const WORTH_MOVING: f64 = 0.02;
/// The share of a deadline that is left for deeper throttling, once the NPU has slowed that much.
const SPARE: f64 = 0.1;
/// No plan is tried whose period, at the fastest rates seen, is longer than this many of the best.
/// So a whole video never goes to an emulated NPU, but may go to one that was probed while throttled.
const DEAREST_TRIAL: f64 = 3.0;

/// The work between two hand-offs: the end of one video, and beside it the start of the next. When
/// the cut moves that is not one video's worth, so a round's time counts only for its work.
#[derive(Default)]
struct Round {
    start: f64,
    /// What the engines finished, in the NPU's seconds at its initial rates.
    work: f64,
    /// The most that a stage of the GPU, and one of the NPU, took over its expected time.
    changes: [Option<f64>; 2],
    /// The same for the NPU's decode by itself.
    npu_decode: Option<f64>,
    has_gpu_decode: bool,
    has_failure: bool,
}

pub(super) struct Tuner {
    initial: Rates,
    whole_deadline: Option<f64>,
    /// What the engines have of it.
    pub(super) deadline: Option<f64>,
    /// The GPU's and the NPU's.
    drifts: [Drift; 2],
    /// The best plan if the cut did not change the rates.
    balanced: Plan,
    ladder: Ladder,
    round: Round,
    /// The rounds in a row whose time said little of their plan.
    odd_rounds: usize,
    signs: Signs,
    pub(super) plan: Plan,
}

impl Tuner {
    pub(super) fn new(initial: Rates, deadline: Option<f64>) -> crate::Result<Self> {
        let plan = Plan::best(&initial, deadline)?;
        Ok(Self {
            initial,
            whole_deadline: deadline,
            deadline,
            drifts: Default::default(),
            balanced: plan,
            ladder: Ladder::new(TOP),
            round: Round::default(),
            odd_rounds: 0,
            signs: Signs::default(),
            plan,
        })
    }

    pub(super) fn rates(&self) -> Rates {
        self.rates_by(Drift::now)
    }

    fn rates_by(&self, apply: fn(&Drift, EngineRates) -> EngineRates) -> Rates {
        Rates {
            gpu: apply(&self.drifts[0], self.initial.gpu),
            npu: apply(&self.drifts[1], self.initial.npu),
            ..self.initial
        }
    }

    pub(super) fn observe(&mut self, span: &Span) {
        let sample = span.seconds() / span.stage.seconds(&self.initial, span.engine);
        self.round.work += span.stage.seconds(&self.initial, Engine::Npu);
        self.round.has_gpu_decode |= span.engine == Engine::Gpu && span.stage == Stage::Decode;
        let index = match span.engine {
            Engine::Gpu if sample.is_normal() => 0,
            Engine::Npu if sample.is_normal() => 1,
            _ => return,
        };
        let change = self.drifts[index].observe(&span.stage, sample);
        if span.engine == Engine::Npu && span.stage == Stage::Decode {
            self.round.npu_decode = Some(change);
        }
        let most = &mut self.round.changes[index];
        *most = Some(most.map_or(change, |most| most.max(change)));
    }

    /// A video was whole only `seconds` after its decode, and so the next will be.
    pub(super) fn observe_completion(&mut self, seconds: f64) {
        self.deadline = self.whole_deadline.map(|whole| (whole - seconds).max(0.0));
    }

    pub(super) fn observe_failure(&mut self) {
        self.round.has_failure = true;
    }

    /// A video starts its last blocks, so it is time to plan the next of the `left`.
    pub(super) fn end_round(&mut self, now: f64, left: usize) {
        let round = std::mem::take(&mut self.round);
        self.round.start = now;
        self.judge(&round, now, left);
        self.drifts.iter_mut().for_each(Drift::fade);
        let rates = self.rates();
        let kept = Plan::at(&rates, self.balanced.cut, self.balanced.decode_on);
        let best = Plan::best_of_valid(&rates, self.deadline);
        let stay = kept.meets(self.deadline) && best.period > kept.period * (1.0 - WORTH_MOVING);
        self.balanced = if stay { kept } else { best };
        self.plan = self.on_rung(&rates);
    }

    /// Moves the ladder. A strong sign sends it to the bottom: under a tight budget each video at
    /// the top loses far more than one at the bottom does without.
    fn judge(&mut self, round: &Round, now: f64, left: usize) {
        let slowdown = self.drifts.iter().map(Drift::slowdown).product();
        let sign = self.signs.read(round.changes, round.npu_decode, slowdown);
        let video = Plan::at(&self.initial, 0, Engine::Npu).period;
        let period = (now - round.start) * video / round.work;
        // The NPU has no work in the first round, and the decoder moves up to two rounds after the
        // plan does. An oddity that lasts longer is how this stream runs.
        let is_odd = round.has_failure
            || round.changes[1].is_none()
            || round.has_gpu_decode != (self.plan.decode_on == Engine::Gpu);
        self.odd_rounds = if is_odd { self.odd_rounds + 1 } else { 0 };
        let bottom_age = self.ladder.bottom_age();
        let is_exploring = bottom_age.is_some_and(|age| age < LONGEST_WAIT);
        if sign == Sign::Strong && self.ladder.rung == TOP && !is_exploring {
            self.ladder = Ladder::new(0);
        } else if period.is_normal() && !matches!(self.odd_rounds, 1 | 2) {
            self.ladder
                .step(period, is_exploring || sign == Sign::Weak, left);
        }
    }

    /// The best plan that keeps the deadline, and gives the GPU no more than the rung's share.
    fn on_rung(&self, rates: &Rates) -> Plan {
        let rung = self.ladder.rung;
        if rung == TOP && (self.deadline.is_none() || self.ladder.bottom_age().is_none()) {
            return self.balanced;
        }
        let at = |rates, plan: &Plan| Plan::at(rates, plan.cut, plan.decode_on);
        // Throttling moves the balance, so the rungs are set by the engines at their fastest.
        let fastest = self.rates_by(Drift::fastest);
        let top = Plan::best_of_valid(&fastest, self.deadline);
        let load = |plan: &Plan| at(&fastest, plan).gpu_seconds;
        // More GPU may throttle the phone again, so a plan must be in time even then.
        let slowest = self.rates_by(Drift::slowest);
        let spare = SPARE.min(slowest.npu.block / fastest.npu.block - 1.0);
        let deadline = self.deadline.map(|limit| limit * (1.0 - spare));
        let plans = Plan::all(rates).filter(|plan| {
            at(&slowest, plan).meets(deadline)
                && at(&fastest, plan).period <= DEAREST_TRIAL * top.period
        });
        let Some(bottom) = least(plans.clone(), load) else {
            return at(rates, &Plan::best_of_valid(&fastest, Some(0.0)));
        };
        let low = load(&bottom);
        if rung == 0 || top.gpu_seconds <= low {
            return bottom;
        }
        // Rungs past the present balance would all be one plan.
        let step = ((top.gpu_seconds - low) / TOP as f64)
            .min((load(&self.balanced) - low) / (TOP - 1) as f64);
        let above = plans.filter(|plan| load(plan) > low);
        let on_rung = (above.clone()).filter(|plan| load(plan) <= low + step * rung as f64);
        // The GPU gets some work however slow it was, or it could never show that it has recovered.
        let best = least(on_rung, |plan| plan.period).or_else(|| least(above, load));
        best.unwrap_or(bottom)
    }
}

#[cfg(test)]
mod tests {
    use super::{Rates, Tuner};

    #[test]
    fn the_time_that_a_video_takes_to_be_written_counts_against_its_deadline() {
        let mut tuner = Tuner::new(Rates::new(100, 2.0, 1.0, 0.0), Some(120.0)).unwrap();
        for (writing, latency) in [(0.0, 120.0), (5.0, 115.0), (500.0, 100.0), (2.0, 118.0)] {
            tuner.observe_completion(writing);
            tuner.end_round(0.0, 10);
            assert_eq!(tuner.plan.latency, latency, "{writing}");
        }
    }
}
