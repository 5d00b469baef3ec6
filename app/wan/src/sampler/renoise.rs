//! The sampler of distilled models: each step's input is `(1 - sigma) clean + sigma noise`, with the
//! last step's estimate of the clean latent and the seed's next draw of noise.

use crate::{Step, noise};

/// The seed's low 32 bits, which are all that the noise depends on, as two exact floats.
pub(super) const SEED_VALUES: usize = 2;

/// Makes the first input from the noise in `latent`. There is no clean estimate yet.
pub(super) fn start(steps: &[Step], seed: u64, latent: &mut [f32], remembered: &mut [f32]) {
    remembered.copy_from_slice(&[seed as u16, (seed >> 16) as u16].map(f32::from));
    let sigma = steps.first().map_or(1.0, |step| step.sigma);
    latent.iter_mut().for_each(|value| *value *= sigma);
}

/// Turns the clean estimate of step `index`, in `latent`, into the next step's input.
pub(super) fn advance(steps: &[Step], index: usize, latent: &mut [f32], remembered: &[f32]) {
    let seed = remembered[0] as u64 | (remembered[1] as u64) << 16;
    let (sigma, noise) = (
        steps[index + 1].sigma,
        noise::standard_normal(seed, index + 1, latent.len()),
    );
    for (value, noise) in latent.iter_mut().zip(noise) {
        *value = (1.0 - sigma) * *value + sigma * noise;
    }
}
