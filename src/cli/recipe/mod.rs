//! How an output was made, as JSON that the output itself carries. See `docs/recipes.md`.

mod precision;
mod print;
mod prompts;
mod stamp;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Not,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use heterovdiff::{
    Job, Options, Placement, Precision, Setup,
    decoding::VideoDecoder,
    host::{Arithmetic, Engine},
    wan::{
        self, Model, Sampler,
        digest::{Digest, MergedLora},
    },
};
use heterovdiff_video::{Format, Spec, VideoWriter, read_recipe};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::{prompts::EncodedPrompts, stamp::Stamp};

/// Rises when a key changes its meaning, or a new one changes the video. A recipe states the lowest
/// that has all its keys.
const VERSION: u32 = 4;

/// `--no-recipe`.
#[derive(clap::Args)]
pub struct RecipeFlag {
    /// Keep the recipe, with the prompt's text, out of the files
    #[arg(long)]
    no_recipe: bool,
}

/// The keys that every version has.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Signature {
    version: u32,
    generator: String,
}

/// All that decides a video's bits, and nothing else: equal videos are then equal files.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Recipe {
    #[serde(flatten)]
    signature: Signature,
    pub prompt: Prompt,
    pub negative_prompt: Option<Prompt>,
    #[serde(flatten)]
    pub start: Start,
    pub frames: usize,
    pub width: usize,
    pub height: usize,
    pub sampling: Sampling,
    pub model: Digest,
    pub loras: Vec<MergedLora>,
    /// Whether the model holds its LoRAs already.
    pub is_artifact: bool,
    /// Unknown for another program's embeddings.
    pub text_encoder: Option<Digest>,
    pub blocks: usize,
    pub cut: usize,
    /// The devices that ran blocks.
    pub engines: BTreeMap<Engine, String>,
    /// That of the NPU's blocks. It is FP16 once it is known that the NPU ran none.
    #[serde(
        default = "precision::absent",
        skip_serializing_if = "precision::is_absent",
        with = "precision"
    )]
    pub npu_precision: Precision,
    pub static_scales: bool,
    pub float_blocks: BTreeSet<usize>,
    /// A latent has none.
    pub decoding: Option<Decoding>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    /// Its text is unknown.
    Encoded {
        embeddings: Digest,
    },
}

/// Where the first latent came from.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    Seed(u64),
    Noise(Digest),
}

/// The flags as they were given, and what they came to.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Sampling {
    #[serde(default, skip_serializing_if = "Sampler::is_euler")]
    pub sampler: Sampler,
    /// Where `renoise` drew its later noise, if the first came from a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    pub steps: Option<usize>,
    pub shift: Option<f32>,
    pub sigmas: Option<Vec<f32>>,
    pub guidance: f32,
    pub timesteps: Vec<f32>,
    /// Only for UniPC, whose timesteps do not give them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    noise_levels: Vec<f32>,
    #[serde(default, skip_serializing_if = "is_dense")]
    pub sparsity: f64,
}

fn is_dense(sparsity: &f64) -> bool {
    *sparsity == 0.0
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Decoding {
    pub decoder: Digest,
    pub engine: Engine,
    /// FP16 unless the NPU decoded.
    #[serde(
        default = "precision::absent",
        skip_serializing_if = "precision::is_absent",
        with = "precision"
    )]
    pub npu_precision: Precision,
    /// Whether the NPU or the GPU decoded, and had more than 8 bits for some layers.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub refined: bool,
    /// `--memory`, which sets the bands.
    pub memory: Option<u64>,
    pub fps: u32,
}

/// What a file says of how it was made.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Stored {
    Video(Box<Recipe>),
    /// `demo` joins its videos.
    Joined(Vec<Recipe>),
    Prompts(EncodedPrompts),
    /// All that a Y4M file has room for.
    Stamp {
        stamp: Stamp,
    },
}

/// What is wrong with a recipe in a sound file.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error(
        "its recipe has version {0}, and this release reads up to version {VERSION}: use a newer heterovdiff"
    )]
    Newer(u32),
    #[error("its recipe is damaged")]
    Damaged,
}

impl Signature {
    fn new() -> Self {
        Self {
            version: 1,
            generator: concat!("heterovdiff ", env!("CARGO_PKG_VERSION")).into(),
        }
    }
}

impl Prompt {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Encoded { .. } => None,
        }
    }
}

impl Start {
    pub fn seed(self) -> Option<u64> {
        match self {
            Self::Seed(seed) => Some(seed),
            Self::Noise(_) => None,
        }
    }
}

