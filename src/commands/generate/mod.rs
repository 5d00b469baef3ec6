//! `heterovdiff generate`.

mod args;
mod child;
mod earlier;
mod embeds;
mod encoded;
mod inputs;
mod outputs;
mod progress;
mod recipes;
mod remake;
mod report;
mod rescue;
mod resume;
mod videos;
mod way_out;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, anyhow, ensure};
use heterovdiff::{
    Error, Job, Pipeline, Placement, Report, Setup,
    decoding::{Preview, VideoDecoder},
    host::{Weights, remote, stream::Record},
    wan::{Clip, Model},
};
use heterovdiff_layout::{Expert, program::Element, wan::BlockProgram};
use heterovdiff_pipeline::Warnings;
use heterovdiff_video::copy_video;

use self::{
    args::Request,
    child::GpuProcess,
    encoded::Encoded,
    inputs::{Noise, Prompts},
    outputs::Outputs,
    progress::Progress,
    recipes::{Recipes, Wording},
    remake::Original,
    report::Reporter,
    rescue::Rescue,
    resume::Found,
    videos::RequestedVideos,
};
use crate::cli::{
    engines::warn,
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
pub fn run(mut args: Args) -> Result<()> {
    let original = args.request.recipe.as_deref().map(Original::read);
    let original = original.transpose()?;
    if let Some(original) = &original {
        original.fill(&mut args)?;
    }
    let (request, model_files) = (&args.request, args.model.files());
    let mut files = Files::open(request, &model_files, original.as_ref())?;
    let sampling = request.steps.sampling()?;
    let negative = request.prompts.negative_prompt.as_deref();
    let model = Arc::new(args.model.open()?);

    model::advise(&model, &sampling, request.quiet);
    let mut job = Job::new(files.clip, model.schedule(&sampling)?);
    (job.placement, job.cut, job.deadline) = (request.schedule, request.cut.0, request.deadline);
    job.check(&model)?;
    ensure!(
        job.is_guided() || negative.is_none(),
        "a negative prompt has no effect without --guidance"
    );
    let mut wording = Wording {
        negative: None,
        encoder: files.prompts.check(&model)?,
        negative_encoder: None,
    };
    let mut decoder = VideoDecoder::new(&model, files.clip, &request.decoding)?.with_queues();
    if original
        .as_ref()
        .is_some_and(Original::had_plain_int8_decoder)
    {
        decoder = decoder.unrefined();
    }
    (job.decoder, job.decode_on) = (Some(&decoder), request.decode_on.engine());
    let preview = request
        .preview
        .as_ref()
        .map(|taehv| Preview::open(taehv, files.clip, request.decoding.memory));
    let preview = preview.transpose().context("the preview")?;
    let decoders = preview.iter().map(Preview::decoder).chain([&decoder]);
    warn(decoders.flat_map(|decoder| decoder.network().warnings()));

    let mut pipeline = Pipeline::new(Arc::clone(&model), &request.engines.options());
    let _child = connect_gpu(request, &mut pipeline)?;
    if job.is_guided() {
        job.negative = Some(files.prompts.negative(&model, negative, &mut wording)?);
    } else {
        files.prompts.drop_negatives();
    }
    let mut recipes = Recipes::new(&files, &model, &job, wording, (&decoder, preview.as_ref()))?;
    if let Some(original) = &original {
        original.check(&recipes.asked(&files, 0).decoded(recipes.decoding))?;
    }
    let setup = pipeline.prepare(&job, &Interruptible);
    let setup = setup.map_err(|error| way_out::advise(request, error, &[]))?;
    recipes.ask_engines(&setup);
    files.noise.settle(job.schedule.sampler);
    resume::recall_seeds(&mut files);
    let found = resume::find(&files, &recipes, &setup)?;
    files.skip(&found, &model_files)?;
    recover_latents(&files);
    announce(&files, &setup, &found);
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
    let run = (&files, &recipes, &setup);
    let reporter = Reporter::new(run, &job, blocks, weight_bytes, found);
    reporter.update(&Record::default());
    let videos = RequestedVideos {
        files: &files,
        recipes: &recipes,
        setup: &setup,
        original,
        encoded,
        preview,
        unwritten: Mutex::default(),
    };
    // The CPU comes first: it is listed only if it has work, and has then been planned for.
    let plan = (setup.engines.keys().rev()).find_map(|&engine| decoder.plan(engine).ok());
    let decode = plan.map_or(0, |plan| plan.useful_operations());
    let progress = Progress::new(
        &files,
        &reporter,
        blocks,
        decode.div_ceil(block_operations(&model, &job)),
    );
    let outcome = pipeline.run_prepared(&setup, &job, &videos, &progress)?;
    drop(progress);
    conclude(&videos, &reporter, outcome)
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
    fn open(
        request: &'a Request,
        model_files: &[PathBuf],
        original: Option<&Original>,
    ) -> Result<Self> {
        let prompts = Prompts::open(request, original.map(|video| &video.recipe))?;
        let (noise, clip) = Noise::open(request, &prompts)?;
        let outputs = Outputs::new(request, clip, prompts.count())?;
        let may_be_finished =
            |&video: &usize| request.resume && outputs.exists(&outputs.video(video));
        let videos = Vec::from_iter((0..prompts.count()).filter(|video| !may_be_finished(video)));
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

    /// Settles which videos to make, now that those that exist have been judged.
    fn skip(&mut self, found: &Found, model_files: &[PathBuf]) -> Result<()> {
        let (outputs, is_finished) = (&self.outputs, |video: &_| {
            found.finished.contains_key(video)
        });
        self.videos = Vec::from_iter((0..self.prompts.count()).filter(|v| !is_finished(v)));
        let renamed = outputs.renamed().filter(|_| found.is_renamed);
        if found.stale > 0 || renamed.is_some() {
            let written = renamed.iter().map(|_| 0).chain(self.videos.clone());
            outputs.check(&Vec::from_iter(written), model_files)?;
        }
        if let Some((video, latent)) = renamed {
            if let Some((from, to)) = latent.filter(|old| old.is_file()).zip(outputs.latent(0)) {
                copy_video(&from, &to)?;
            }
            copy_video(&video, &outputs.video(0))?;
        }
        Ok(())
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

/// Moves what killed runs left out of this one's way.
fn recover_latents(files: &Files<'_>) {
    for &video in &files.videos {
        if let Some(kept) = Rescue::of(&files.outputs, video).recover() {
            eprintln!("warning: an earlier run was killed during a decode; {kept}");
        }
    }
}

fn announce(files: &Files<'_>, setup: &Setup, found: &Found) {
    for warning in Warnings::of_setup(setup) {
        eprintln!("warning: {warning}");
    }
    for (doubt, count) in &found.doubts {
        eprintln!("warning: skipping {count} of the videos {}", doubt.reason());
    }
    files.noise.seeds.announce(files.videos.iter().copied());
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
    if found.stale > 0 {
        let stale = found.stale;
        eprintln!("making {stale} of {count} videos again, since their files hold something else");
    }
}

/// Those of one block, for a short prompt.
fn block_operations(model: &Model, job: &Job<'_>) -> u64 {
    let block = BlockProgram {
        layout: model.layout(),
        expert: Expert::Semantic,
        tokens: job.clip.tokens(),
        context_rows: 1,
        last_row_count: 1,
        hidden: Element::F32,
        sparsity: job.sparsity(),
    };
    block.operations()
}

/// Without this, the real model on a PC would seem to hang before its first block.
fn warn_if_slow(model: &Model, job: &Job<'_>) {
    /// Several minutes of one core on the instruction model.
    const MANY_OPERATIONS: f64 = 1e13;
    let operations = block_operations(model, job) as f64 * job.blocks(model) as f64;
    if operations > MANY_OPERATIONS && job.cut != Some(job.blocks(model)) {
        eprintln!(
            "warning: the CPU emulates the NPU here, far too slowly for a video of {:.0} TFLOP: \
             use --schedule gpu or fp32, or a smaller size",
            operations / 1e12
        );
    }
}

/// Keeps what there is, whether or not the stream came to its end.
fn conclude(videos: &RequestedVideos<'_>, reporter: &Reporter<'_>, outcome: Report) -> Result<()> {
    let files = videos.files;
    let (request, record) = (files.request, &outcome.record);
    let mut error = outcome.stop.map(|stop| explain(files, record, stop));
    for ((place, latent), cut) in outcome.undecoded.into_iter().zip(outcome.undecoded_cuts) {
        let recipe = videos.recipe(place, cut);
        let save = |path: &Path| videos.save_latent(path, &latent, &recipe);
        let kept = Rescue::of(&files.outputs, files.videos[place]).keep(save);
        error = error.map(|error| anyhow!("{error:#}; {kept}"));
    }
    let message = error.as_ref().map(|error| format!("{error:#}"));
    let mut report = reporter.report(record, outcome.rates, message);
    let counts = outcome.score_blocks;
    report["score_blocks"] = serde_json::json!({
        "made": counts.made, "retried": counts.retried, "integer": counts.integer
    });
    report["gpu_kernel_seconds"] = outcome.gpu_kernel_seconds.into();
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
