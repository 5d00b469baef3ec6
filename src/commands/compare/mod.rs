//! `heterovdiff compare`.

mod picture;
mod recipes;
mod report;
mod ssim;
mod vbench;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use heterovdiff::decoding::VideoDecoder;
use heterovdiff::host::stream::{Failure, Observer};
use heterovdiff::host::{Engine, Unwatched};
use heterovdiff::wan::{Lora, Model, Sources, digest::MergedLora};
use heterovdiff::{Job, Pipeline, Placement};
use heterovdiff_reference::metrics::{psnr, relative_l2, update_error};

use self::picture::Picture;
use self::recipes::PathRecipes;
use self::report::{BlockError, Score, Scoreboard, VideoScores};
use self::vbench::VBench;
use crate::cli::engines::{EngineFlags, warn};
use crate::cli::model::{Named, open, progress_bar};
use crate::cli::recipe::RecipeFlag;
use crate::cli::study::{Execution, Sample, Samples};

/// The paper gives the GPU 51 of 180 block executions.
const PAPER_SHARE: f64 = 51.0 / 180.0;
const REFERENCE: &str = "fp32";
/// FP32 at the sparsity that the model was trained for, if the other paths have another.
const BASE: &str = "base";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Named,
    /// Give the engines this artifact of the same model, such as one from `calibrate`
    #[arg(long, value_name = "MODEL.hvd")]
    artifact: Option<PathBuf>,
    #[command(flatten)]
    samples: Samples,
    /// The block executions that the cut path gives to the GPU [default: 51 of every 180]
    #[arg(long, value_name = "K")]
    cut: Option<usize>,
    /// Frames of the first video, with a row for each path
    #[arg(short, long, value_name = "FILE.png", default_value = "compare.png")]
    output: PathBuf,
    /// Write every video as FOLDER/PATH/PROMPT-SAMPLE.mp4, the names that VBench looks for
    #[arg(long, value_name = "FOLDER")]
    vbench: Option<PathBuf>,
    #[command(flatten)]
    carried: RecipeFlag,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engines: EngineFlags,
}

pub fn run(args: Args) -> Result<()> {
    let mut study = args.samples.check()?;
    let picture = Picture::new(args.output, &args.model.files())?;
    let vbench = args
        .vbench
        .map(|folder| VBench::new(folder, &study, args.carried))
        .transpose()?;
    let model = Arc::new(args.model.open()?);
    if model.is_artifact() {
        eprintln!(
            "warning: an artifact's FP32 path has INT8 weights too; a checkpoint shows their error"
        );
    }
    let quantised = match &args.artifact {
        Some(path) => Arc::new(with_same_loras(path, &model, args.model.parts.loras())?),
        None => Arc::clone(&model),
    };
    // Added LoRAs change the ranks.
    let sizes = |model: &Model| {
        let mut shape = *model.layout().shape();
        shape.ranks = Default::default();
        (
            shape,
            model.layout().gate().is_some(),
            model.blocks(),
            model.experts(),
        )
    };
    ensure!(
        sizes(&quantised) == sizes(&model),
        "--artifact is not of the same model as --model"
    );

    // As `generate` would run the artifact.
    study.sampling.sparsity.get_or_insert(quantised.sparsity());
    let mut job = study.job(&model)?;
    let blocks = job.blocks(&model);
    let cut = args
        .cut
        .unwrap_or((blocks as f64 * PAPER_SHARE).round() as usize);
    job.cut = Some(cut);
    let decoder = VideoDecoder::of(model.decoder()?, job.clip, None);
    warn(decoder.network().warnings());
    decoder.check(Engine::Cpu)?;
    let options = args.engines.options();
    let mut pipeline = Pipeline::new(quantised, &options);
    let setup = pipeline.prepare(&job, &Unwatched)?;
    if let Some(reason) = &setup.no_npu {
        anyhow::bail!("{reason}");
    }
    warn(setup.npu_precision_note.as_ref());
    let vbench = vbench.map(|vbench| {
        let models = [&model, pipeline.model()];
        anyhow::Ok((
            vbench,
            PathRecipes::new(&study, models, &job, &decoder, &options, &setup)?,
        ))
    });
    let vbench = vbench.transpose()?;
    let mut paths = vec![
        ("npu", Placement::Npu),
        ("gpu", Placement::Gpu),
        ("cut", Placement::Pipeline),
    ];
    if let Some(reason) = &setup.no_gpu {
        eprintln!("warning: {reason}; comparing the NPU alone");
        paths.truncate(1);
    }

    let base_sparsity = Some(model.trained_sparsity()).filter(|&own| own != job.schedule.sparsity);
    let renders = paths.len() + 1 + usize::from(base_sparsity.is_some());
    let bar = progress_bar("comparing", study.videos() * renders);
    let mut comparison = Comparison {
        model: &model,
        report: Scoreboard::new(&setup, cut, blocks, job.schedule.sparsity, base_sparsity),
        finished: &|| bar.inc(1),
        job,
        pipeline,
        paths,
        decoder,
        picture,
        vbench,
    };
    study.for_each(&model, |sample| comparison.add(&sample))?;
    bar.finish_and_clear();
    if args.json {
        println!("{}", serde_json::to_string_pretty(&comparison.report)?);
    } else {
        println!("{}\n{}", comparison.report, comparison.picture);
    }
    Ok(())
}

