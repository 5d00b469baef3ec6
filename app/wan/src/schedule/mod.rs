//! The sampling steps: their noise levels (sigmas), experts and time embeddings.

mod advice;
mod choice;
mod declared;
mod sparsity;

use heterovdiff_layout::Expert;

use self::choice::DEFAULT_SHIFT;
pub use self::choice::{Sampler, Sampling};
pub(crate) use self::declared::Declared;
pub(crate) use self::sparsity::check_sparsity;
use crate::config::embedder;
use crate::error::{check_finite, excerpt};
use crate::math::{map_in_place, silu, streamed_linear};
use crate::{Error, Model, Result};

/// The six timesteps that DCM was distilled for. No shift applies to them.
const DCM_TIMESTEPS: [f32; 6] = [1000.0, 992.0, 982.0, 949.0, 905.0, 810.0];
/// The detail expert takes over at this timestep, cut to an integer.
const FIRST_DETAIL_TIMESTEP: u32 = 978;
pub(crate) const TIMESTEPS_PER_SIGMA: f32 = 1000.0;
/// Diffusers spreads UniPC's steps toward the last timestep of training, not toward 0.
const UNIPC_FLOOR: f64 = 0.001;
/// UniPC takes the logarithm of `1 - sigma`, so Diffusers starts it just below 1.
const UNIPC_CEILING: f32 = 1.0 - 1e-6;

/// What a video's steps need, whatever its prompt and size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Schedule {
    /// What the steps were made for. Choose it with [`Sampling::sampler`].
    pub sampler: Sampler,
    /// In order.
    pub steps: Vec<Step>,
    /// See [`Sampling::guidance`] and [`Model::add_velocity`].
    pub guidance: f32,
    /// See [`Sampling::sparsity`].
    pub sparsity: f64,
}

impl Schedule {
    /// Checks the sparsity, which a caller may have set by hand.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check_sparsity(self.sparsity)
    }

    /// Passes through the blocks in each step: the prompt's, and with guidance the negative prompt's.
    #[doc(hidden)]
    #[must_use]
    pub fn passes_per_step(&self) -> usize {
        1 + usize::from(self.guidance != 1.0)
    }
}

/// One step of the sampler.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The noise level.
    pub sigma: f32,
    /// 1000 times the noise level. UniPC cuts it to an integer.
    pub timestep: f32,
    /// The change of noise level, which is negative. Euler adds this times the velocity to the latent.
    pub delta: f32,
    /// Whose embedders, adapters and head run.
    pub expert: Expert,
    /// `[6][dim]`, for the blocks.
    pub modulation: Vec<f32>,
    /// The time embedding, `[dim]`, for the head.
    pub embedding: Vec<f32>,
}

impl Model {
    /// The steps that `sampling` chooses; else those stored in the artifact; else those that the
    /// model was distilled for, if it has DCM's two experts or declares a DMD pipeline.
    ///
    /// # Errors
    /// If `sampling` is out of range, or chooses no steps for a model that has none of its own.
    pub fn schedule(&self, sampling: &Sampling) -> Result<Schedule> {
        sampling.validate()?;
        let stored = self.stored_schedule();
        let sampler = sampling.sampler.unwrap_or(self.own_sampler());
        if let (Sampler::UniPc, Some(key)) = (sampler, &self.declared.unipc_fault) {
            return Err(Error::unsupported(format!(
                "the model's scheduler_config.json has another {} than Wan's, and --sampler unipc has \
                 only Wan's own settings",
                excerpt(key, 40)
            )));
        }
        let chosen = self.chosen_sigmas(sampling, sampler);
        let steps = match (
            chosen.filter(|_| !self.asks_for_stored_steps(sampling)),
            stored,
        ) {
            (Some(sigmas), _) => self.steps_at(sigmas, sampler)?,
            (None, Some(stored)) if stored.sampler == sampler => stored.steps.clone(),
            (None, Some(stored)) => {
                let sigmas = stored.steps.iter().map(|step| step.sigma);
                self.steps_at(sigmas.collect(), sampler)?
            }
            (None, None) => match self.distilled_sigmas() {
                Some(sigmas) => self.steps_at(sigmas, sampler)?,
                None if self.config.gated => bail!(
                    "this model has FastWan's gates, but no model_index.json says what steps it was \
                     distilled for, if any: give --steps or --sigmas (FastWan wants --sampler \
                     renoise --sigmas 1,0.757,0.522)"
                ),
                None => bail!(
                    "this model does not say what steps it was distilled for, if any: give --steps \
                     or --sigmas (plain Wan2.1 wants --steps 50 --guidance 5, and a few-step model \
                     --sampler renoise)"
                ),
            },
        };
        let guidance = sampling.guidance.or(stored.map(|stored| stored.guidance));
        Ok(Schedule {
            sampler,
            steps,
            guidance: guidance.filter(|&weight| weight != 0.0).unwrap_or(1.0),
            sparsity: self.chosen_sparsity(sampling),
        })
    }

    pub(crate) fn has_own_schedule(&self) -> bool {
        self.stored_schedule().is_some() || self.distilled_sigmas().is_some()
    }

    fn own_sampler(&self) -> Sampler {
        match (self.stored_schedule(), &self.declared.dmd_sigmas) {
            (Some(stored), _) => stored.sampler,
            (None, Some(_)) => Sampler::Renoise,
            (None, None) => Sampler::Euler,
        }
    }

