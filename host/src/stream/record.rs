//! What happened in a stream, and when. Times are seconds from its start.

use std::ops::Range;

use serde::Serialize;

use crate::{Engine, plan::Rates};

/// A part of one video's work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// A range of the video's block executions, counted across its passes.
    Blocks(Range<usize>),
    /// From the final latent to the frames.
    Decode,
}

impl Stage {
    /// The time that `rates` give to this stage on `engine`.
    #[must_use]
    pub fn seconds(&self, rates: &Rates, engine: Engine) -> f64 {
        match self {
            Self::Blocks(blocks) => rates.block_seconds(engine, blocks),
            Self::Decode => rates.decode_seconds(engine),
        }
    }
}

/// A stage that an engine finished.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Span {
    /// The engine.
    pub engine: Engine,
    /// What it did.
    pub stage: Stage,
    /// When it began.
    pub start: f64,
    /// When it ended.
    pub end: f64,
}

impl Span {
    /// How long it took.
    #[must_use]
    pub fn seconds(&self) -> f64 {
        self.end - self.start
    }
}

/// A finished video.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct VideoRecord {
    /// Its place in the stream.
    pub video: usize,
    /// The stages that made it, in order; the last is the decode.
    pub spans: Vec<Span>,
    /// From the end of the decode until the result was whole. No engine waited for that.
    pub(super) completing: f64,
}

impl VideoRecord {
    pub(super) fn new(video: usize, spans: Vec<Span>) -> Self {
        Self {
            video,
            spans,
            completing: 0.0,
        }
    }

    /// The block executions that the GPU ran. Running at this cut makes the same latent.
    #[must_use]
    pub fn cut(&self) -> usize {
        let gpu = self.spans.iter().filter(|span| span.engine == Engine::Gpu);
        gpu.map(|span| match &span.stage {
            Stage::Blocks(blocks) => blocks.len(),
            Stage::Decode => 0,
        })
        .sum()
    }

    /// The engine that decoded it.
    #[must_use]
    pub fn decoded_on(&self) -> Engine {
        self.spans.last().map_or(Engine::Cpu, |span| span.engine)
    }

    /// When it was finished.
    #[must_use]
    pub fn end(&self) -> f64 {
        self.spans.last().map_or(0.0, |span| span.end) + self.completing
    }

    /// The time from its first block until it was finished.
    #[must_use]
    pub fn latency(&self) -> f64 {
        self.end() - self.spans.first().map_or(0.0, |span| span.start)
    }
}

/// An engine that failed at a video.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The engine.
    pub engine: Engine,
    /// The video that it was working on.
    pub video: usize,
    /// When.
    pub time: f64,
    /// Its error.
    pub message: String,
    /// Whether it did no more work. It goes on after an overflow, a failed decode or a busy spell.
    pub is_lost: bool,
    /// Whether it was decoding.
    pub in_decoder: bool,
    /// The engine that took the video, if any could. After a busy spell it may be the same.
    pub successor: Option<Engine>,
}

/// The history of a stream.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// The finished videos, in the order in which they finished.
    pub videos: Vec<VideoRecord>,
    /// The failures, in order.
    pub failures: Vec<Failure>,
}

impl Record {
    /// When the last video was finished.
    #[must_use]
    pub fn seconds(&self) -> f64 {
        self.videos.last().map_or(0.0, VideoRecord::end)
    }

    /// The mean time between videos once the first is out; `None` for fewer than two.
    #[must_use]
    pub fn period(&self) -> Option<f64> {
        let (first, rest) = self.videos.split_first()?;
        Some((rest.last()?.end() - first.end()) / rest.len() as f64)
    }

    /// The longest latency of any video.
    #[must_use]
    pub fn worst_latency(&self) -> f64 {
        let latencies = self.videos.iter().map(VideoRecord::latency);
        latencies.fold(0.0, f64::max)
    }

    /// The steady rate of videos whose latency is at most `deadline`.
    #[must_use]
    pub fn videos_per_hour_within(&self, deadline: f64) -> f64 {
        let in_time = self.videos.iter().filter(|v| v.latency() <= deadline);
        let share = in_time.count() as f64 / self.videos.len().max(1) as f64;
        self.period().map_or(0.0, |period| share * 3600.0 / period)
    }

    /// The time that `engine` spent on finished videos.
    #[must_use]
    pub fn busy_seconds(&self, engine: Engine) -> f64 {
        let own = self.spans().filter(|(_, span)| span.engine == engine);
        own.fold(0.0, |sum, (_, span)| sum + span.seconds())
    }

    /// The engines that did any of the work.
    #[must_use]
    pub fn engines(&self) -> Vec<Engine> {
        let mut engines = vec![Engine::Gpu, Engine::Npu, Engine::Cpu];
        engines.retain(|&engine| self.spans().any(|(_, span)| span.engine == engine));
        engines
    }

    /// Every span, with its video.
    pub fn spans(&self) -> impl Iterator<Item = (usize, &Span)> {
        let videos = self.videos.iter();
        videos.flat_map(|record| record.spans.iter().map(|span| (record.video, span)))
    }
}
