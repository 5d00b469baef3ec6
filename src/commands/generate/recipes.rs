//! The recipe of each of a request's outputs.

use anyhow::Result;
use heterovdiff::{
    Job, Setup,
    decoding::{Preview, VideoDecoder},
    host::Engine,
    wan::{Model, digest::Digest},
};

use super::Files;
use crate::cli::recipe::{Decoding, Prompt, Recipe};

pub struct Recipes {
    common: Recipe,
    row_encoder: Option<Digest>,
    pub decoding: Decoding,
    pub preview: Option<Decoding>,
}

/// Where a request's embeddings come from.
pub struct Wording {
    /// That of rows without their own.
    pub negative: Option<Prompt>,
    /// That of the rows' texts.
    pub encoder: Option<Digest>,
    /// That of `negative`, if this run encoded it.
    pub negative_encoder: Option<Digest>,
}

impl Recipes {
    pub fn new(
        files: &Files<'_>,
        model: &Model,
        job: &Job<'_>,
        wording: Wording,
        (decoder, preview): (&VideoDecoder, Option<&Preview>),
    ) -> Result<Self> {
        let request = files.request;
        let (sampling, options) = (request.steps.sampling()?, request.engines.options());
        let mut common = Recipe::new(model, job, &sampling, &options)?;
        common.negative_prompt = wording.negative;
        let mut encoders =
            Vec::from_iter(wording.encoder.into_iter().chain(wording.negative_encoder));
        encoders.dedup();
        common.text_encoder = encoders.into_iter().reduce(|a, b| Digest::joined([a, b]));
        let decoding = |decoder| Decoding::new(decoder, request.decoding.memory, request.fps);
        Ok(Self {
            common,
            row_encoder: wording.encoder,
            decoding: decoding(decoder)?.at(Some(options.npu_precision)),
            preview: preview.map(Preview::decoder).map(decoding).transpose()?,
        })
    }

    /// The NPU may keep to FP16. With `--gpu-socket`, the GPU's flags are the other process's.
    pub fn ask_engines(&mut self, setup: &Setup) {
        self.common.npu_precision = setup.npu_precision.unwrap_or(self.common.npu_precision);
        self.decoding = self.decoding.at(setup.npu_precision);
        if let Some(gpu) = setup.arithmetic.get(&Engine::Gpu) {
            self.common.static_scales = gpu.static_scales;
            self.common.float_blocks.clone_from(&gpu.float_blocks);
        }
    }

    /// That of `video`'s latent, before it is known which engines make it.
    pub fn asked(&self, files: &Files<'_>, video: usize) -> Recipe {
        let mut recipe = (self.common).of(files.prompts.prompt(video), files.noise.start(video));
        if let Some(own) = files.prompts.own_negative(video) {
            (recipe.negative_prompt, recipe.text_encoder) = (Some(own), self.row_encoder);
        }
        recipe.with_later_noise(files.noise.seeds.of(video))
    }
}