    fn distilled_sigmas(&self) -> Option<Vec<f32>> {
        match self.experts().contains(&Expert::Detail) {
            true => Some(DCM_TIMESTEPS.map(|t| t / TIMESTEPS_PER_SIGMA).to_vec()),
            false => self.declared.dmd_sigmas.clone(),
        }
    }

    /// The authors' scripts pass their count of steps, and get their own steps for it.
    fn distilled_sigmas_for(&self, sampling: &Sampling) -> Option<Vec<f32>> {
        (self.distilled_sigmas()).filter(|own| sampling.steps == Some(own.len()))
    }

    /// Whether it repeats the count of an artifact's steps. With Euler's that has always meant even
    /// steps.
    fn asks_for_stored_steps(&self, sampling: &Sampling) -> bool {
        self.stored_schedule().is_some_and(|stored| {
            stored.sampler != Sampler::Euler
                && sampling.sampler.is_none_or(|asked| asked == stored.sampler)
                && (sampling.steps, sampling.shift) == (Some(stored.steps.len()), None)
        })
    }

    fn chosen_sigmas(&self, sampling: &Sampling, sampler: Sampler) -> Option<Vec<f32>> {
        let (floor, shift) = match sampler {
            Sampler::UniPc => (UNIPC_FLOOR, self.declared.flow_shift),
            _ => (0.0, None),
        };
        let rounded = |sigma: f64| match (sampler, sampling.steps) {
            (Sampler::UniPc, Some(_)) => with_same_whole_timestep(sigma),
            _ => sigma as f32,
        };
        let chosen = sampling.shifted_sigmas(floor, shift.unwrap_or(DEFAULT_SHIFT));
        let chosen = chosen.map(|sigmas| sigmas.into_iter().map(rounded).collect());
        self.distilled_sigmas_for(sampling).or(chosen)
    }

    fn steps_at(&self, mut sigmas: Vec<f32>, sampler: Sampler) -> Result<Vec<Step>> {
        let is_unipc = sampler == Sampler::UniPc;
        if is_unipc {
            sigmas[0] = sigmas[0].min(UNIPC_CEILING);
            ensure!(
                suits_unipc(&sigmas),
                "two noise levels are too close for --sampler unipc"
            );
        }
        let next_sigmas = sigmas.iter().skip(1).chain(&[0.0]);
        let step = |(&sigma, next): (&f32, &f32)| {
            let timestep = sigma * TIMESTEPS_PER_SIGMA;
            let late = timestep as u32 <= FIRST_DETAIL_TIMESTEP;
            Step {
                sigma,
                timestep: if is_unipc { timestep.trunc() } else { timestep },
                delta: next - sigma,
                expert: self.experts()[usize::from(late).min(self.experts().len() - 1)],
                modulation: Vec::new(),
                embedding: Vec::new(),
            }
        };
        let mut steps: Vec<Step> = sigmas.iter().zip(next_sigmas).map(step).collect();
        for run in steps.chunk_by_mut(|a, b| a.expert == b.expert) {
            self.embed_time(run)?;
        }
        Ok(steps)
    }

    /// Fills in steps of one expert, reading its layers once.
    pub(crate) fn embed_time(&self, steps: &mut [Step]) -> Result<()> {
        let expert = steps[0].expert;
        let layer = |name, x: &[f32]| streamed_linear(&self.tensors, &embedder(expert, name), x);
        let features = |step: &Step| sinusoids(step.timestep, self.config.freq_dim / 2);
        let features: Vec<f32> = steps.iter().flat_map(features).collect();
        let mut inner = layer("time_embedder.linear_1", &features)?;
        map_in_place(&mut inner, silu);
        let embeddings = layer("time_embedder.linear_2", &inner)?;
        let activated: Vec<f32> = embeddings.iter().copied().map(silu).collect();
        let modulations = layer("time_proj", &activated)?;
        check_finite("the time embedding", &modulations)?;
        let dim = self.config.dim();
        let rows = embeddings.chunks(dim).zip(modulations.chunks(6 * dim));
        for (step, (embedding, modulation)) in steps.iter_mut().zip(rows) {
            (step.embedding, step.modulation) = (embedding.to_vec(), modulation.to_vec());
        }
        Ok(())
    }
}

/// `sigma` in FP32. Diffusers cuts its timesteps from FP64, where 334 may come out as 333.999..., so
/// the last bit is chosen to be cut alike.
fn with_same_whole_timestep(sigma: f64) -> f32 {
    let (near, whole) = (
        sigma as f32,
        (sigma * f64::from(TIMESTEPS_PER_SIGMA)) as u32,
    );
    let is_alike = |&sigma: &f32| (sigma * TIMESTEPS_PER_SIGMA) as u32 == whole;
    let below = near.next_down();
    let mut neighbours = [near, below, near.next_up(), below.next_down()].into_iter();
    neighbours.find(is_alike).unwrap_or(near)
}

/// Whether they fall all the way, from below 1 to above 0.
pub(crate) fn suits_unipc(sigmas: &[f32]) -> bool {
    let levels = [&1.0].into_iter().chain(sigmas).chain(&[0.0]);
    levels.is_sorted_by(|a, b| a > b)
}

/// Cosines, then sines. Angles reach 1000, so they are rounded where upstream rounds them.
fn sinusoids(timestep: f32, count: usize) -> impl Iterator<Item = f32> {
    let angles = (0..count).map(move |i| {
        let exponent = -10_000_f32.ln() * i as f32 / count as f32;
        timestep * exponent.exp()
    });
    angles.clone().map(f32::cos).chain(angles.map(f32::sin))
}
