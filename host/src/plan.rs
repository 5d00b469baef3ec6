//! Where to cut a video between the engines. Pure arithmetic: nothing here runs or measures.
//!
//! The GPU runs block executions `[0, cut)` of one video while the NPU runs `[cut, blocks)` of the
//! video before, so a video leaves every `max(GPU stage, NPU stage)` seconds (the paper's
//! Equation 4). The best cut is next to where the two are equal (Equation 5).
//!
//! ```
//! use heterovdiff_host::plan::{Plan, Rates};
//! let plan = Plan::best(&Rates::new(180, 13.255, 3.163, 267.0), None)?;
//! assert_eq!((plan.cut, plan.period.round()), (51, 676.0));
//! # Ok::<(), heterovdiff_host::Error>(())
//! ```

use std::ops::Range;

use serde::Serialize;

use crate::{Engine, Error, Result};

/// One engine's times, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EngineRates {
    /// A block of the semantic expert.
    pub block: f64,
    /// A block of the detail expert.
    pub detail_block: f64,
    /// Decoding a video, or `None` if the decoder may not go here.
    pub decode: Option<f64>,
}

/// A video's work, and how fast each engine does it while the other is busy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Rates {
    /// Block executions in a video: passes times the blocks of the stack.
    pub blocks: usize,
    /// The first block execution of the detail expert; `blocks` if there is none.
    pub detail_from: usize,
    /// The GPU's times.
    pub gpu: EngineRates,
    /// The NPU's times.
    pub npu: EngineRates,
}

impl Rates {
    /// The most block executions that a video may have.
    pub const MAX_BLOCKS: usize = 1_000_000;

    /// The paper's model: all blocks cost the same, and the NPU decodes.
    #[must_use]
    pub fn new(blocks: usize, gpu_block: f64, npu_block: f64, npu_decode: f64) -> Self {
        let engine = |block, decode| EngineRates {
            block,
            detail_block: block,
            decode,
        };
        Self {
            blocks,
            detail_from: blocks,
            gpu: engine(gpu_block, None),
            npu: engine(npu_block, Some(npu_decode)),
        }
    }

    /// The times of `engine`; the CPU has none.
    #[must_use]
    pub fn of(&self, engine: Engine) -> Option<&EngineRates> {
        match engine {
            Engine::Gpu => Some(&self.gpu),
            Engine::Npu => Some(&self.npu),
            Engine::Cpu => None,
        }
    }

    /// Seconds that `engine` takes for these block executions.
    #[must_use]
    pub fn block_seconds(&self, engine: Engine, blocks: &Range<usize>) -> f64 {
        let semantic = (blocks.start..blocks.end.min(self.detail_from)).len();
        let detail = blocks.len() - semantic;
        self.of(engine).map_or(0.0, |rates| {
            semantic as f64 * rates.block + detail as f64 * rates.detail_block
        })
    }

    /// Seconds that `engine` takes to decode; 0 if it has no such time.
    #[must_use]
    pub fn decode_seconds(&self, engine: Engine) -> f64 {
        let decode = self.of(engine).and_then(|rates| rates.decode);
        decode.unwrap_or(0.0)
    }

    /// Checks that every count and time is usable.
    ///
    /// # Errors
    /// Names the first that is not.
    pub fn validate(&self) -> Result<()> {
        const LONGEST: f64 = 1e12;
        let mut engines = [self.gpu, self.npu].into_iter();
        let mut blocks = engines.clone().flat_map(|e| [e.block, e.detail_block]);
        let rule = if !(1..=Self::MAX_BLOCKS).contains(&self.blocks) {
            "a video must have 1 to 1000000 blocks"
        } else if self.detail_from > self.blocks {
            "the detail expert cannot start after the last block"
        } else if !blocks.all(|seconds| seconds > 0.0 && seconds < LONGEST) {
            "a block's time must be a positive number of seconds"
        } else if !engines.all(|e| (0.0..LONGEST).contains(&e.decode.unwrap_or(0.0))) {
            "a decode time must be zero or a positive number of seconds"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(rule.into()))
    }

    /// Where the decoder may go, the NPU first. With no time for either engine, the CPU decodes
    /// and is taken to keep up.
    fn decoders(&self) -> Vec<Engine> {
        match (self.npu.decode, self.gpu.decode) {
            (Some(_), Some(_)) => vec![Engine::Npu, Engine::Gpu],
            (Some(_), None) => vec![Engine::Npu],
            (None, Some(_)) => vec![Engine::Gpu],
            (None, None) => vec![Engine::Cpu],
        }
    }
}

