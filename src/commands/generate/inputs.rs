//! The prompts and the noise of each video.

use std::{fs::File, io::Write, ops::Range, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use heterovdiff::wan::{self, Clip, Embeddings, EmbeddingsFile, Model};

use super::Request;
use crate::cli::model;

/// The paper's workload: frames, width and height.
const DEFAULT_SIZE: [usize; 3] = [49, 832, 480];
/// Prompts that share one pass over the text encoder's files.
const BATCH: usize = 64;

/// Where the videos start.
pub enum Noise {
    Seeded { seed: u64, step: u64 },
    Given(Vec<f32>),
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
        Ok((Self::Given(noise), clip))
    }

    pub fn seed(&self, video: usize) -> Option<u64> {
        let Self::Seeded { seed, step } = self else {
            return None;
        };
        Some(seed.wrapping_add(step.wrapping_mul(video as u64)))
    }

    pub fn of(&self, video: usize, clip: Clip) -> Vec<f32> {
        match self {
            Self::Given(noise) => noise.clone(),
            Self::Seeded { .. } => clip.noise(self.seed(video).unwrap_or_default()),
        }
    }
}

/// What the videos show.
pub enum Prompts {
    Texts(Vec<String>),
    File(EmbeddingsFile),
}

impl Prompts {
    pub fn open(request: &Request) -> Result<Self> {
        if let Some(path) = &request.embeds {
            return Ok(Self::File(EmbeddingsFile::open(path)?));
        }
        let texts = request.prompts.read()?;
        ensure!(!texts.is_empty(), "give --prompt, --prompts or --embeds");
        Ok(Self::Texts(texts))
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Texts(texts) => texts.len(),
            Self::File(file) => file.prompts(),
        }
    }

    pub fn text(&self, video: usize) -> Option<&str> {
        match self {
            Self::Texts(texts) => Some(&texts[video]),
            Self::File(_) => None,
        }
    }

    /// Finds, before the weights are loaded, what would stop the stream part of the way through.
    pub fn check(&self, model: &Model, videos: &[usize]) -> Result<()> {
        let Self::File(file) = self else {
            return Ok(model.text_encoder().map(drop)?);
        };
        for &video in videos {
            let (found, needed) = (file.read(video)?.width(), model.text_dim());
            ensure!(
                found == needed,
                "the embeddings are {found} wide, but this model needs {needed}"
            );
        }
        Ok(())
    }

    /// The negative prompt: the flag's, else the file's, else the empty one, as upstream has it.
    pub fn negative(&self, model: &Model, text: Option<&str>) -> Result<Embeddings> {
        if let (Self::File(file), None) = (self, text) {
            let Some(negative) = file.negative()? else {
                bail!(
                    "guidance needs a negative prompt: give --negative-prompt here, or to `encode`"
                );
            };
            return Ok(negative);
        }
        let text = [text.unwrap_or_default().into()];
        Ok(model::encode_named(model, &text, |_| "the negative prompt".into())?.remove(0))
    }
}

/// The embeddings of the videos to make, each read when it is needed, so that memory does not
/// grow with the stream.
pub enum Encoded<'a> {
    Memory(Vec<Embeddings>),
    Given(&'a EmbeddingsFile, &'a [usize]),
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
        let encode = |batch: &[usize]| {
            let texts: Vec<_> = batch.iter().map(|&video| texts[video].clone()).collect();
            model::encode_named(model, &texts, |place| {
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
