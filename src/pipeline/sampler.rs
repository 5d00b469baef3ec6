//! Wan's Euler sampler, as the stream's trajectory.
//!
//! With guidance a step is two passes from one latent, so the state is that latent and then the
//! next one, half made. A cut can fall between the two.

use std::collections::hash_map::{Entry, HashMap};

use heterovdiff_layout::{Expert, PassInputs};

use super::{Job, Videos, error::invalid};
use crate::{
    host::{
        Error, Result,
        stream::{Extent, Trajectory},
    },
    wan::{Model, ProjectedContext, Step},
};

pub(super) struct Sampler<'a> {
    model: &'a Model,
    job: &'a Job<'a>,
    videos: &'a dyn Videos,
    rope: Vec<f32>,
    /// The same for every video.
    negative: HashMap<Expert, ProjectedContext>,
}

impl<'a> Sampler<'a> {
    pub(super) fn new(
        model: &'a Model,
        job: &'a Job<'a>,
        videos: &'a dyn Videos,
    ) -> super::Result<Self> {
        let mut negative = HashMap::new();
        if job.is_guided() {
            let prompt = job.negative.as_ref();
            let prompt = prompt.ok_or_else(|| invalid("guidance needs a negative prompt"))?;
            for &expert in model.experts() {
                negative.insert(expert, model.context(expert, prompt)?);
            }
        }
        Ok(Self {
            model,
            job,
            videos,
            rope: model.rope(job.clip),
            negative,
        })
    }

    /// The step of `pass`, and whether the pass is the negative prompt's.
    fn step(&self, pass: usize) -> (&Step, bool) {
        let per_step = self.job.passes_per_step();
        (
            &self.job.schedule.steps[pass / per_step],
            pass % per_step == 1,
        )
    }
}

impl Trajectory for Sampler<'_> {
    type Cache = HashMap<Expert, ProjectedContext>;

    fn extent(&self) -> Extent {
        self.job.extent(self.model)
    }

    fn start(&self, video: usize, state: &mut [f32]) -> Result<()> {
        let (noise, needed) = (self.videos.noise(video)?, self.job.clip.latent_len());
        if noise.len() != needed {
            let found = noise.len();
            return Err(Error::Invalid(format!(
                "the noise has {found} values, not {needed}"
            )));
        }
        state[..needed].copy_from_slice(&noise);
        Ok(())
    }

    fn embed(&self, _pass: usize, state: &[f32], hidden: &mut [f32]) -> Result<()> {
        let clip = self.job.clip;
        let latent = &state[..clip.latent_len()];
        self.model
            .embed_patches(clip, latent, hidden)
            .map_err(Error::caller)
    }

    fn inputs<'b>(
        &'b self,
        video: usize,
        pass: usize,
        cache: &'b mut Self::Cache,
    ) -> Result<PassInputs<'b>> {
        let (step, is_negative) = self.step(pass);
        let context = match (self.negative.get(&step.expert), cache.entry(step.expert)) {
            (Some(negative), _) if is_negative => negative,
            (_, Entry::Occupied(known)) => known.into_mut(),
            (_, Entry::Vacant(place)) => {
                let context = self.model.context(step.expert, &self.videos.prompt(video)?);
                place.insert(context.map_err(Error::caller)?)
            }
        };
        Ok(PassInputs {
            tokens: self.job.clip.tokens(),
            expert: step.expert,
            modulation: &step.modulation,
            rope: &self.rope,
            context: context.as_context(),
        })
    }

    fn update(&self, pass: usize, hidden: &[f32], state: &mut [f32]) -> Result<()> {
        let (step, is_negative) = self.step(pass);
        let (clip, guidance) = (self.job.clip, self.job.schedule.guidance);
        let add = |weight: f32, target: &mut [f32]| {
            let added = self
                .model
                .add_velocity(clip, step, hidden, weight * step.delta, target);
            added.map_err(Error::caller)
        };
        let (latent, next) = state.split_at_mut(clip.latent_len());
        if !self.job.is_guided() {
            add(1.0, latent)
        } else if is_negative {
            latent.copy_from_slice(next);
            add(1.0 - guidance, latent)
        } else {
            next.copy_from_slice(latent);
            add(guidance, next)
        }
    }
}
