//! `heterovdiff generate`.

mod args;
mod child;
mod inputs;
mod outputs;
mod progress;
mod report;
mod rescue;
mod way_out;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use heterovdiff::{
    Denoised, Error, Job, Pipeline, Placement, Report, Setup, Videos,
    decoding::{Preview, VideoDecoder},
    host::{self, Weights, remote, stream::Record},
    wan::{self, Clip, Embeddings, Model},
};
use heterovdiff_layout::Expert;
use heterovdiff_pipeline::Warnings;
use heterovdiff_video::VideoWriter;

use self::{
    args::Request,
    child::GpuProcess,
    inputs::{Encoded, Noise, Prompts},
    outputs::Outputs,
    progress::Progress,
    report::Reporter,
};
use crate::cli::{
    interrupt::{self, Interruptible},
    model,
    output::write_trace,
};

#[derive(clap::Args)]
#[command(mut_arg("taehv", |taehv| taehv.conflicts_with("vae")))]
pub struct Args {
    #[command(flatten, next_help_heading = "Model")]
    model: model::Named,
    #[command(flatten)]
    request: Request,
}

/// Whatever can be refused is refused before the slower work that follows it.
pub fn run(args: Args) -> Result<()> {
    let request = &args.request;
    let files = Files::open(request, &args.model.files())?;
    let sampling = request.steps.sampling()?;
    let negative = request.prompts.negative_prompt.as_deref();
    let model = Arc::new(args.model.open()?);

    let mut job = Job::new(files.clip, model.schedule(&sampling)?);
    (job.placement, job.cut, job.deadline) = (request.schedule, request.cut.0, request.deadline);
    job.check(&model)?;
    ensure!(
        job.is_guided() || negative.is_none(),
        "a negative prompt has no effect without --guidance"
    );
    files.prompts.check(&model, &files.videos)?;
    let decoder = VideoDecoder::new(&model, files.clip, &request.decoding)?;
    (job.decoder, job.decode_on) = (Some(&decoder), request.decode_on.engine());
    let preview = request
        .preview
        .as_ref()
        .map(|taehv| Preview::open(taehv, files.clip, request.decoding.memory));
    let preview = preview.transpose().context("the preview")?;

    let mut pipeline = Pipeline::new(Arc::clone(&model), &request.engines.options());
    let _child = connect_gpu(request, &mut pipeline)?;
    if job.is_guided() {
        job.negative = Some(files.prompts.negative(&model, negative)?);
    }
    let setup = pipeline.prepare(&job, &Interruptible);
    let setup = setup.map_err(|error| way_out::advise(request, error, &[]))?;
    announce(&files, &setup);
    if setup.emulates_npu && !files.videos.is_empty() {
        warn_if_slow(&model, &job);
    }
    let encoded = Encoded::new(
        &files.prompts,
        &files.videos,
        &model,
        &files.outputs.folder()?,
    )?;

    interrupt::catch();
    let blocks = job.blocks(&model);
    let weight_bytes = pipeline.weights().map_or(0, Weights::bytes);
    let reporter = Reporter::new(&files, &job, blocks, &setup, weight_bytes);
    let videos = RequestedVideos {
        files: &files,
        encoded,
        preview,
    };
    let outcome = pipeline.run(&job, &videos, &Progress::new(&files, &reporter, blocks))?;
    conclude(&files, &reporter, outcome)
}

/// The inputs and outputs, checked without the model.
struct Files<'a> {
    request: &'a Request,
    clip: Clip,
    noise: Noise,
    prompts: Prompts,
    outputs: Outputs<'a>,
    /// The prompts whose videos are to be made, in order.
    videos: Vec<usize>,
}

impl<'a> Files<'a> {
    fn open(request: &'a Request, model_files: &[PathBuf]) -> Result<Self> {
        let (noise, clip) = Noise::open(request)?;
        let prompts = Prompts::open(request)?;
        let outputs = Outputs::new(request, clip, prompts.count())?;
        let videos = outputs.unfinished();
        outputs.check(&videos, model_files)?;
        Ok(Self {
            request,
            clip,
            noise,
            prompts,
            outputs,
            videos,
        })
    }
}

struct RequestedVideos<'a> {
    files: &'a Files<'a>,
    encoded: Encoded<'a>,
    preview: Option<Preview>,
}