/// Opens `--artifact`, and adds those of `flags`, the last LoRAs of `model`, that it does not hold.
fn with_same_loras(path: &Path, model: &Model, flags: Vec<Lora>) -> Result<Model> {
    let artifact = Model::open(path)?;
    if !flags.is_empty() && !artifact.knows_its_loras() {
        eprintln!("note: --artifact is too old to list its LoRAs, so it is taken to hold them");
        return Ok(artifact);
    }
    let records = &model.loras()[model.loras().len() - flags.len()..];
    let mut sources = Sources::default();
    sources.download = true;
    for (lora, record) in flags.into_iter().zip(records) {
        let is_same = |held: &&MergedLora| held.digest == record.digest;
        let [held, asked] = [artifact.loras(), model.loras()]
            .map(|loras| Vec::from_iter(loras.iter().filter(is_same).map(|it| it.strength)));
        if held.is_empty() {
            eprintln!("note: --artifact lists no {}, so it is added", record.name);
            sources.loras.push(lora);
        } else if held != asked {
            let name = &record.name;
            bail!("--artifact holds {name} at strength {held:?}, not {asked:?}");
        }
    }
    match sources.loras.is_empty() {
        true => Ok(artifact),
        false => open(path, &sources),
    }
}

struct Comparison<'a> {
    model: &'a Model,
    job: Job<'static>,
    pipeline: Pipeline,
    /// Those that are measured against FP32.
    paths: Vec<(&'static str, Placement)>,
    decoder: VideoDecoder,
    picture: Picture,
    vbench: Option<(VBench, PathRecipes)>,
    report: Scoreboard,
    /// Hears of each video of each path.
    finished: &'a dyn Fn(),
}

impl Comparison<'_> {
    fn add(&mut self, sample: &Sample<'_>) -> Result<()> {
        let (is_first, mut job) = (self.report.is_empty(), sample.job(&self.job));
        (job.placement, job.cut) = (Placement::Fp32, None);
        let expected_latent = sample.denoise(self.model, &job, |execution, hidden| {
            let input = is_first.then(|| hidden.to_vec());
            execution.weights.run(execution.pass, hidden)?;
            if let Some(input) = input {
                let engines = self.report.engines.keys().copied();
                let states = [&input[..], hidden];
                let error = block_error(&mut self.pipeline, engines, &job, &execution, states)?;
                self.report.block_errors.push(error);
            }
            Ok(())
        })?;
        let expected = self.render(REFERENCE, &job, sample, &expected_latent)?;

        let (mut scores, clip) = (VideoScores::of(sample), job.clip);
        let score = |latent: &[f32], video: &[f32]| Score {
            latent: relative_l2(latent, &expected_latent),
            psnr: psnr(video, &expected),
            ssim: ssim::mean(video, &expected, clip.width(), clip.height()),
        };
        if let Some(sparsity) = self.report.base_sparsity {
            let mut job = job.clone();
            job.schedule.sparsity = sparsity;
            let latent = sample.denoise(self.model, &job, |execution, hidden| {
                Ok(execution.weights.run(execution.pass, hidden)?)
            })?;
            let video = self.render(BASE, &job, sample, &latent)?;
            scores.paths.insert(BASE, score(&latent, &video));
        }
        for (name, placement) in self.paths.clone() {
            let mut job = job.clone();
            (job.placement, job.cut) = (
                placement,
                self.job.cut.filter(|_| placement == Placement::Pipeline),
            );
            let watch = FailureWatch::default();
            let latent = self
                .pipeline
                .denoise_seeded(&job, sample.prompt, sample.seed, &watch)?;
            if let Some(failure) = watch.0.into_inner() {
                bail!("the {name} path did not finish: {failure}");
            }
            let video = self.render(name, &job, sample, &latent)?;
            scores.paths.insert(name, score(&latent, &video));
        }
        if is_first {
            self.picture.write(self.job.clip)?;
        }
        self.report.add(scores);
        Ok(())
    }

    /// Every path is decoded in FP32, so that the videos differ only by their denoiser. Returns
    /// `[frame][3][height][width]`.
    fn render(
        &mut self,
        path: &'static str,
        job: &Job<'_>,
        sample: &Sample<'_>,
        latent: &[f32],
    ) -> Result<Vec<f32>> {
        let mut video = Vec::new();
        let mut keep = |frame: &[f32]| {
            video.extend_from_slice(frame);
            Ok(())
        };
        self.decoder
            .decode(None, latent, &Unwatched, &mut keep, &mut |_| {})?;
        if self.report.is_empty() {
            self.picture.add_row(path, self.job.clip, &video);
        }
        if let Some((vbench, recipes)) = &self.vbench {
            vbench.write(path, sample, self.job.clip, &video, recipes.of(sample, job))?;
        }
        (self.finished)();
        Ok(video)
    }
}

/// The other engine takes over from one that fails, and its video would pass for the cut's.
#[derive(Default)]
struct FailureWatch(OnceLock<String>);

impl Observer for FailureWatch {
    fn engine_failed(&self, failure: &Failure) {
        self.0.get_or_init(|| failure.message.clone());
    }
}

/// Each engine starts from FP32's input, so that the error is this block's alone.
fn block_error(
    pipeline: &mut Pipeline,
    engines: impl Iterator<Item = Engine>,
    job: &Job<'_>,
    &Execution {
        step, block, pass, ..
    }: &Execution<'_>,
    [input, expected]: [&[f32]; 2],
) -> Result<BlockError> {
    let errors = engines.map(|engine| {
        let mut hidden = input.to_vec();
        pipeline.run_blocks(engine, block..block + 1, pass, job.sparsity(), &mut hidden)?;
        Ok((engine, update_error(input, &hidden, expected)))
    });
    Ok(BlockError {
        step,
        block,
        errors: errors.collect::<Result<_>>()?,
    })
}
