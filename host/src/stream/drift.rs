//! Follows an engine's rates as they drift.

use super::Stage;
use crate::plan::EngineRates;

/// Measured time over expected time, for one kind of stage on one engine.
#[derive(Default)]
struct Slowness {
    recent: Vec<f64>,
    lowest: Option<f64>,
    highest: Option<f64>,
}

impl Slowness {
    const WINDOW: usize = 7;
    /// Two samples in a row this far to one side are a change of pace; one is a hiccup.
    const JUMP: f64 = 1.1;
    /// What is left of the highest after each round.
    const FADE: f64 = 0.995;

    fn observe(&mut self, sample: f64) -> f64 {
        let change = sample / self.now();
        // One slow sample may be a pause of the whole process.
        let lasting = sample.min(self.recent.last().copied().unwrap_or(1.0));
        if let [older @ .., previous] = &self.recent[..] {
            let before = median(older);
            let has_jumped = previous.min(sample) > before * Self::JUMP
                || previous.max(sample) < before / Self::JUMP;
            let keep = if has_jumped { 1 } else { Self::WINDOW - 1 };
            self.recent.drain(..self.recent.len().saturating_sub(keep));
        }
        self.recent.push(sample);
        self.lowest = Some(self.now().min(self.lowest()));
        self.highest = Some(lasting.max(self.highest.unwrap_or(1.0)));
        change
    }

    fn now(&self) -> f64 {
        median(&self.recent)
    }

    /// The least that it has been, the probe's 1 included.
    fn lowest(&self) -> f64 {
        self.lowest.unwrap_or(1.0)
    }

    /// The most that it has been lately, for two samples in a row.
    fn highest(&self) -> f64 {
        let lasting = self.highest.unwrap_or(1.0);
        match self.recent.len() {
            0 | 1 => lasting,
            _ => lasting.max(self.now()),
        }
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
pub(super) struct Drift {
    blocks: Slowness,
    decode: Slowness,
}

impl Drift {
    /// Takes a stage's time over its initial one, and returns it over the time that was expected.
    pub(super) fn observe(&mut self, stage: &Stage, sample: f64) -> f64 {
        if *stage == Stage::Decode {
            return self.decode.observe(sample);
        }
        let before = self.blocks.now();
        let change = self.blocks.observe(sample);
        // A decoder that left while the engine was throttled would never be timed again.
        if self.blocks.now() < before / Slowness::JUMP {
            self.decode.recent.clear();
        }
        change
    }

    /// Ends a round. An engine with no work must also lose its past, or it might never get any.
    pub(super) fn fade(&mut self) {
        for slowness in [&mut self.blocks, &mut self.decode] {
            slowness.highest = slowness.highest.map(|highest| highest * Slowness::FADE);
        }
    }

    /// How much slower the blocks are than at their fastest.
    pub(super) fn slowdown(&self) -> f64 {
        self.blocks.now() / self.blocks.lowest()
    }

    pub(super) fn now(&self, initial: EngineRates) -> EngineRates {
        self.apply(initial, Slowness::now)
    }

    pub(super) fn fastest(&self, initial: EngineRates) -> EngineRates {
        self.apply(initial, Slowness::lowest)
    }

    pub(super) fn slowest(&self, initial: EngineRates) -> EngineRates {
        self.apply(initial, Slowness::highest)
    }

    fn apply(&self, initial: EngineRates, by: fn(&Slowness) -> f64) -> EngineRates {
        // Heat slows blocks and decoder alike, so a decoder with no times follows the blocks.
        let is_timed = !self.decode.recent.is_empty();
        let blocks = by(&self.blocks);
        let decode = if is_timed { by(&self.decode) } else { blocks };
        EngineRates {
            block: initial.block * blocks,
            detail_block: initial.detail_block * blocks,
            decode: initial.decode.map(|time| time * decode),
        }
    }
}
