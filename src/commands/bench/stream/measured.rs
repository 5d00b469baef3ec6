//! Streams run on the engines present.

use std::{io::IsTerminal, sync::Arc};

use anyhow::{Context, Result, bail};
use heterovdiff::{
    Denoised, Job, Pipeline, Placement, Setup, Videos,
    decoding::{self, VideoDecoder},
    host::{self, Engine, Unwatched, stream::Record},
    wan::{Clip, Embeddings, Model, Schedule},
};
use heterovdiff_reference::Rng;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{
    Args, Configuration, Testbed,
    evaluation::{Times, Workload},
    hetero_tensor::split_gemms,
};
use crate::cli::engines::warn;
use crate::commands::demo;

/// The paper's clip lengths.
pub const LENGTHS: [usize; 4] = [17, 25, 33, 49];
/// The tokens of a typical prompt.
const PROMPT_ROWS: usize = 24;

pub struct Measured {
    pipeline: Pipeline,
    schedule: Schedule,
    setup: Setup,
    size: [usize; 2],
    videos: usize,
    decodes: bool,
    workload: Workload,
}

impl Measured {
    pub fn open(args: &Args) -> Result<Self> {
        let (model, [width, height]) = match &args.model {
            Some(path) => (Model::open(path)?, [832, 480]),
            None => (demo::model::open()?.0, [64, 64]),
        };
        let size @ [width, height] = [args.width.unwrap_or(width), args.height.unwrap_or(height)];
        for &frames in args.frames.iter().chain(&LENGTHS[..1]) {
            Clip::new(frames, width, height)?;
        }
        let mut options = args.engines.options();
        options.cores = args.one_core_each.then(two_cores).transpose()?;
        let schedule = model.schedule(&args.steps.sampling()?)?;
        warn(&model.sparsity_warning(schedule.sparsity));
        let job = Job::new(Clip::new(1, width, height)?, schedule.clone());
        let workload = Workload {
            blocks: job.blocks(&model),
            stack: model.blocks(),
            weight_bytes: model.layout().bytes() * model.blocks(),
        };
        let mut pipeline = Pipeline::new(Arc::new(model), &options);
        let setup = pipeline.prepare(&job, &Unwatched)?;
        warn(setup.npu_precision_note.as_ref());
        if let Some(reason) = setup.no_gpu.as_ref().or(setup.no_npu.as_ref()) {
            bail!("{reason}; --simulate needs no engine");
        }
        let videos = args.videos.unwrap_or(10).into();
        let decodes = !args.no_decode && args.model.is_some();
        Ok(Self {
            pipeline,
            schedule,
            setup,
            size,
            videos,
            decodes,
            workload,
        })
    }

    fn run(&mut self, frames: usize, configuration: Configuration, count: usize) -> Result<Record> {
        let (model, [width, height]) = (self.pipeline.model(), self.size);
        let clip = Clip::new(frames, width, height)?;
        let decoder = || VideoDecoder::new(model, clip, &decoding::Options::default());
        let decoder = self.decodes.then(decoder).transpose()?;
        let videos = Synthetic {
            clip,
            count,
            text_dim: model.text_dim(),
            decodes: self.decodes,
        };
        let mut job = Job::new(clip, self.schedule.clone());
        job.negative = Some(videos.prompt(count)?);
        (job.decoder, job.decode_on) = (decoder.as_ref(), Some(Engine::Npu));
        self.pipeline.wrap_executors(None);
        (job.placement, job.cut) = match configuration {
            Configuration::NpuOnly => (Placement::Npu, None),
            Configuration::GpuOnly => (Placement::Gpu, None),
            Configuration::DataParallel => (Placement::DataParallel, None),
            Configuration::HeteroTensor { cut } => {
                split_gemms(&mut self.pipeline, cut as f64 / self.workload.blocks as f64)?;
                (Placement::Npu, None)
            }
            Configuration::Pipeline { cut } => (Placement::Pipeline, Some(cut)),
        };
        let report = self.pipeline.run(&job, &videos, &Unwatched)?;
        report.stop.map_or(Ok(()), Err)?;
        match report.record.failures.first() {
            Some(failure) => bail!("{}", failure.message),
            None => Ok(report.record),
        }
    }
}

fn two_cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let two = cores.next().zip(cores.next());
    two.map(Into::into)
        .context("--one-core-each needs two cores")
}

impl Testbed for Measured {
    fn source(&self) -> String {
        let engines = self
            .setup
            .engines
            .iter()
            .map(|(engine, device)| format!("; {engine}: {device}"));
        let [width, height] = self.size;
        let decoder = if self.decodes {
            ""
        } else {
            ", without the decoder"
        };
        format!(
            "measured at {width}x{height}{decoder}{}",
            engines.collect::<String>()
        )
    }

    fn workload(&self) -> Workload {
        self.workload
    }

    fn copies(&self, configuration: Configuration) -> usize {
        1 + usize::from(self.pipeline.copied_bytes() > 0 && configuration != Configuration::NpuOnly)
    }

    fn stream(&mut self, frames: usize, configuration: Configuration) -> Result<Record> {
        if std::io::stderr().is_terminal() {
            eprintln!("{frames} frames: {}", configuration.name());
        }
        self.run(frames, configuration, self.videos)
    }

    /// From a stream of their own, so that Equation 4 predicts the pipeline's and does not echo it.
    fn corun_rates(&mut self, frames: usize, solo: Times) -> Result<Times> {
        let blocks = self.workload.blocks;
        let cut = solo.best_cut(blocks)?.min(blocks - 1).max(1);
        let record = self.run(frames, Configuration::Pipeline { cut }, self.videos)?;
        Times::of(&record, &record).context("a video of one block cannot be cut")
    }
}

/// Seeded prompts and noise, and no files: the paper too encodes its prompts beforehand.
struct Synthetic {
    clip: Clip,
    count: usize,
    text_dim: usize,
    decodes: bool,
}

impl Videos for Synthetic {
    fn count(&self) -> usize {
        self.count
    }

    fn prompt(&self, video: usize) -> host::Result<Embeddings> {
        let rows = Rng::new(video as u64).gaussians(PROMPT_ROWS * self.text_dim, 0.0, 0.1);
        Embeddings::new(self.text_dim, rows).map_err(host::Error::caller)
    }

    fn noise(&self, video: usize) -> host::Result<Vec<f32>> {
        Ok(self.clip.noise(video as u64))
    }

    fn finish(&self, _video: usize, denoised: Denoised<'_>) -> host::Result<()> {
        match self.decodes {
            true => denoised.decode(|_frame| Ok(())),
            false => Ok(()),
        }
    }
}
