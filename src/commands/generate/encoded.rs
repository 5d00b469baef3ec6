//! The embeddings of the videos to make, each read when it is needed, so that memory does not grow
//! with the stream.

use std::{fs::File, io::Write, ops::Range, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result};
use heterovdiff::wan::{Embeddings, Model};

use super::{embeds::PromptFile, inputs::Prompts};
use crate::cli::prompts::{Name, Texts, encode};

/// Texts that share one pass over the text encoder's files.
const BATCH: usize = 64;

pub enum Encoded<'a> {
    Given(&'a PromptFile, &'a [usize]),
    /// With the place of each video's own negative prompt.
    Made(Store, Vec<Option<usize>>),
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
            Prompts::Texts(rows) => Texts::of(rows, videos.iter().copied()),
        };
        let store = Store::new(&texts.all, model, folder)?;
        Ok(Self::Made(store, texts.negatives))
    }

    /// The prompt of the video at `place` in the stream.
    pub fn read(&self, place: usize) -> Result<Embeddings> {
        match self {
            Self::Given(file, videos) => file.read(videos[place]),
            Self::Made(store, _) => store.read(place),
        }
    }

    /// Its own negative prompt.
    pub fn read_negative(&self, place: usize) -> Result<Option<Embeddings>> {
        match self {
            Self::Given(file, videos) => file.read_own_negative(videos[place]),
            Self::Made(store, negatives) => negatives[place].map(|at| store.read(at)).transpose(),
        }
    }
}

pub enum Store {
    Memory(Vec<Embeddings>),
    Spilled {
        file: File,
        width: usize,
        places: Vec<Range<usize>>,
    },
}

impl Store {
    fn new(texts: &[(Name, &str)], model: &Model, folder: &Path) -> Result<Self> {
        let encoder = model.text_encoder()?;
        if texts.len() <= BATCH {
            return Ok(Self::Memory(encode(&encoder, texts)?));
        }
        let no_room = || format!("cannot keep the encoded prompts in {}", folder.display());
        let mut file = tempfile::tempfile_in(folder).with_context(no_room)?;
        let (mut places, mut end) = (Vec::new(), 0);
        for batch in texts.chunks(BATCH) {
            for prompt in encode(&encoder, batch)? {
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

    fn read(&self, place: usize) -> Result<Embeddings> {
        Ok(match self {
            Self::Memory(prompts) => prompts[place].clone(),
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
