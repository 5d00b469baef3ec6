//! The recipes of the videos that `compare` writes.

use std::collections::BTreeMap;

use anyhow::Result;
use heterovdiff::decoding::{FPS, VideoDecoder};
use heterovdiff::{
    Job, Options, Placement, Setup,
    host::{Arithmetic, Engine},
    wan::Model,
};

use crate::cli::recipe::{Decoding, Prompt, Recipe, Start};
use crate::cli::study::{Sample, Study};

pub struct PathRecipes {
    exact: Recipe,
    /// Of `--artifact`, if that is given.
    quantised: Recipe,
    devices: BTreeMap<Engine, Arithmetic>,
}

impl PathRecipes {
    pub fn new(
        study: &Study,
        [exact, quantised]: [&Model; 2],
        job: &Job<'_>,
        decoder: &VideoDecoder,
        options: &Options,
        setup: &Setup,
    ) -> Result<Self> {
        let text_encoder = exact.text_encoder()?.digest()?;
        let decoding = Decoding::new(decoder, None, FPS)?.on(Engine::Cpu);
        let negative = Prompt::Text(study.negative.clone().unwrap_or_default());
        let common = |model| {
            let mut recipe = Recipe::new(model, job, &study.sampling, options)?;
            recipe.negative_prompt = job.is_guided().then(|| negative.clone());
            recipe.npu_precision = setup.npu_precision.unwrap_or(recipe.npu_precision);
            recipe.text_encoder = Some(text_encoder);
            anyhow::Ok(recipe.decoded(decoding))
        };
        let mut devices = setup.arithmetic.clone();
        devices.insert(Engine::Cpu, "FP32".to_owned().into());
        Ok(Self {
            exact: common(exact)?,
            quantised: common(quantised)?,
            devices,
        })
    }

    pub fn of(&self, sample: &Sample<'_>, job: &Job<'_>) -> Recipe {
        let (common, cut) = match job.placement {
            Placement::Fp32 => (&self.exact, None),
            Placement::Npu => (&self.quantised, Some(0)),
            Placement::Gpu => (&self.quantised, Some(self.quantised.blocks)),
            _ => (&self.quantised, job.cut),
        };
        let mut recipe = common.of(Prompt::Text(sample.text.into()), Start::Seed(sample.seed));
        recipe.sampling.sparsity = job.schedule.sparsity;
        if let Some((own, _)) = sample.negative {
            recipe.negative_prompt = Some(Prompt::Text(own.into()));
        }
        recipe.on(&self.devices, cut)
    }
}
