//! The sampling steps: their noise levels (sigmas), experts and time embeddings.

use heterovdiff_layout::Expert;

use crate::config::embedder;
use crate::error::check_finite;
use crate::math::{map_in_place, silu, streamed_linear};
use crate::{Model, Result};

/// The six timesteps that DCM was distilled for. No shift applies to them.
const DCM_TIMESTEPS: [f32; 6] = [1000.0, 992.0, 982.0, 949.0, 905.0, 810.0];
/// The detail expert takes over at this timestep, cut to an integer.
const FIRST_DETAIL_TIMESTEP: u32 = 978;
const TIMESTEPS_PER_SIGMA: f32 = 1000.0;
/// That of Wan2.1's Diffusers release.
const DEFAULT_SHIFT: f32 = 3.0;

/// A choice of steps. What is left `None` comes from the model.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// This many steps, from the noise levels `1 - k / steps`.
    pub steps: Option<usize>,
    /// Turns each noise level `s` into `shift s / (1 + (shift - 1) s)`. The default is 3 with
    /// `steps` and 1 with `sigmas`.
    pub shift: Option<f32>,
    /// The noise level of each step, falling from at most 1. A final 0 is implied.
    pub sigmas: Option<Vec<f32>>,
    /// The weight of the prompt against the negative prompt. At 1 a step is one pass, else two.
    pub guidance: Option<f32>,
}

/// What a video's steps need, whatever its prompt and size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Schedule {
    /// In order.
    pub steps: Vec<Step>,
    /// See [`Sampling::guidance`] and [`Model::add_velocity`].
    pub guidance: f32,
}

impl Schedule {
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
    /// 1000 times the noise level.
    pub timestep: f32,
    /// The change of noise level, which is negative. The latent gains this times the velocity.
    pub delta: f32,
    /// Whose embedders, adapters and head run.
    pub expert: Expert,
    /// `[6][dim]`, for the blocks.
    pub modulation: Vec<f32>,
    /// The time embedding, `[dim]`, for the head.
    pub embedding: Vec<f32>,
}

impl Sampling {
    /// The most steps.
    pub const MAX_STEPS: usize = 1000;

    /// Checks what can be checked without a model.
    ///
    /// # Errors
    /// Names the value that is out of range.
    pub fn validate(&self) -> Result<()> {
        self.shifted_sigmas().map(drop)
    }

    /// The chosen noise levels, without the final 0.
    fn shifted_sigmas(&self) -> Result<Option<Vec<f32>>> {
        if let Some(guidance) = self.guidance.filter(|g| !(0.0..=100.0).contains(g)) {
            bail!("--guidance must be from 0 to 100, not {guidance}");
        }
        if let Some(shift) = self.shift.filter(|shift| !(0.01..=100.0).contains(shift)) {
            bail!("--shift must be from 0.01 to 100, not {shift}");
        }
        let (sigmas, default_shift): (Vec<f64>, _) = match (self.steps, &self.sigmas) {
            (None, None) if self.shift.is_none() => return Ok(None),
            (None, None) => bail!("--shift needs --steps or --sigmas"),
            (Some(_), Some(_)) => bail!("give --steps or --sigmas, not both"),
            (Some(steps), None) => {
                check_count(steps)?;
                let sigma = |step| 1.0 - step as f64 / steps as f64;
                ((0..steps).map(sigma).collect(), DEFAULT_SHIFT)
            }
            (None, Some(sigmas)) => {
                let sigmas = sigmas.strip_suffix(&[0.0]).unwrap_or(sigmas);
                check_sigmas(sigmas)?;
                (sigmas.iter().copied().map(f64::from).collect(), 1.0)
            }
        };
        let shift = f64::from(self.shift.unwrap_or(default_shift));
        let shifted = |sigma: f64| (shift * sigma / (1.0 + (shift - 1.0) * sigma)) as f32;
        Ok(Some(sigmas.into_iter().map(shifted).collect()))
    }
}

fn check_count(steps: usize) -> Result<()> {
    let most = Sampling::MAX_STEPS;
    ensure!(
        (1..=most).contains(&steps),
        "there must be 1 to {most} steps, not {steps}"
    );
    Ok(())
}

fn check_sigmas(sigmas: &[f32]) -> Result<()> {
    check_count(sigmas.len())?;
    if let Some(sigma) = sigmas.iter().find(|&&sigma| !(sigma > 0.0 && sigma <= 1.0)) {
        bail!(
            "--sigmas must be above 0 and at most 1, not {sigma} (a sigma is a timestep over 1000)"
        );
    }
    match sigmas.windows(2).find(|pair| pair[1] >= pair[0]) {
        Some([first, second]) => bail!("--sigmas must fall, but {second} follows {first}"),
        _ => Ok(()),
    }
}

impl Model {
    /// The steps that `sampling` chooses; else those stored in the artifact; else, for a model with
    /// DCM's two experts, DCM's six.
    ///
    /// # Errors
    /// If `sampling` is out of range, or chooses no steps for a model that has none of its own.
    pub fn schedule(&self, sampling: &Sampling) -> Result<Schedule> {
        let stored = self.stored_schedule();
        let steps = match (sampling.shifted_sigmas()?, stored) {
            (Some(sigmas), _) => self.steps_at(&sigmas)?,
            (None, Some(stored)) => stored.steps.clone(),
            (None, None) if self.has_own_schedule() => {
                self.steps_at(&DCM_TIMESTEPS.map(|t| t / TIMESTEPS_PER_SIGMA))?
            }
            (None, None) => {
                bail!(
                    "this model has one expert and was not distilled for DCM's six steps: give \
                     --steps or --sigmas (plain Wan2.1 wants --steps 50 --guidance 5)"
                );
            }
        };
        let guidance = sampling.guidance.or(stored.map(|stored| stored.guidance));
        Ok(Schedule {
            steps,
            guidance: guidance.unwrap_or(1.0),
        })
    }

    pub(crate) fn has_own_schedule(&self) -> bool {
        self.stored_schedule().is_some() || self.experts().contains(&Expert::Detail)
    }

    fn steps_at(&self, sigmas: &[f32]) -> Result<Vec<Step>> {
        let next_sigmas = sigmas.iter().skip(1).chain(&[0.0]);
        let step = |(sigma, next): (&f32, &f32)| {
            let timestep = sigma * TIMESTEPS_PER_SIGMA;
            let late = timestep as u32 <= FIRST_DETAIL_TIMESTEP;
            Step {
                timestep,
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

/// Cosines, then sines. Angles reach 1000, so they are rounded where upstream rounds them.
fn sinusoids(timestep: f32, count: usize) -> impl Iterator<Item = f32> {
    let angles = (0..count).map(move |i| {
        let exponent = -10_000_f32.ln() * i as f32 / count as f32;
        timestep * exponent.exp()
    });
    angles.clone().map(f32::cos).chain(angles.map(f32::sin))
}
