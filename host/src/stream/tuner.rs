//! Follows the engines' rates as they drift, and moves the cut when that pays.

use super::{Span, Stage};
use crate::Engine;
use crate::plan::{EngineRates, Plan, Rates};

/// The share of the period that a new cut must save. Below it, noise would move the cut to and fro.
const WORTH_MOVING: f64 = 0.02;

/// Measured time over expected time, for one kind of stage on one engine.
#[derive(Default)]
struct Slowness {
    recent: Vec<f64>,
}

impl Slowness {
    const WINDOW: usize = 7;
    /// Two samples in a row this far to one side are a change of pace; one is a hiccup.
    const JUMP: f64 = 1.1;

    fn observe(&mut self, sample: f64) {
        if let [older @ .., previous] = &self.recent[..] {
            let before = median(older);
            let has_jumped = previous.min(sample) > before * Self::JUMP
                || previous.max(sample) < before / Self::JUMP;
            let keep = if has_jumped { 1 } else { Self::WINDOW - 1 };
            self.recent.drain(..self.recent.len().saturating_sub(keep));
        }
        self.recent.push(sample);
    }
}

/// Of an even count, the lower middle: interference only ever adds time. Of nothing, 1.
pub(super) fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let middle = sorted.len().saturating_sub(1) / 2;
    sorted.get(middle).copied().unwrap_or(1.0)
}

#[derive(Default)]
struct Drift {
    blocks: Slowness,
    decode: Slowness,
}

impl Drift {
    fn apply(&self, initial: EngineRates) -> EngineRates {
        let (blocks, decode) = (median(&self.blocks.recent), median(&self.decode.recent));
        EngineRates {
            block: initial.block * blocks,
            detail_block: initial.detail_block * blocks,
            decode: initial.decode.map(|time| time * decode),
        }
    }
}

pub(super) struct Tuner {
    initial: Rates,
    pub(super) deadline: Option<f64>,
    gpu: Drift,
    npu: Drift,
    pub(super) plan: Plan,
}

impl Tuner {
    pub(super) fn new(initial: Rates, deadline: Option<f64>) -> crate::Result<Self> {
        Ok(Self {
            initial,
            deadline,
            gpu: Drift::default(),
            npu: Drift::default(),
            plan: Plan::best(&initial, deadline)?,
        })
    }

    pub(super) fn rates(&self) -> Rates {
        Rates {
            gpu: self.gpu.apply(self.initial.gpu),
            npu: self.npu.apply(self.initial.npu),
            ..self.initial
        }
    }

    pub(super) fn observe(&mut self, span: &Span) {
        let sample = span.seconds() / span.stage.seconds(&self.initial, span.engine);
        let drift = match span.engine {
            Engine::Gpu if sample.is_normal() => &mut self.gpu,
            Engine::Npu if sample.is_normal() => &mut self.npu,
            _ => return,
        };
        match span.stage {
            Stage::Blocks(_) => drift.blocks.observe(sample),
            Stage::Decode => drift.decode.observe(sample),
        }
        // Heat slows an engine's blocks and its decoder alike, so judge when both have been seen.
        if span.stage == Stage::Decode || self.plan.decode_on == Engine::Cpu {
            self.reconsider();
        }
    }

    fn reconsider(&mut self) {
        let rates = self.rates();
        let kept = Plan::at(&rates, self.plan.cut, self.plan.decode_on);
        let best = Plan::best_of_valid(&rates, self.deadline);
        let stay = kept.meets(self.deadline) && best.period > kept.period * (1.0 - WORTH_MOVING);
        self.plan = if stay { kept } else { best };
    }
}
