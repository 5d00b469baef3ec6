//! Tells from the stages' times when heat may bind. Without a sign of it, nothing is tried.

use super::drift::median;

/// In the first round one engine runs alone. This far from the probe's time, it shows throttling.
const UNLIKE_THE_PROBE: f64 = 1.25;
/// The scatter when times vary by about 2%. On a noisier machine the margins below grow with it.
const QUIET: f64 = 0.007;
/// A GPU stage that is slower by this share is a sign,
const GPU_SLOWER: f64 = 0.1;
/// if the NPU beside it is slower by this share,
const NPU_SLOWER: f64 = 0.05;
/// or if there was another within this many rounds. Otherwise it is a hiccup.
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
    /// The rounds for which the GPU's last slow stage still counts.
    suspicion: usize,
    slowed_rounds: usize,
    has_begun: bool,
}

impl Signs {
    const WINDOW: usize = 32;

    /// `changes` are a round's times over the expected ones, on the GPU and on the NPU.
    /// `slowdown` is the product of theirs.
    pub(super) fn read(&mut self, changes: [Option<f64>; 2], slowdown: f64) -> Sign {
        let noise = match self.scatter.len() {
            0..3 => 1.0,
            _ => (median(&self.scatter) / QUIET).max(1.0),
        };
        let exceeds = |ratio: f64, margin: f64| ratio > 1.0 + margin * noise;
        let gpu_is_slower = changes[0].is_some_and(|gpu| exceeds(gpu, GPU_SLOWER));
        let is_strong = match changes {
            [Some(alone), None] | [None, Some(alone)] if !self.has_begun => {
                alone.max(1.0 / alone) > UNLIKE_THE_PROBE
            }
            [_, Some(npu)] if exceeds(npu, NPU_SLOWER) => gpu_is_slower,
            _ => gpu_is_slower && self.suspicion > 0,
        };
        self.suspicion = match gpu_is_slower {
            true => AGAIN_WITHIN,
            false => self.suspicion.saturating_sub(1),
        };
        self.slowed_rounds = match exceeds(slowdown, BOTH_SLOWER) {
            true => self.slowed_rounds + 1,
            false => 0,
        };
        self.has_begun |= changes != [None; 2];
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
