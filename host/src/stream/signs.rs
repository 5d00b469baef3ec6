//! Tells from the stages' times when heat may bind. Without a sign of it, nothing is tried.

use std::ops::Range;

use super::drift::median;

/// An engine's first time over the probe's. Outside this, one of the two was throttled.
const LIKE_THE_PROBE: Range<f64> = 0.9..1.25;
/// The scatter when times vary by about 2%. On a noisier machine the margins below grow with it.
const QUIET: f64 = 0.007;
/// A stage that is slower by this share may be a sign.
const SLOWER: f64 = 0.1;
/// The share by which a second time must bear it out.
const SECONDED: f64 = 0.05;
/// Two suspect rounds within this many are a sign. One is a hiccup.
const AGAIN_WITHIN: usize = 4;
/// A weak sign: the engines' slowdowns multiply to this much more than 1,
const BOTH_SLOWER: f64 = 0.12;
/// for this many rounds.
const PATIENCE: usize = 10;

#[derive(PartialEq)]
pub(super) enum Sign {
    None,
    Weak,
    Strong,
}

#[derive(Default)]
pub(super) struct Signs {
    /// Of each of the latest rounds, the part of its changes that heat cannot explain.
    scatter: Vec<f64>,
    /// The rounds for which the last suspect one still counts.
    suspicion: usize,
    slowed_rounds: usize,
    has_begun: [bool; 2],
}

impl Signs {
    const WINDOW: usize = 32;

    /// `changes` are a round's times over the expected ones, on the GPU and on the NPU.
    /// `npu_decode` is that of the NPU's decode, and `slowdown` the product of the engines'.
    pub(super) fn read(
        &mut self,
        changes: [Option<f64>; 2],
        npu_decode: Option<f64>,
        slowdown: f64,
    ) -> Sign {
        let noise = match self.scatter.len() {
            0..3 => 1.0,
            _ => (median(&self.scatter) / QUIET).max(1.0),
        };
        let exceeds = |ratio: f64, margin: f64| ratio > 1.0 + margin * noise;
        let gpu_is_slower = changes[0].is_some_and(|gpu| exceeds(gpu, SLOWER));
        // A slowed NPU outlasts the GPU and decodes alone, so under heat its decode is slowed less.
        let npu_is_uneven = (changes[1].zip(npu_decode))
            .is_some_and(|(npu, decode)| exceeds(npu, SLOWER) && exceeds(npu / decode, SECONDED));
        let is_suspect = gpu_is_slower || npu_is_uneven;
        let mut is_strong = is_suspect && self.suspicion > 0
            || gpu_is_slower && changes[1].is_some_and(|npu| exceeds(npu, SECONDED));
        // A phone heats fastest at the start, so there a slow stage needs no second.
        self.suspicion = match is_suspect || self.has_begun == [false; 2] {
            true => AGAIN_WITHIN,
            false => self.suspicion.saturating_sub(1),
        };
        for (has_begun, change) in self.has_begun.iter_mut().zip(changes) {
            is_strong |= change.is_some_and(|one| !*has_begun && !LIKE_THE_PROBE.contains(&one));
            *has_begun |= change.is_some();
        }
        self.slowed_rounds = match exceeds(slowdown, BOTH_SLOWER) {
            true => self.slowed_rounds + 1,
            false => 0,
        };
        // Heat slows one engine, or both alike. Only noise moves each its own way.
        if let [Some(gpu), Some(npu)] = changes {
            let sizes = [gpu, npu, gpu / npu].map(|ratio| ratio.ln().abs());
            self.scatter.push(sizes[0].min(sizes[1]).min(sizes[2]));
        }
        (self.scatter).drain(..self.scatter.len().saturating_sub(Self::WINDOW));
        match self.slowed_rounds {
            _ if is_strong => Sign::Strong,
            PATIENCE.. => Sign::Weak,
            _ => Sign::None,
        }
    }
}