impl Decoding {
    /// What any engine would use. [`on`](Self::on) settles which does.
    pub fn new(decoder: &VideoDecoder, memory: Option<u64>, fps: u32) -> Result<Self> {
        Ok(Self {
            decoder: decoder.network().digest()?,
            engine: Engine::Cpu,
            npu_precision: Precision::F16,
            refined: !decoder.network().program().refined().is_empty(),
            memory,
            fps,
        })
    }

    /// With the precision of the NPU, if there is one.
    pub fn at(self, npu_precision: Option<Precision>) -> Self {
        let npu_precision = npu_precision.unwrap_or(self.npu_precision);
        Self {
            npu_precision,
            ..self
        }
    }

    pub fn on(self, engine: Engine) -> Self {
        Self {
            engine,
            npu_precision: precision::if_used(engine == Engine::Npu, self.npu_precision),
            refined: self.refined && engine != Engine::Cpu,
            ..self
        }
    }

    /// Whether version 1 lacks a key for it.
    fn is_new(self) -> bool {
        self.refined || self.npu_precision != Precision::F16
    }
}

impl Recipe {
    /// What the videos of `job` share, but for their text. The methods below fill in the rest.
    pub fn new(
        model: &Model,
        job: &Job<'_>,
        sampling: &wan::Sampling,
        options: &Options,
    ) -> Result<Self> {
        Ok(Self {
            signature: Signature::new(),
            prompt: Prompt::Text(String::new()),
            negative_prompt: None,
            start: Start::Seed(0),
            frames: job.clip.frames(),
            width: job.clip.width(),
            height: job.clip.height(),
            sampling: Sampling {
                sampler: job.schedule.sampler,
                seed: None,
                steps: sampling.steps,
                shift: sampling.shift,
                sigmas: sampling.sigmas.clone(),
                guidance: job.schedule.guidance,
                timesteps: Vec::from_iter(job.schedule.steps.iter().map(|step| step.timestep)),
                noise_levels: match job.schedule.sampler {
                    Sampler::UniPc => job.schedule.steps.iter().map(|step| step.sigma).collect(),
                    _ => Vec::new(),
                },
                sparsity: job.schedule.sparsity,
            },
            model: model.digest()?,
            loras: model.loras().to_vec(),
            is_artifact: model.is_artifact(),
            text_encoder: None,
            blocks: job.blocks(model),
            cut: 0,
            engines: BTreeMap::new(),
            npu_precision: options.npu_precision,
            static_scales: options.static_scales,
            float_blocks: options.float_blocks.iter().copied().collect(),
            decoding: None,
        })
    }

    pub fn of(&self, prompt: Prompt, start: Start) -> Self {
        Self {
            prompt,
            start,
            ..self.clone()
        }
    }

    /// With the seed that `renoise` draws from once a file has given the first noise.
    pub fn with_later_noise(mut self, seed: u64) -> Self {
        let is_used = self.sampling.sampler == Sampler::Renoise && self.start.seed().is_none();
        self.sampling.seed = is_used.then_some(seed);
        self
    }

    /// With the engines that ran its blocks, of which the GPU ran `cut`.
    pub fn denoised(mut self, setup: &Setup, cut: usize) -> Self {
        self.npu_precision = setup.npu_precision.unwrap_or(self.npu_precision);
        self.on(
            &setup.arithmetic,
            (setup.placement != Placement::Fp32).then_some(cut),
        )
    }

    /// The same for some of `devices`. No cut is FP32.
    pub fn on(mut self, devices: &BTreeMap<Engine, Arithmetic>, cut: Option<usize>) -> Self {
        let (is_fp32, cut) = (cut.is_none(), cut.unwrap_or(0));
        let ran = |engine| match engine {
            Engine::Gpu => cut > 0,
            Engine::Npu => cut < self.blocks && !is_fp32,
            Engine::Cpu => is_fp32,
        };
        let engines = devices.iter().filter(|(engine, _)| ran(**engine));
        self.engines = engines.map(|(&e, own)| (e, own.device.clone())).collect();
        self.npu_precision = precision::if_used(ran(Engine::Npu), self.npu_precision);
        self.cut = cut;
        self.versioned()
    }

    /// `None` gives the latent's.
    pub fn decoded(&self, decoding: impl Into<Option<Decoding>>) -> Self {
        let decoding = decoding.into();
        Self {
            decoding,
            ..self.clone()
        }
        .versioned()
    }

