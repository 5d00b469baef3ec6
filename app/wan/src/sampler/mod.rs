//! Sampling with guidance, a pass at a time, so that any engine can run the blocks.
//!
//! A pass is [`Passes::embed`], the blocks on [`Passes::inputs`], then [`Passes::update`]. Between
//! passes a video is wholly in its *state*, so it can change engines anywhere:
//!
//! | Part of the state | When |
//! |---|---|
//! | The latent | Always |
//! | The step's result, half made | With guidance, where a step is two passes from one latent |
//! | What the sampler remembers | For UniPC and `renoise` |
//!
//! If the schedule has a sparsity, the hidden state and the RoPE table are in cube order, and the
//! blocks must run with [`Clip::sparsity`].
//!
//! A step first moves the latent along the velocity. Euler stops at the next noise level. The others
//! go all the way, to an estimate of the clean latent, and make the next step's input from that.

mod renoise;
mod unipc;

use std::collections::hash_map::{Entry, HashMap};

use heterovdiff_layout::{Expert, PassInputs};

use crate::{Clip, Embeddings, Model, ProjectedContext, Result, Sampler, Schedule, Step};

/// A text, and its projection by each expert that has needed it so far.
#[derive(Clone)]
struct Text(Embeddings, HashMap<Expert, ProjectedContext>);

impl Text {
    fn context(&mut self, model: &Model, expert: Expert) -> Result<&ProjectedContext> {
        Ok(match self.1.entry(expert) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(model.context(expert, &self.0)?),
        })
    }
}

/// One video's prompt, and its negative prompt if it has its own.
#[derive(Clone)]
pub struct Prompt {
    positive: Text,
    negative: Option<Text>,
}

impl Prompt {
    /// `negative` takes the place of the one that [`Passes::new`] was given.
    #[must_use]
    pub fn new(positive: Embeddings, negative: Option<Embeddings>) -> Self {
        let text = |embeddings| Text(embeddings, HashMap::new());
        Self {
            positive: text(positive),
            negative: negative.map(text),
        }
    }
}

impl From<Embeddings> for Prompt {
    fn from(embeddings: Embeddings) -> Self {
        Self::new(embeddings, None)
    }
}

/// The values in the state of a video.
#[must_use]
pub fn state_len(clip: Clip, schedule: &Schedule) -> usize {
    let remembered = match schedule.sampler {
        Sampler::Euler => 0,
        Sampler::UniPc => unipc::REMEMBERED_LATENTS * clip.latent_len(),
        Sampler::Renoise => renoise::SEED_VALUES,
    };
    schedule.passes_per_step() * clip.latent_len() + remembered
}

/// What all the videos of one size and schedule share.
pub struct Passes<'a> {
    model: &'a Model,
    clip: Clip,
    schedule: &'a Schedule,
    rope: Vec<f32>,
    negative: HashMap<Expert, ProjectedContext>,
}

impl<'a> Passes<'a> {
    /// A `schedule` with guidance needs a `negative` prompt.
    pub fn new(
        model: &'a Model,
        clip: Clip,
        schedule: &'a Schedule,
        negative: Option<&Embeddings>,
    ) -> Result<Self> {
        schedule.check()?;
        let (clip, mut contexts) = (clip.ordered_for(schedule.sparsity), HashMap::new());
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

    /// The three parts of `state`.
    fn split<'b>(&self, state: &'b mut [f32]) -> [&'b mut [f32]; 3] {
        let len = self.clip.latent_len();
        let (moving, remembered) = state.split_at_mut(self.schedule.passes_per_step() * len);
        let (latent, half_made) = moving.split_at_mut(len);
        [latent, half_made, remembered]
    }

    /// Fills in a state of [`state_len`] values. Any later noise is drawn from `seed`.
    pub fn start(&self, noise: &[f32], seed: u64, state: &mut [f32]) -> Result<()> {
        let [latent, _, remembered] = self.split(state);
        let (found, needed) = (noise.len(), latent.len());
        ensure!(
            found == needed,
            "the noise has {found} values, not {needed}"
        );
        latent.copy_from_slice(noise);
        match self.schedule.sampler {
            Sampler::Euler => {}
            Sampler::UniPc => unipc::start(latent, remembered),
            Sampler::Renoise => renoise::start(&self.schedule.steps, seed, latent, remembered),
        }
        Ok(())
    }

    /// Starts a pass: writes the embedding of the latent's patches to `hidden`.
    pub fn embed(&self, state: &[f32], hidden: &mut [f32]) -> Result<()> {
        let latent = &state[..self.clip.latent_len()];
        self.model.embed_patches(self.clip, latent, hidden)
    }

    /// What the blocks of `pass` read besides the hidden state.
    pub fn inputs<'b>(&'b self, pass: usize, prompt: &'b mut Prompt) -> Result<PassInputs<'b>> {
        let (step, is_negative) = self.step(pass);
        let context = match (&mut prompt.negative, self.negative.get(&step.expert)) {
            (Some(own), _) if is_negative => own.context(self.model, step.expert)?,
            (_, Some(shared)) if is_negative => shared,
            _ => prompt.positive.context(self.model, step.expert)?,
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
        let ((step, is_negative), schedule) = (self.step(pass), self.schedule);
        let distance = match schedule.sampler {
            Sampler::Euler => step.delta,
            Sampler::UniPc | Sampler::Renoise => -step.sigma,
        };
        let add = |weight: f32, target: &mut [f32]| {
            (self.model).add_velocity(self.clip, step, hidden, weight * distance, target)
        };
        let [latent, half_made, remembered] = self.split(state);
        if half_made.is_empty() {
            add(1.0, latent)?;
        } else if is_negative {
            latent.copy_from_slice(half_made);
            add(1.0 - schedule.guidance, latent)?;
        } else {
            half_made.copy_from_slice(latent);
            return add(schedule.guidance, half_made);
        }
        let index = pass / schedule.passes_per_step();
        match schedule.sampler {
            // The last estimate of the clean latent is the result.
            _ if index + 1 == schedule.steps.len() => {}
            Sampler::Euler => {}
            Sampler::UniPc => unipc::advance(&schedule.steps, index, latent, remembered),
            Sampler::Renoise => renoise::advance(&schedule.steps, index, latent, remembered),
        }
        Ok(())
    }
}
