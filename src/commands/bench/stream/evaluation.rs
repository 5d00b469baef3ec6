//! The paper's Figures 5 and 7 and Tables 3 and 5, from the records of streams.

use anyhow::{Context, Result};
use heterovdiff::host::{
    Engine,
    plan::{Plan, Rates},
    stream::{Record, Stage},
};
use serde::{Deserialize, Serialize};

use super::{Configuration, Testbed};

/// The deadlines of Figure 7, as multiples of the NPU-only latency.
pub const DEADLINE_FACTORS: [f64; 5] = [1.25, 1.5, 1.75, 2.0, 3.0];

/// What every clip length has in common.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Workload {
    /// Block executions in a video.
    pub blocks: usize,
    /// Blocks in one pass.
    pub stack: usize,
    /// One copy of the blocks: base, scales and adapters.
    pub weight_bytes: usize,
}

/// The three times of Equation 4, in seconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub gpu: f64,
    pub npu: f64,
    pub decode: f64,
}

impl Times {
    /// The mean times in `gpu`'s record and in `npu`'s.
    pub fn of(gpu: &Record, npu: &Record) -> Option<Self> {
        Some(Self {
            gpu: block_seconds(gpu, Engine::Gpu)?,
            npu: block_seconds(npu, Engine::Npu)?,
            decode: steady_mean(
                npu.spans()
                    .filter(|(_, span)| span.stage == Stage::Decode)
                    .map(|(_, span)| span.seconds()),
            )?,
        })
    }

    pub fn rates(self, blocks: usize) -> Rates {
        Rates::new(blocks, self.gpu, self.npu, self.decode)
    }

    fn without_decoder(self) -> Self {
        Self {
            decode: 0.0,
            ..self
        }
    }

    pub fn best_cut(self, blocks: usize) -> Result<usize> {
        Ok(Plan::best(&self.rates(blocks), None)?.cut)
    }
}

fn block_seconds(record: &Record, engine: Engine) -> Option<f64> {
    steady_mean(record.spans().filter_map(|(_, span)| match &span.stage {
        Stage::Blocks(blocks) if span.engine == engine => {
            Some(span.seconds() / blocks.len() as f64)
        }
        _ => None,
    }))
}

/// A period follows the mean, hiccups included. The first sample also pays for warming up.
fn steady_mean(samples: impl Iterator<Item = f64>) -> Option<f64> {
    let samples: Vec<_> = samples.collect();
    let steady = &samples[usize::from(samples.len() > 1)..];
    (!steady.is_empty()).then(|| steady.iter().sum::<f64>() / steady.len() as f64)
}

#[derive(Serialize)]
pub struct Evaluation {
    pub source: String,
    #[serde(flatten)]
    pub workload: Workload,
    pub deadline_factors: [f64; 5],
    /// Shortest first.
    pub clips: Vec<ClipResults>,
    /// At the longest clip.
    pub ablation: Vec<CutResult>,
}

#[derive(Serialize)]
pub struct ClipResults {
    pub frames: usize,
    pub solo: Times,
    pub corun: Times,
    /// A block with its GEMMs split across the engines.
    pub tensor_block: Option<f64>,
    pub cut: usize,
    /// By Equation 4, from `corun`.
    pub predicted_period: f64,
    /// By Equation 4, from the mean rates of the pipeline's own stream, so without their drift.
    pub period_at_own_rates: f64,
    pub slo: f64,
    /// The pipeline is last.
    pub configurations: Vec<StreamResult>,
}

#[derive(Serialize)]
pub struct StreamResult {
    pub name: &'static str,
    pub period: f64,
    pub gain: f64,
    pub worst_latency: f64,
    pub videos_per_hour_within_slo: f64,
    /// Videos an hour within each of the deadline factors.
    pub sweep: [f64; 5],
    pub weight_copies: usize,
    pub weight_bytes: usize,
    #[serde(skip)]
    pub record: Record,
}

#[derive(Serialize)]
pub struct CutResult {
    pub selected_by: &'static str,
    pub cut: usize,
    pub gpu_seconds: f64,
    pub npu_seconds: f64,
    pub idle_seconds: f64,
    pub period: f64,
}

impl Evaluation {
    /// `lengths` rise, and there is at least one.
    pub fn run(
        testbed: &mut dyn Testbed,
        lengths: &[usize],
        slo: f64,
        is_quick: bool,
    ) -> Result<Self> {
        let clips = lengths
            .iter()
            .map(|&frames| ClipResults::run(testbed, frames, slo, is_quick));
        let mut evaluation = Self {
            clips: clips.collect::<Result<_>>()?,
            source: testbed.source(),
            workload: testbed.workload(),
            deadline_factors: DEADLINE_FACTORS,
            ablation: Vec::new(),
        };
        if !is_quick {
            evaluation.ablation = evaluation.longest().ablate(testbed)?;
        }
        Ok(evaluation)
    }

