//! The two scales that a latent is kept in. The sampler's has mean 0 and deviation 1. The VAE's own is
//! that times a deviation plus a mean, for each channel.

use crate::clip::LATENT_CHANNELS;
use crate::files::Settings;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Statistics {
    pub(super) mean: [f32; LATENT_CHANNELS],
    pub(super) deviation: [f32; LATENT_CHANNELS],
}

impl Statistics {
    /// Those of Wan2.1's VAE.
    pub(super) const RELEASED: Self = Self {
        mean: [
            -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715,
            0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
        ],
        deviation: [
            2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652,
            1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
        ],
    };

    /// Those of a config, or the released ones for a file that comes without.
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let statistic = |key, released| {
            let Some(value) = settings.get(key) else {
                return Ok(released);
            };
            serde_json::from_value(value.clone()).map_err(|_| {
                let label = &settings.label;
                Error::invalid(format!("{label}: {key} must be {LATENT_CHANNELS} numbers"))
            })
        };
        Ok(Self {
            mean: statistic("latents_mean", Self::RELEASED.mean)?,
            deviation: statistic("latents_std", Self::RELEASED.deviation)?,
        })
    }

    /// Takes `latent`, `[channel][...]`, from the VAE's scale to the sampler's.
    pub(super) fn normalise(&self, latent: &mut [f32]) {
        let channels = latent.chunks_mut((latent.len() / LATENT_CHANNELS).max(1));
        for ((values, mean), deviation) in channels.zip(self.mean).zip(self.deviation) {
            values.iter_mut().for_each(|x| *x = (*x - mean) / deviation);
        }
    }
}