impl Videos for RequestedVideos<'_> {
    fn count(&self) -> usize {
        self.files.videos.len()
    }

    fn prompt(&self, place: usize) -> host::Result<Embeddings> {
        self.encoded.read(place).map_err(host::Error::caller)
    }

    fn noise(&self, place: usize) -> host::Result<Vec<f32>> {
        Ok(self
            .files
            .noise
            .of(self.files.videos[place], self.files.clip))
    }

    fn finish(&self, place: usize, denoised: Denoised<'_>) -> host::Result<()> {
        let Files {
            outputs,
            clip,
            videos,
            ..
        } = self.files;
        if let Some(path) = outputs.latent(videos[place]) {
            let saved = wan::write_latent(path, "latent", *clip, denoised.latent());
            saved.map_err(host::Error::caller)?;
        }
        if let Some(preview) = &self.preview {
            let path = outputs.preview(videos[place]);
            match preview.write(denoised.latent(), &path, outputs.spec.fps, &Interruptible) {
                outcome @ (Ok(()) | Err(host::Error::Cancelled)) => outcome?,
                Err(error) => eprintln!("warning: there is no preview: {error}"),
            }
        }
        let writer = VideoWriter::create(&outputs.video(videos[place]), outputs.spec);
        let mut writer = writer.map_err(host::Error::caller)?;
        denoised.decode(|frame| writer.push(frame).map_err(host::Error::caller))?;
        writer.finish().map_err(host::Error::caller)
    }
}

fn connect_gpu(request: &Request, pipeline: &mut Pipeline) -> Result<Option<GpuProcess>> {
    if !request.gpu_process && request.gpu_socket.is_none() {
        return Ok(None);
    }
    ensure!(
        !matches!(request.schedule, Placement::Npu | Placement::Fp32),
        "this schedule has no work for a GPU process"
    );
    let Some(path) = &request.gpu_socket else {
        let (child, socket) = GpuProcess::start(&request.engines.gpu)?;
        pipeline.use_gpu_process(socket);
        return Ok(Some(child));
    };
    // So that Ctrl-C removes the socket's name.
    interrupt::catch();
    eprintln!(
        "waiting for: heterovdiff gpu-process --socket {}",
        path.display()
    );
    pipeline.use_gpu_process(remote::listen(path, &Interruptible)?);
    // Encoding the prompts comes next, and does not look for a request to stop.
    interrupt::release();
    Ok(None)
}

fn announce(files: &Files<'_>, setup: &Setup) {
    for warning in Warnings::of_setup(setup) {
        eprintln!("warning: {warning}");
    }
    if files.request.quiet {
        return;
    }
    for (engine, device) in &setup.engines {
        eprintln!("{engine}: {device}");
    }
    let (count, left) = (files.prompts.count(), files.videos.len());
    if left < count {
        eprintln!("skipping {} of {count} videos, which exist", count - left);
    }
}

/// Without this, the real model on a PC would seem to hang before its first block.
fn warn_if_slow(model: &Model, job: &Job<'_>) {
    /// Several minutes of one core on the instruction model.
    const MANY_OPERATIONS: f64 = 1e13;
    let shape = model.layout().shape();
    let block = shape.operations(Expert::Semantic, job.clip.tokens(), 1);
    let operations = block as f64 * job.blocks(model) as f64;
    if operations > MANY_OPERATIONS && job.cut != Some(job.blocks(model)) {
        eprintln!(
            "warning: the CPU emulates the NPU here, far too slowly for a video of {:.0} TFLOP: \
             use --schedule gpu or fp32, or a smaller size",
            operations / 1e12
        );
    }
}

/// Keeps what there is, whether or not the stream came to its end.
fn conclude(files: &Files<'_>, reporter: &Reporter<'_>, outcome: Report) -> Result<()> {
    let (request, record) = (files.request, &outcome.record);
    let mut error = outcome.stop.map(|stop| explain(files, record, stop));
    for (place, latent) in outcome.undecoded {
        let video = files.videos[place];
        let kept = rescue::keep_latent(&files.outputs, video, files.clip, &latent);
        error = error.map(|error| anyhow!("{error:#}; {kept}"));
    }
    let message = error.as_ref().map(|error| format!("{error:#}"));
    let report = reporter.report(record, outcome.rates, message);
    let reported = (request.report.as_ref()).map(|path| report::write_report(path, &report));
    let title = files.clip.to_string();
    let traced = (request.trace.as_ref()).map(|path| write_trace(path, record, &title));
    let slowest = record.worst_latency();
    if request.deadline.is_some_and(|seconds| slowest > seconds) {
        eprintln!("warning: the slowest video took {slowest:.1} s, over the deadline");
    }
    if request.json {
        println!("{report:#}");
    } else if let Some(period) = record.period().filter(|_| !request.quiet) {
        eprintln!(
            "a video every {period:.2} s, or {:.1} an hour",
            3600.0 / period
        );
    }
    error.map_or(Ok(()), Err)?;
    reported.into_iter().chain(traced).collect()
}

fn explain(files: &Files<'_>, record: &Record, stop: Error) -> anyhow::Error {
    let count = files.prompts.count();
    let done = count - files.videos.len() + record.videos.len();
    let advised = |stop| way_out::advise(files.request, stop, &record.failures);
    match stop {
        _ if stop.is_cancelled() => {
            anyhow!("interrupted with {done} of {count} videos made; --resume makes the rest")
        }
        Error::Stopped { video, .. } if count > 1 => {
            advised(stop).context(format!("video {} of {count}", files.videos[video] + 1))
        }
        _ => advised(stop),
    }
}