    pub fn longest(&self) -> &ClipResults {
        &self.clips[self.clips.len() - 1]
    }
}

impl ClipResults {
    fn run(testbed: &mut dyn Testbed, frames: usize, slo: f64, is_quick: bool) -> Result<Self> {
        use Configuration::{DataParallel, GpuOnly, HeteroTensor, NpuOnly, Pipeline};
        let Workload {
            blocks,
            weight_bytes,
            ..
        } = testbed.workload();
        let npu = testbed.stream(frames, NpuOnly)?;
        let gpu = testbed.stream(frames, GpuOnly)?;
        let solo = Times::of(&gpu, &npu).context("an engine ran no blocks")?;
        let corun = testbed.corun_rates(frames, solo)?;
        let plan = Plan::best(&corun.rates(blocks), None)?;
        let npu_period = period(&npu);
        let npu_latency =
            steady_mean(npu.videos.iter().map(|video| video.latency())).unwrap_or(0.0);

        let mut records = vec![(NpuOnly, npu), (GpuOnly, gpu)];
        let cut = corun.without_decoder().best_cut(blocks)?;
        let others = [DataParallel, HeteroTensor { cut }]
            .into_iter()
            .filter(|_| !is_quick);
        for configuration in others.chain([Pipeline { cut: plan.cut }]) {
            records.push((configuration, testbed.stream(frames, configuration)?));
        }
        let own = CutResult::of("co-run rates", plan.cut, &records[records.len() - 1].1);
        let tensor = records
            .iter()
            .find(|(configuration, _)| matches!(configuration, HeteroTensor { .. }));
        let tensor_block = tensor.and_then(|(_, record)| block_seconds(record, Engine::Npu));
        let row = |(configuration, record): (Configuration, Record)| StreamResult {
            name: configuration.name(),
            period: period(&record),
            gain: npu_period / period(&record),
            worst_latency: record.worst_latency(),
            videos_per_hour_within_slo: record.videos_per_hour_within(slo * npu_latency),
            sweep: DEADLINE_FACTORS
                .map(|factor| record.videos_per_hour_within(factor * npu_latency)),
            weight_copies: testbed.copies(configuration),
            weight_bytes: weight_bytes.saturating_mul(testbed.copies(configuration)),
            record,
        };
        Ok(Self {
            frames,
            solo,
            corun,
            tensor_block,
            cut: plan.cut,
            predicted_period: plan.period,
            period_at_own_rates: own.gpu_seconds.max(own.npu_seconds),
            slo: slo * npu_latency,
            configurations: records.into_iter().map(row).collect(),
        })
    }

    pub fn pipeline(&self) -> &StreamResult {
        &self.configurations[self.configurations.len() - 1]
    }

    fn ablate(&self, testbed: &mut dyn Testbed) -> Result<Vec<CutResult>> {
        let Workload { blocks, stack, .. } = testbed.workload();
        let step_before = self.cut - self.cut % stack;

        let mut cuts = Vec::new();
        for (selected_by, cut) in [
            ("the step before", step_before),
            ("the step after", blocks.min(step_before + stack)),
            (
                "block rates alone",
                self.corun.without_decoder().best_cut(blocks)?,
            ),
            ("solo rates", self.solo.best_cut(blocks)?),
        ] {
            let record = testbed.stream(self.frames, Configuration::Pipeline { cut })?;
            cuts.push(CutResult::of(selected_by, cut, &record));
        }
        cuts.push(CutResult::of(
            "co-run rates",
            self.cut,
            &self.pipeline().record,
        ));
        Ok(cuts)
    }
}

impl CutResult {
    fn of(selected_by: &'static str, cut: usize, record: &Record) -> Self {
        let stage = |engine| record.busy_seconds(engine) / record.videos.len() as f64;
        let (gpu_seconds, npu_seconds) = (stage(Engine::Gpu), stage(Engine::Npu));
        Self {
            selected_by,
            cut,
            gpu_seconds,
            npu_seconds,
            idle_seconds: (gpu_seconds - npu_seconds).abs(),
            period: period(record),
        }
    }
}

pub fn period(record: &Record) -> f64 {
    record.period().expect("a stream has at least two videos")
}

impl Configuration {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::NpuOnly => "NPU-only",
            Self::GpuOnly => "GPU-only",
            Self::DataParallel => "data-parallel",
            Self::HeteroTensor { .. } => "Hetero-Tensor",
            Self::Pipeline { .. } => "pipeline",
        }
    }
}
