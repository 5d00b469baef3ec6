//! The prompts and the noise of each video.

use std::{fs::File, io::Write, ops::Range, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use heterovdiff::wan::{self, Clip, Embeddings, EmbeddingsFile, Model, digest::Digest};

use super::{Request, recipes::Wording};
use crate::cli::{
    model,
    recipe::{EncodedPrompts, Prompt, Start, Stored},
};

/// The paper's workload: frames, width and height.
const DEFAULT_SIZE: [usize; 3] = [49, 832, 480];
/// Prompts that share one pass over the text encoder's files.
const BATCH: usize = 64;

/// Where the videos start.
pub enum Noise {
    Seeded { seed: u64, step: u64 },
    Given(Vec<f32>, Digest),
}

impl Noise {
    /// The noise, and the size that it or the flags give.
    pub fn open(request: &Request) -> Result<(Self, Clip)> {
        let size = |[frames, width, height]: [usize; 3]| {
            let width = request.width.unwrap_or(width);
            Clip::new(
                request.frames.unwrap_or(frames),
                width,
                request.height.unwrap_or(height),
            )
        };
        let Some(path) = &request.noise else {
            let (seed, step) = (request.seed, request.seed_step);
            return Ok((Self::Seeded { seed, step }, size(DEFAULT_SIZE)?));
        };
        let (clip, noise) = wan::read_latent(path, "noise")?;
        let asked = size([clip.frames(), clip.width(), clip.height()])?;
        ensure!(
            asked == clip,
            "{} is noise for {clip}, not for {asked}",
            path.display()
        );
        let digest = Digest::of(&noise);
        Ok((Self::Given(noise, digest), clip))
    }

    pub fn start(&self, video: usize) -> Start {
        match *self {
            Self::Seeded { seed, step } => {
                Start::Seed(seed.wrapping_add(step.wrapping_mul(video as u64)))
            }
            Self::Given(_, digest) => Start::Noise(digest),
        }
    }

    pub fn of(&self, video: usize, clip: Clip) -> Vec<f32> {
        match self {
            Self::Given(noise, _) => noise.clone(),
            Self::Seeded { .. } => clip.noise(self.start(video).seed().unwrap_or_default()),
        }
    }
}

/// What the videos show.
pub enum Prompts {
    Texts(Vec<String>),
    File(PromptFile),
}

/// `--embeds`.
pub struct PromptFile {
    file: EmbeddingsFile,
    noted: Option<EncodedPrompts>,
    /// Each video's prompt, and its place in the file.
    chosen: Vec<(usize, Prompt)>,
}

impl PromptFile {
    /// Reads every prompt, so that none can stop the stream part of the way through.
    fn open(path: &Path, only: Option<&Prompt>) -> Result<Self> {
        let file = EmbeddingsFile::open(path)?;
        // The embeddings do not depend on their recipe, so one that cannot be read is no obstacle.
        let noted = match file.recipe().map(Stored::parse) {
            Some(Ok(Some(Stored::Prompts(noted)))) => Some(noted),
            _ => None,
        };
        let mut chosen = Vec::new();
        for place in 0..file.prompts() {
            let noted = noted.as_ref().and_then(|noted| noted.prompts.get(place));
            chosen.push((place, Prompt::of(&file.read(place)?, noted)));
        }
        if let Some(only) = only {
            let found = chosen.into_iter().find(|(_, prompt)| prompt == only);
            let missing = || format!("{} does not have the recipe's prompt", path.display());
            chosen = vec![found.with_context(missing)?];
        }
        Ok(Self {
            file,
            noted,
            chosen,
        })
    }

    fn read(&self, video: usize) -> Result<Embeddings> {
        Ok(self.file.read(self.chosen[video].0)?)
    }

    fn negative(&self) -> Result<Option<(Embeddings, Prompt)>> {
        let noted = (self.noted.as_ref()).and_then(|noted| noted.negative_prompt.as_ref());
        Ok(self.file.negative()?.map(|embeddings| {
            let prompt = Prompt::of(&embeddings, noted);
            (embeddings, prompt)
        }))
    }
}

impl Prompts {
    /// `only` picks one prompt from a file of embeddings.
    pub fn open(request: &Request, only: Option<&Prompt>) -> Result<Self> {
        if let Some(path) = &request.embeds {
            return Ok(Self::File(PromptFile::open(path, only)?));
        }
        let texts = request.prompts.read()?;
        ensure!(!texts.is_empty(), "give --prompt, --prompts or --embeds");
        Ok(Self::Texts(texts))
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Texts(texts) => texts.len(),
            Self::File(file) => file.chosen.len(),
        }
    }

    pub fn prompt(&self, video: usize) -> Prompt {
        match self {
            Self::Texts(texts) => Prompt::Text(texts[video].clone()),
            Self::File(file) => file.chosen[video].1.clone(),
        }
    }

    /// Finds, before the weights are loaded, whether they suit the model. Returns the digest of
    /// their text encoder, if that is known.
    pub fn check(&self, model: &Model) -> Result<Option<Digest>> {
        let Self::File(file) = self else {
            return Ok(Some(model.text_encoder()?.digest()?));
        };
        let (found, needed) = (file.read(0)?.width(), model.text_dim());
        ensure!(
            found == needed,
            "the embeddings are {found} wide, but this model needs {needed}"
        );
        Ok(file.noted.as_ref().map(|noted| noted.text_encoder))
    }

    /// The negative prompt: the flag's, else the file's, else the empty one, as upstream has it.
    pub fn negative(
        &self,
        model: &Model,
        text: Option<&str>,
        wording: &mut Wording,
    ) -> Result<Embeddings> {
        if let Self::File(file) = self {
            match (file.negative(), text) {
                (Ok(Some((embeddings, prompt))), _) if text.is_none() || text == prompt.text() => {
                    wording.negative = Some(prompt);
                    return Ok(embeddings);
                }
                (Err(error), None) => return Err(error),
                (_, None) => bail!(
                    "guidance needs a negative prompt: give --negative-prompt here, or to `encode`"
                ),
                _ => {}
            }
        }
        let (encoder, text) = (model.text_encoder()?, text.unwrap_or_default());
        wording.encoders.push(encoder.digest()?);
        wording.negative = Some(Prompt::Text(text.into()));
        Ok(
            model::encode_named(&encoder, &[text.into()], |_| "the negative prompt".into())?
                .remove(0),
        )
    }
}