    fn versioned(mut self) -> Self {
        let has_precision =
            self.npu_precision != Precision::F16 || self.decoding.is_some_and(Decoding::is_new);
        self.signature.version = match has_precision {
            _ if !is_dense(&self.sampling.sparsity) => 4,
            _ if !self.sampling.sampler.is_euler() => 3,
            true => 2,
            false => 1,
        };
        self
    }

    pub fn is_fp32(&self) -> bool {
        self.engines.contains_key(&Engine::Cpu)
    }

    /// The first thing that `other` asks for differently. The NPU's precision counts only if the NPU
    /// has run some of these blocks, and the rest whichever engines do the work.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let mut pairs = self.request().into_iter().zip(other.request());
        let first = pairs.find(|(a, b)| a != b).map(|((name, _), _)| name);
        let is_rounded_otherwise =
            self.engines.contains_key(&Engine::Npu) && self.npu_precision != other.npu_precision;
        first.or(is_rounded_otherwise.then_some("NPU precision"))
    }

    /// What was asked for, under the names that messages use. Stamps are digests of these values.
    fn request(&self) -> [(&'static str, Value); 11] {
        let (sampling, decoding) = (&self.sampling, self.decoding);
        let loras = Vec::from_iter(self.loras.iter().map(|lora| (lora.digest, lora.strength)));
        let mut steps = vec![json!(sampling.timesteps), json!(sampling.guidance)];
        // Euler and dense attention add nothing, so that earlier stamps still match.
        if !sampling.sampler.is_euler() {
            steps.push(json!([
                sampling.sampler,
                sampling.seed,
                sampling.noise_levels
            ]));
        }
        if !is_dense(&sampling.sparsity) {
            steps.push(json!(sampling.sparsity));
        }
        [
            ("model", json!(self.model)),
            ("set of LoRAs", json!(loras)),
            ("prompt", json!(self.prompt)),
            ("negative prompt", json!(self.negative_prompt)),
            ("text encoder", json!(self.text_encoder)),
            ("noise", json!(self.start)),
            ("size", json!([self.frames, self.width, self.height])),
            ("sampling", json!(steps)),
            (
                "GPU arithmetic",
                json!([self.static_scales, self.float_blocks]),
            ),
            ("decoder", json!(decoding.map(|used| used.decoder))),
            ("frame rate", json!(decoding.map(|used| used.fps))),
        ]
    }
}

impl Stored {
    /// `None` for a file from the first release, from `--no-recipe` or from another program.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let named = || path.display().to_string();
        let text = read_recipe(path).with_context(named)?;
        let parsed = text.map(|text| Self::parse(&text).with_context(named));
        Ok(parsed.transpose()?.flatten())
    }

    /// `None` for another program's text, such as a user's comment on an MP4.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        if let Ok(stamp) = text.parse() {
            return Ok(Some(Self::Stamp { stamp }));
        }
        let json: Value = serde_json::from_str(text).unwrap_or_default();
        let signature = Signature::deserialize(json.get(0).unwrap_or(&json)).ok();
        let Some(Signature { version, .. }) =
            signature.filter(|signature| signature.generator.starts_with("heterovdiff "))
        else {
            return Ok(None);
        };
        ensure!(version <= VERSION, Unreadable::Newer(version));
        let stored = match &json {
            Value::Array(_) => Vec::deserialize(json).map(Self::Joined),
            _ if json["prompts"].is_array() => EncodedPrompts::deserialize(json).map(Self::Prompts),
            _ => Box::deserialize(json).map(Self::Video),
        };
        stored.map(Some).context(Unreadable::Damaged)
    }
}

impl RecipeFlag {
    pub fn is_wanted(&self) -> bool {
        !self.no_recipe
    }

    /// The text for a file to carry, unless the flag forbids it.
    pub fn text(&self, recipe: &impl Serialize) -> Option<String> {
        self.is_wanted()
            .then(|| serde_json::to_string(recipe).expect("its keys are text"))
    }

    /// Starts a video that holds the videos of `recipes` in turn.
    pub fn writer(
        &self,
        path: &Path,
        spec: Spec,
        recipes: &[Recipe],
    ) -> heterovdiff_video::Result<VideoWriter> {
        let text = match (Format::of(path)?, recipes) {
            (Format::Y4m, [one]) => self.is_wanted().then(|| Stamp::of(one).to_string()),
            (Format::Y4m, _) | (_, []) => None,
            (_, [one]) => self.text(one),
            (_, several) => self.text(&several),
        };
        match text {
            Some(text) => VideoWriter::with_recipe(path, spec, &text),
            None => VideoWriter::create(path, spec),
        }
    }
}
