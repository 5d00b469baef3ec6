//! Finds the VAE, the text encoder and the tokenizer. None is opened until it is needed.

use std::path::PathBuf;

use super::{Part, Sources, names};
use crate::files::{Blob, EMBEDDED_TOKENIZER, Location, Tensors};
use crate::{Error, Result};

/// Where Diffusers, ComfyUI and the original release keep each part, in that order.
const VAE_PLACES: [&str; 4] = [
    "vae",
    "split_files/vae",
    "Wan2.1_VAE.safetensors",
    "Wan2.1_VAE.pth",
];
const ENCODER_PLACES: [&str; 5] = [
    "text_encoder",
    "text_encoders",
    "split_files/text_encoders",
    "models_t5_umt5-xxl-enc-bf16.safetensors",
    "models_t5_umt5-xxl-enc-bf16.pth",
];
const TOKENIZER_PLACES: [&str; 6] = [
    "tokenizer/tokenizer.json",
    "google/umt5-xxl/tokenizer.json",
    "tokenizer.json",
    "tokenizer/spiece.model",
    "google/umt5-xxl/spiece.model",
    "spiece.model",
];

/// Whether the original release calls its VAE or its encoder `name`.
pub(super) fn is_usual_name(name: &str) -> bool {
    VAE_PLACES.contains(&name) || ENCODER_PLACES.contains(&name)
}

pub(crate) struct Companions {
    /// `None` for an artifact.
    checkpoint: Option<Location>,
    vae: Option<Location>,
    text_encoder: Option<Location>,
    tokenizer: Option<Location>,
}

impl Companions {
    pub(crate) fn new(checkpoint: Option<&Location>, sources: &Sources) -> Result<Self> {
        let existing =
            |path: &Option<PathBuf>| path.as_ref().map(|path| sources.locate(path)).transpose();
        Ok(Self {
            checkpoint: checkpoint.cloned(),
            vae: existing(&sources.vae)?,
            text_encoder: existing(&sources.text_encoder)?,
            tokenizer: existing(&sources.tokenizer)?,
        })
    }

    pub(crate) fn has_other_vae(&self) -> bool {
        self.vae.is_some()
    }

    pub(crate) fn vae(&self) -> Result<Part> {
        let location = self.locate(self.vae.as_ref(), &VAE_PLACES, names::BUNDLED_VAE)?;
        let location = location.ok_or_else(|| self.lacks("VAE", "--vae"))?;
        Part::open(&location, &["z_dim", "latents_mean"])?.renamed(names::vae)
    }

    /// The encoder, and its tokenizer's file.
    pub(crate) fn text_encoder(&self) -> Result<(Part, Blob)> {
        let named = self.text_encoder.as_ref();
        let location = self.locate(named, &ENCODER_PLACES, names::BUNDLED_ENCODER)?;
        let location = location.ok_or_else(|| self.lacks("text encoder", "--text-encoder"))?;
        let part = Part::open(&location, &["d_model"])?;
        let tokenizer = self.tokenizer(&location, &part.tensors)?;
        Ok((part.renamed(names::text_encoder)?, tokenizer))
    }

    fn tokenizer(&self, encoder: &Location, tensors: &Tensors) -> Result<Blob> {
        if let Some(named) = &self.tokenizer {
            let inside = named.find(&TOKENIZER_PLACES);
            return inside.as_ref().unwrap_or(named).open();
        }
        let mut names = tensors.names();
        if let Some(embedded) = names.find(|name| name.ends_with(EMBEDDED_TOKENIZER)) {
            // A loose file may be any model's, but a checkpoint's folder for it holds its own.
            let places = TOKENIZER_PLACES.into_iter();
            let places = Vec::from_iter(places.filter(|place| place.contains('/')));
            let own = (self.checkpoint.as_ref()).and_then(|folder| folder.find(&places));
            return own.map_or_else(|| tensors.raw(embedded).cloned(), |file| file.open());
        }
        let folders = [encoder.clone(), encoder.parent()].into_iter();
        let mut folders = folders.chain(self.checkpoint.clone());
        match folders.find_map(|folder| folder.find(&TOKENIZER_PLACES)) {
            Some(file) => file.open(),
            None => bail!("there is no tokenizer.json with {encoder}: name one with --tokenizer"),
        }
    }

    /// A part that was `named`, or is in one of its `places`, or is bundled in the model's file.
    fn locate(
        &self,
        named: Option<&Location>,
        places: &[&str],
        bundle_prefix: &str,
    ) -> Result<Option<Location>> {
        match (named, &self.checkpoint) {
            (Some(named), _) => Ok(named.find(places).or_else(|| Some(named.clone()))),
            (None, Some(folder)) if folder.is_folder() => Ok(folder.find(places)),
            (None, Some(file)) if !file.name().ends_with(".json") => {
                let tensors = Tensors::parse(&file.open()?)?;
                let bundled = tensors.names().any(|name| name.starts_with(bundle_prefix));
                Ok(bundled.then(|| file.clone()))
            }
            (None, _) => Ok(None),
        }
    }

    fn lacks(&self, part: &str, flag: &str) -> Error {
        Error::invalid(match &self.checkpoint {
            Some(checkpoint) => format!("{checkpoint} has no {part}: name one with {flag}"),
            None => format!(
                "an artifact has no {part}: name one with {flag}, or give --embeds from `encode`"
            ),
        })
    }
}
