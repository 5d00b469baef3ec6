//! The Euler sampler with guidance, a pass at a time, so that any engine can run the blocks.
//!
//! A pass is [`Euler::embed`], the blocks on [`Euler::inputs`], then [`Euler::update`]. Between
//! passes a video is wholly in its *state*, which starts with the latent. With guidance a sampling
//! step is two passes from one latent, so the next latent, half made, follows it in the state.

use std::collections::hash_map::{Entry, HashMap};

use heterovdiff_layout::{Expert, PassInputs};

use crate::{Clip, Embeddings, Model, ProjectedContext, Result, Schedule, Step};

/// One video's prompt, and its projection by each expert that has needed it so far.
#[derive(Clone)]
pub struct Prompt(Embeddings, HashMap<Expert, ProjectedContext>);

impl From<Embeddings> for Prompt {
    fn from(embeddings: Embeddings) -> Self {
        Self(embeddings, HashMap::new())
    }
}

/// What all the videos of one size and schedule share.
pub struct Euler<'a> {
    model: &'a Model,
    clip: Clip,
    schedule: &'a Schedule,
    rope: Vec<f32>,
    negative: HashMap<Expert, ProjectedContext>,
}

impl<'a> Euler<'a> {
    /// A `schedule` with guidance needs a `negative` prompt.
    pub fn new(
        model: &'a Model,
        clip: Clip,
        schedule: &'a Schedule,
        negative: Option<&Embeddings>,
    ) -> Result<Self> {
        let mut contexts = HashMap::new();
        if let Some(prompt) = negative.filter(|_| schedule.passes_per_step() > 1) {
            for &expert in model.experts() {
                contexts.insert(expert, model.context(expert, prompt)?);
            }
        }
        Ok(Self {
            model,
            clip,
            schedule,
            rope: model.rope(clip),
            negative: contexts,
        })
    }

    /// The sampling step of `pass`, and whether the pass is the negative prompt's.
    fn step(&self, pass: usize) -> (&Step, bool) {
        let per_step = self.schedule.passes_per_step();
        (&self.schedule.steps[pass / per_step], pass % per_step == 1)
    }

    /// Starts a pass: writes the embedding of the latent's patches to `hidden`.
    pub fn embed(&self, state: &[f32], hidden: &mut [f32]) -> Result<()> {
        let latent = &state[..self.clip.latent_len()];
        self.model.embed_patches(self.clip, latent, hidden)
    }

    /// What the blocks of `pass` read besides the hidden state.
    pub fn inputs<'b>(&'b self, pass: usize, prompt: &'b mut Prompt) -> Result<PassInputs<'b>> {
        let ((step, is_negative), Prompt(embeddings, contexts)) = (self.step(pass), prompt);
        let context = match (self.negative.get(&step.expert), contexts.entry(step.expert)) {
            (Some(negative), _) if is_negative => negative,
            (_, Entry::Occupied(known)) => known.into_mut(),
            (_, Entry::Vacant(place)) => place.insert(self.model.context(step.expert, embeddings)?),
        };
        Ok(PassInputs {
            tokens: self.clip.tokens(),
            expert: step.expert,
            modulation: &step.modulation,
            rope: &self.rope,
            context: context.as_context(),
        })
    }

    /// Ends `pass`: moves the latent by its share of the velocity that `hidden` predicts.
    pub fn update(&self, pass: usize, hidden: &[f32], state: &mut [f32]) -> Result<()> {
        let ((step, is_negative), guidance) = (self.step(pass), self.schedule.guidance);
        let add = |weight: f32, target: &mut [f32]| {
            let scale = weight * step.delta;
            self.model
                .add_velocity(self.clip, step, hidden, scale, target)
        };
        let (latent, next) = state.split_at_mut(self.clip.latent_len());
        if self.schedule.passes_per_step() == 1 {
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
