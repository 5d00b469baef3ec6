//! The share of self-attention that a video skips.

use crate::config::Config;
use crate::{Model, Result, Sampling};
use heterovdiff_layout::wan::Sparsity;

/// No file records a sparsity. FastVideo trains and runs its models of this width, the 14B ones, at
/// their own.
const WIDE_MODEL: (usize, f64) = (5120, 0.9);

impl Model {
    /// The default of [`Sampling::sparsity`]: an artifact's, else 0.8 for a model with FastWan's
    /// gates (0.9 at the 14B size), else 0.
    #[must_use]
    pub fn sparsity(&self) -> f64 {
        let stored = self.artifact.as_ref().map(|own| own.manifest.sparsity);
        stored.unwrap_or(self.trained_sparsity())
    }

    /// The same, whatever an artifact was converted with.
    #[doc(hidden)]
    #[must_use]
    pub fn trained_sparsity(&self) -> f64 {
        trained(&self.config)
    }

    /// If it was not trained for `sparsity`.
    #[doc(hidden)]
    #[must_use]
    pub fn sparsity_warning(&self, sparsity: f64) -> Option<String> {
        let own = self.trained_sparsity();
        let training = match self.config.gated {
            true => format!("the model's own sparsity is {own}"),
            false => "the model was not trained for sparse attention".into(),
        };
        (sparsity != own).then(|| {
            format!(
                "{training}, so its quality at a sparsity of {sparsity} is unknown; \
                 `compare --sparsity {sparsity}` measures the change"
            )
        })
    }

    pub(crate) fn chosen_sparsity(&self, sampling: &Sampling) -> f64 {
        // Files must not tell -0 from 0.
        sampling.sparsity.map_or(self.sparsity(), f64::abs)
    }
}

fn trained(config: &Config) -> f64 {
    match (config.gated, WIDE_MODEL) {
        (false, _) => 0.0,
        (true, (dim, sparsity)) if dim == config.dim() => sparsity,
        (true, _) => Sparsity::FASTWAN,
    }
}

pub(crate) fn check_sparsity(sparsity: f64) -> Result<()> {
    let hint = match sparsity > 1.0 && sparsity < 100.0 {
        // Rounded, since a quotient such as that of 33.3 has a long tail.
        true => format!("; for {sparsity}%, give {}", (sparsity * 1e6).round() / 1e8),
        false => String::new(),
    };
    // `Debug` gives a huge number an exponent.
    let shown = if sparsity.abs() < 1e6 {
        sparsity.to_string()
    } else {
        format!("{sparsity:?}")
    };
    ensure!(
        (0.0..1.0).contains(&sparsity),
        "--sparsity is the share of attention to skip, at least 0 and below 1, not {shown}{hint}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A checkpoint of the 14B size is too large for a test.
    #[test]
    fn each_published_size_has_fastvideo_s_sparsity() {
        let of = |heads, gated| {
            trained(&Config {
                blocks: 1,
                heads,
                head_dim: 128,
                ffn: 32,
                eps: 1e-6,
                text_dim: 8,
                freq_dim: 8,
                experts: 1,
                ranks: Default::default(),
                gated,
            })
        };
        assert_eq!([of(12, true), of(40, true), of(40, false)], [0.8, 0.9, 0.0]);
    }
}
