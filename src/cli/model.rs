//! The flags that name a model and its steps, shared by the commands.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use heterovdiff::wan::{Lora, Model, Sampler, Sampling, Sources};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{engines::warn, recipe};

/// `--model`, and the files that go with it.
#[derive(clap::Args)]
pub struct Named {
    /// A checkpoint (folder, weight file or Hub repository such as cszy98/DCM), or MODEL.hvd
    #[arg(long, value_name = "MODEL")]
    pub model: PathBuf,
    #[command(flatten)]
    pub parts: Parts,
}

impl Named {
    /// Opens the model. Its decoder and text encoder are opened, or downloaded, when first used.
    pub fn open(&self) -> Result<Model> {
        self.parts.open(&self.model)
    }

    /// Every path that the flags name, none of which an output may replace.
    pub fn files(&self) -> Vec<PathBuf> {
        self.parts.files(&self.model)
    }
}

/// Parts of a model that are kept elsewhere.
#[derive(clap::Args)]
pub struct Parts {
    /// The VAE, in place of the model's own: a file, a folder or a repository
    #[arg(long, value_name = "PATH")]
    vae: Option<PathBuf>,
    /// The umT5 encoder, in place of the model's own: a file, a folder or a repository
    #[arg(long, value_name = "PATH")]
    text_encoder: Option<PathBuf>,
    /// tokenizer.json or spiece.model, if it is not with the encoder
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
    /// Apply a LoRA, at strength 1 unless one is given; may be repeated
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    pub lora: Vec<PathBuf>,
}

impl Parts {
    /// Opens `model` with these parts.
    pub fn open(&self, model: &Path) -> Result<Model> {
        let mut sources = Sources::default();
        sources.vae.clone_from(&self.vae);
        sources.text_encoder.clone_from(&self.text_encoder);
        sources.tokenizer.clone_from(&self.tokenizer);
        sources.loras = self.loras();
        sources.download = true;
        open(model, &sources)
    }

    /// Those of `--lora`.
    pub fn loras(&self) -> Vec<Lora> {
        let loras = self.lora.iter().map(|name| split_strength(name));
        loras.map(|(file, by)| Lora::new(file, by)).collect()
    }

    /// `model`, and the path of each part.
    pub fn files(&self, model: &Path) -> Vec<PathBuf> {
        let parts = [&self.vae, &self.text_encoder, &self.tokenizer];
        let loras = self.lora.iter().map(|name| split_strength(name).0);
        let named = [model].into_iter().chain(loras).map(PathBuf::from);
        named.chain(parts.into_iter().flatten().cloned()).collect()
    }
}

/// Opens a model, and prints its warnings.
pub fn open(path: &Path, sources: &Sources) -> Result<Model> {
    let model = Model::open_with(path, sources)?;
    warn(model.warnings());
    Ok(model)
}

fn split_strength(lora: &Path) -> (&Path, f32) {
    let with_strength = || {
        let (file, strength) = lora.to_str().filter(|_| !lora.exists())?.rsplit_once(':')?;
        Some((Path::new(file), strength.parse().ok()?))
    };
    with_strength().unwrap_or((lora, 1.0))
}

/// The sampler's steps.
#[derive(clap::Args)]
pub struct Steps {
    /// How a step leads to the next; renoise is for few-step models other than DCM [default: the
    /// artifact's, renoise for a DMD pipeline's folder, or euler]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = sampler_names())]
    sampler: Option<Sampler>,
    /// Take this many steps [default: the artifact's, or those that the model was distilled for]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Shift the noise levels toward 1 [default: 1 with --sigmas; with --steps 3, or for unipc
    /// the folder's]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    shift: Option<f32>,
    /// The noise level of each step, falling from at most 1
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = trimmed_number)]
    sigmas: Option<Vec<f32>>,
    /// Weight of the prompt against the negative prompt; above 1, a step takes two passes,
    /// and 0 or 1 is none [default: the artifact's, or 1]
    #[arg(long, value_name = "G", allow_negative_numbers = true)]
    guidance: Option<f32>,
    /// The share of self-attention to skip, below 1; 0 is dense attention [default: the
    /// artifact's, 0.8 for FastWan, or 0]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    sparsity: Option<f64>,
}

impl Steps {
    /// The choice, checked as far as it can be without a model.
    pub fn sampling(&self) -> Result<Sampling> {
        let mut sampling = Sampling::default();
        sampling.sampler = self.sampler;
        sampling.steps = self.steps;
        sampling.shift = self.shift;
        sampling.sigmas.clone_from(&self.sigmas);
        sampling.guidance = self.guidance;
        sampling.sparsity = self.sparsity;
        sampling.validate()?;
        Ok(sampling)
    }
}

impl From<&recipe::Sampling> for Steps {
    fn from(sampling: &recipe::Sampling) -> Self {
        Self {
            sampler: Some(sampling.sampler),
            steps: sampling.steps,
            shift: sampling.shift,
            sigmas: sampling.sigmas.clone(),
            guidance: Some(sampling.guidance),
            sparsity: Some(sampling.sparsity),
        }
    }
}

/// Says where `sampling` may surprise a user of other tools.
pub fn advise(model: &Model, sampling: &Sampling, quiet: bool) {
    warn(&model.sampling_warnings(sampling));
    if let Some(note) = model.scheduler_note(sampling).filter(|_| !quiet) {
        eprintln!("note: {note}");
    }
}

fn sampler_names() -> impl TypedValueParser<Value = Sampler> {
    let names = Sampler::ALL.iter().map(|sampler| sampler.name());
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

fn trimmed_number(text: &str) -> Result<f32> {
    Ok(text.trim().parse()?)
}

/// A bar that shows only on a terminal, and goes when it is dropped.
pub fn progress_bar(activity: &'static str, len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta} left");
    ProgressBar::new(len as u64)
        .with_style(style.expect("the template is valid"))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}