/// The embeddings of the videos to make, each read when it is needed, so that memory does not
/// grow with the stream.
pub enum Encoded<'a> {
    Memory(Vec<Embeddings>),
    Given(&'a PromptFile, &'a [usize]),
    Spilled {
        file: File,
        width: usize,
        places: Vec<Range<usize>>,
    },
}

impl<'a> Encoded<'a> {
    /// Encodes the prompts of `videos`. A long list goes to a file with no name in `folder`.
    pub fn new(
        prompts: &'a Prompts,
        videos: &'a [usize],
        model: &Model,
        folder: &Path,
    ) -> Result<Self> {
        let texts = match prompts {
            Prompts::File(file) => return Ok(Self::Given(file, videos)),
            Prompts::Texts(texts) => texts,
        };
        let encoder = model.text_encoder()?;
        let encode = |batch: &[usize]| {
            let texts: Vec<_> = batch.iter().map(|&video| texts[video].clone()).collect();
            model::encode_named(&encoder, &texts, |place| {
                format!("prompt {}", batch[place] + 1)
            })
        };
        if videos.len() <= BATCH {
            return Ok(Self::Memory(encode(videos)?));
        }
        let no_room = || format!("cannot keep the encoded prompts in {}", folder.display());
        let mut file = tempfile::tempfile_in(folder).with_context(no_room)?;
        let (mut places, mut end) = (Vec::new(), 0);
        for batch in videos.chunks(BATCH) {
            for prompt in encode(batch)? {
                file.write_all(bytemuck::cast_slice(prompt.rows()))
                    .with_context(no_room)?;
                places.push(end..end + prompt.rows().len());
                end += prompt.rows().len();
            }
        }
        let width = model.text_dim();
        Ok(Self::Spilled {
            file,
            width,
            places,
        })
    }

    /// The prompt of the video at `place` in the stream.
    pub fn read(&self, place: usize) -> Result<Embeddings> {
        Ok(match self {
            Self::Memory(prompts) => prompts[place].clone(),
            Self::Given(file, videos) => file.read(videos[place])?,
            Self::Spilled {
                file,
                width,
                places,
            } => {
                let mut rows = vec![0.0_f32; places[place].len()];
                let offset = places[place].start * size_of::<f32>();
                file.read_exact_at(bytemuck::cast_slice_mut(&mut rows), offset as u64)?;
                Embeddings::new(*width, rows)?
            }
        })
    }
}
