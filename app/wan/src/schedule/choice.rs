//! What a user chooses of the sampling, and the noise levels that it comes to.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize};

use super::check_sparsity;
use crate::{Error, Result};

/// That of Wan2.1's Diffusers release.
pub(super) const DEFAULT_SHIFT: f32 = 3.0;
pub(super) const SHIFTS: RangeInclusive<f32> = 0.01..=100.0;

/// How a step turns the model's velocity into the next step's input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Sampler {
    /// Follows the velocity to the next noise level.
    #[default]
    Euler,
    /// Wan's own second-order sampler, with the noise levels and whole timesteps of Diffusers.
    UniPc,
    /// For distilled models: mixes each estimate of the clean latent with fresh noise.
    Renoise,
}

impl Sampler {
    /// Every sampler.
    pub const ALL: &[Self] = &[Self::Euler, Self::UniPc, Self::Renoise];

    /// What flags and files call it.
    #[must_use]
    pub const fn name(self) -> &'static str {
        match self {
            Self::Euler => "euler",
            Self::UniPc => "unipc",
            Self::Renoise => "renoise",
        }
    }

    /// Files leave Euler out, so that they stay as they were before there was a choice.
    #[doc(hidden)]
    #[must_use]
    pub fn is_euler(&self) -> bool {
        *self == Self::Euler
    }
}

impl fmt::Display for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Sampler {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |sampler: &Self| sampler.name().eq_ignore_ascii_case(name);
        let found = Self::ALL.iter().copied().find(is_named);
        found.ok_or_else(|| Error::invalid("the sampler must be euler, unipc or renoise"))
    }
}

/// A choice of steps. What is left `None` comes from the model.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The default is an artifact's, else [`Sampler::Renoise`] for a folder that declares a DMD
    /// pipeline, else [`Sampler::Euler`].
    pub sampler: Option<Sampler>,
    /// This many steps, from the noise levels `1 - k / steps`. As many as a model was distilled
    /// for are its own steps, whatever the shift.
    pub steps: Option<usize>,
    /// Turns each noise level `s` into `shift s / (1 + (shift - 1) s)`. The default is 3 with
    /// `steps`, or for UniPC the folder's, and 1 with `sigmas`.
    pub shift: Option<f32>,
    /// The noise level of each step, falling from at most 1. A final 0 is implied.
    pub sigmas: Option<Vec<f32>>,
    /// The weight of the prompt against the negative prompt. At 1 a step is one pass, else two.
    /// 0 is taken for 1, as in Diffusers.
    pub guidance: Option<f32>,
    /// The share of self-attention to skip, at least 0 and below 1. At 0 attention is dense, and
    /// FastWan's gates are unused. The default is [`Model::sparsity`](crate::Model::sparsity).
    pub sparsity: Option<f64>,
}

impl Sampling {
    /// The most steps.
    pub const MAX_STEPS: usize = 1000;

    /// Checks what can be checked without a model.
    ///
    /// # Errors
    /// Names the value that is out of range.
    pub fn validate(&self) -> Result<()> {
        self.sparsity.map_or(Ok(()), check_sparsity)?;
        if let Some(guidance) = self.guidance.filter(|g| !(0.0..=100.0).contains(g)) {
            bail!("--guidance must be from 0 to 100, not {guidance}");
        }
        if let Some(shift) = self.shift.filter(|shift| !SHIFTS.contains(shift)) {
            bail!("--shift must be from 0.01 to 100, not {shift}");
        }
        match (self.steps, self.given_sigmas()) {
            (None, None) if self.shift.is_none() => Ok(()),
            (None, None) => bail!("--shift needs --steps or --sigmas"),
            (Some(_), Some(_)) => bail!("give --steps or --sigmas, not both"),
            (Some(steps), None) => check_count(steps),
            (None, Some(sigmas)) => check_sigmas(sigmas),
        }
    }

    fn given_sigmas(&self) -> Option<&[f32]> {
        let sigmas = self.sigmas.as_deref()?;
        Some(sigmas.strip_suffix(&[0.0]).unwrap_or(sigmas))
    }

    /// The noise levels of a valid choice, without the final 0. `steps` are spread evenly from 1
    /// toward `floor`, and have `default_shift` unless another is chosen.
    pub(super) fn shifted_sigmas(&self, floor: f64, default_shift: f32) -> Option<Vec<f64>> {
        let (sigmas, default_shift): (Vec<f64>, _) = match (self.steps, self.given_sigmas()) {
            (_, Some(sigmas)) => (sigmas.iter().copied().map(f64::from).collect(), 1.0),
            (Some(steps), None) => {
                // In the order of NumPy's `linspace`, whose last bits decide some of UniPC's timesteps.
                let sigma = |step| step as f64 * ((floor - 1.0) / steps as f64) + 1.0;
                ((0..steps).map(sigma).collect(), default_shift)
            }
            (None, None) => return None,
        };
        let shift = f64::from(self.shift.unwrap_or(default_shift));
        let shifted = |sigma: f64| shift * sigma / (1.0 + (shift - 1.0) * sigma);
        Some(sigmas.into_iter().map(shifted).collect())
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