/// A cut and a place for the decoder, with the times that follow from them, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Block executions that the GPU runs.
    pub cut: usize,
    /// The engine that decodes.
    pub decode_on: Engine,
    /// The GPU's work on one video.
    pub gpu_seconds: f64,
    /// The NPU's work on one video.
    pub npu_seconds: f64,
    /// The time between videos in a stream.
    pub period: f64,
    /// The longest time from a video's first block to its last frame, when each video starts only
    /// as the next engine is about to be free.
    pub latency: f64,
}

impl Plan {
    /// The times of a given cut (Equation 4). A cut past the last block is taken as the last.
    #[must_use]
    pub fn at(rates: &Rates, cut: usize, decode_on: Engine) -> Self {
        let cut = cut.min(rates.blocks);
        let stage = |engine, blocks| {
            let decodes = f64::from(u8::from(engine == decode_on));
            rates.block_seconds(engine, &blocks) + decodes * rates.decode_seconds(engine)
        };
        let gpu_seconds = stage(Engine::Gpu, 0..cut);
        let npu_seconds = stage(Engine::Npu, cut..rates.blocks);
        let period = gpu_seconds.max(npu_seconds);
        // A video that returns to the GPU waits there for the work that the GPU began meanwhile.
        let returns = decode_on == Engine::Gpu && 0 < cut && cut < rates.blocks;
        let away = if returns { period } else { npu_seconds };
        Self {
            cut,
            decode_on,
            gpu_seconds,
            npu_seconds,
            period,
            latency: gpu_seconds + away,
        }
    }

    /// The plan of the shortest period among those whose latency meets `deadline`. If none does,
    /// the plan of the shortest latency. Ties go to the NPU.
    ///
    /// # Errors
    /// If the rates are not usable, or the deadline is negative or not a number.
    pub fn best(rates: &Rates, deadline: Option<f64>) -> Result<Self> {
        rates.validate()?;
        let rule = "a deadline must be a positive number of seconds";
        Error::unless(deadline.is_none_or(|seconds| seconds >= 0.0), rule)?;
        Ok(Self::best_of_valid(rates, deadline))
    }

    pub(crate) fn best_of_valid(rates: &Rates, deadline: Option<f64>) -> Self {
        let decoders = rates.decoders();
        let neighbours = decoders.iter().flat_map(|&decode_on| {
            let below = balance_point(rates, decode_on) as usize;
            [below, below + 1].map(|cut| Self::at(rates, cut, decode_on))
        });
        let balanced = least(neighbours, |plan| plan.period);
        if let Some(plan) = balanced.filter(|plan| plan.meets(deadline)) {
            return plan;
        }
        // Latency need not rise with the cut when the experts are priced apart, so look at all.
        let all = Self::all(rates);
        let in_time = all.clone().filter(|plan| plan.meets(deadline));
        least(in_time, |plan| plan.period)
            .or_else(|| least(all, |plan| plan.latency))
            .expect("cut 0 always exists")
    }

    /// Every cut, with every place for the decoder.
    #[doc(hidden)]
    pub fn all(rates: &Rates) -> impl Iterator<Item = Self> + Clone {
        let cuts = move |on| (0..=rates.blocks).map(move |cut| Self::at(rates, cut, on));
        rates.decoders().into_iter().flat_map(cuts)
    }

    /// Whether a video is done within `deadline` seconds of its start.
    #[must_use]
    pub fn meets(&self, deadline: Option<f64>) -> bool {
        deadline.is_none_or(|seconds| self.latency <= seconds)
    }
}

pub(crate) fn least(plans: impl Iterator<Item = Plan>, key: impl Fn(&Plan) -> f64) -> Option<Plan> {
    plans.min_by(|a, b| key(a).total_cmp(&key(b)))
}

/// The real-valued cut at which the stages are equal (Equation 5, once for each expert).
fn balance_point(rates: &Rates, decode_on: Engine) -> f64 {
    let excess_at = |cut| {
        let plan = Plan::at(rates, cut, decode_on);
        plan.npu_seconds - plan.gpu_seconds
    };
    let (start, closed_per_block) = if excess_at(rates.detail_from) > 0.0 {
        let both = rates.gpu.detail_block + rates.npu.detail_block;
        (rates.detail_from, both)
    } else {
        (0, rates.gpu.block + rates.npu.block)
    };
    (start as f64 + excess_at(start) / closed_per_block).clamp(0.0, rates.blocks as f64)
}
