//! Lets the device pick its kernels: the dot product, then the GEMM, then attention.

use heterovdiff_layout::{BlockShape, MatrixLayout};

use super::contest::{Candidate, FULL_SCALE, Trial, sources_of};
use super::{Launcher, Result, check};
use crate::{
    Attention, AttentionVariant, DotProduct, Element, Gemm, GemmVariant, Kernels, Mixing, Plan,
    Profile,
};

/// The tuner's choice.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The fastest kernels that give right answers.
    pub kernels: Kernels,
    /// What was tried. Empty if the choice came from the cache.
    pub trials: Vec<Trial>,
}

/// What a round of trials varies.
#[derive(Clone, Copy)]
enum Choice {
    Dot,
    Gemm,
    Attention,
}

impl Choice {
    const ALL: [Self; 3] = [Self::Dot, Self::Gemm, Self::Attention];

    fn candidates(self, base: Kernels, dots: &[DotProduct]) -> Vec<Kernels> {
        match self {
            Self::Dot => dots.iter().map(|&dot| Kernels { dot, ..base }).collect(),
            Self::Gemm => base
                .profile
                .gemm_variants()
                .map(|gemm| Kernels { gemm, ..base })
                .collect(),
            Self::Attention => base
                .profile
                .attention_variants()
                .map(|attention| Kernels { attention, ..base })
                .collect(),
        }
    }
}

impl Candidate for (Choice, Kernels) {
    fn label(&self) -> String {
        match self {
            (Choice::Dot, kernels) => format!("dot product {}", kernels.dot),
            (Choice::Gemm, kernels) => format!("GEMM {}", kernels.gemm),
            (Choice::Attention, kernels) => format!("attention {}", kernels.attention),
        }
    }

    fn check(&self, launcher: &mut Launcher) -> Result<()> {
        match self {
            (Choice::Dot | Choice::Gemm, kernels) => {
                launcher.check_gemm(kernels)?;
                // A block has the other epilogues and the unsigned product. Attention is not chosen yet, so
                // either of two variants may vouch for them.
                let simplest = Kernels {
                    attention: AttentionVariant::DIRECT,
                    ..*kernels
                };
                (launcher.check_block(&simplest)).or_else(|_| launcher.check_block(kernels))?
            }
            (Choice::Attention, kernels) => launcher.check_attention(kernels, Mixing::Int8)?,
        };
        Ok(())
    }

    /// At the full scale the GEMM is Wan's feed-forward one, where most of the GEMMs' time goes. Its weights
    /// and attention's keys are then too many for a phone's cache.
    fn workload(&self, units: usize, scale: usize) -> Result<Plan> {
        let (dim, head_dim) = (BlockShape::WAN.dim(), BlockShape::WAN.head_dim as usize);
        let matrix = MatrixLayout {
            offset: 0,
            inputs: dim,
            outputs: (BlockShape::WAN.ffn as usize * scale / FULL_SCALE).next_multiple_of(128),
        };
        Ok(match self {
            (Choice::Dot | Choice::Gemm, kernels) => {
                Gemm::new(gemm_rows(units, scale), matrix, Element::F16).plan(kernels)?
            }
            (Choice::Attention, kernels) => {
                Attention::new(6 * scale * units, 320 * scale, 1, head_dim, Element::F16)
                    .plan(kernels)?
            }
        })
    }
}

/// Whole tiles of the tallest variant, or its padding would count against it. Only a device that is too slow
/// for more than a quarter of one gets fewer.
fn gemm_rows(units: usize, scale: usize) -> usize {
    let heights = GemmVariant::ALL.iter().map(|variant| variant.tile[0]);
    let (rows, tallest) = (2 * scale * units, heights.max().unwrap_or(1));
    rows.next_multiple_of(if 4 * rows > tallest { tallest } else { 1 })
}

impl Launcher {
    /// The kernels of `profile` that this device runs fastest. A candidate that does not build, or gives
    /// a wrong answer, is dropped and appears in the trials. Of those that nearly tie, one that spills no
    /// registers wins, and then the likelier. The choice is cached, if there is a cache.
    /// An implementation on the CPU is not searched: its kernels are only checked.
    ///
    /// # Errors
    /// If no candidate works, or the device is lost.
    pub fn tune(&mut self, profile: Profile) -> Result<Tuning> {
        if let Some(kernels) = self.tuned(profile)? {
            return Ok(Tuning {
                kernels,
                trials: Vec::new(),
            });
        }
        self.retune(profile)
    }

    /// The choice for `profile` that the cache holds.
    ///
    /// # Errors
    /// If a candidate cannot be planned.
    pub fn tuned(&self, profile: Profile) -> Result<Option<Kernels>> {
        let Some(stored) = self.cache.load("choice", self.candidate_sources(profile)?) else {
            return Ok(None);
        };
        let dots = self.device.dot_products();
        let mut all = vec![self.first_candidate(profile)];
        for choice in Choice::ALL {
            all = all
                .into_iter()
                .flat_map(|base| choice.candidates(base, &dots))
                .collect();
        }
        Ok(all
            .into_iter()
            .find(|kernels| kernels.to_string().as_bytes() == stored))
    }

    /// [`tune`](Self::tune), whatever the cache holds.
    ///
    /// # Errors
    /// If no candidate works, or the device is lost.
    pub fn retune(&mut self, profile: Profile) -> Result<Tuning> {
        let mut tuning = Tuning {
            kernels: self.first_candidate(profile),
            trials: Vec::new(),
        };
        if self.device.is_gpu {
            // The dot products are compared on the likeliest GEMM, which may be the thing that fails.
            let failed = self.round(Choice::Dot, &mut tuning).is_err();
            let dropped = tuning.trials.iter().any(|trial| trial.outcome.is_err());
            if failed || (dropped && tuning.kernels.dot == DotProduct::Plain) {
                tuning.kernels.gemm = GemmVariant::DIRECT;
                self.round(Choice::Dot, &mut tuning)?;
            }
            self.round(Choice::Gemm, &mut tuning)?;
            self.round(Choice::Attention, &mut tuning)?;
            // All variants share the FP32 kernel.
            self.check_attention(&tuning.kernels, Mixing::Float)?;
        }
        self.check_block(&tuning.kernels)?;
        self.release_scratch();
        self.cache
            .store("choice", self.candidate_sources(profile)?, || {
                Some(tuning.kernels.to_string().into())
            });
        Ok(tuning)
    }

    fn first_candidate(&self, profile: Profile) -> Kernels {
        let likely = self.likely_kernels();
        if self.device.is_gpu {
            Kernels::new(profile, likely.dot)
        } else {
            Kernels { profile, ..likely }
        }
    }

    /// The source of everything that a choice was made among, in its order, and of what vouched for it.
    fn candidate_sources(&self, profile: Profile) -> Result<Vec<String>> {
        let first = self.first_candidate(profile);
        let mut sources = vec![profile.to_string()];
        sources.extend(sources_of(&check::block_plan(&first)?));
        for choice in Choice::ALL {
            for kernels in choice.candidates(first, &self.device.dot_products()) {
                sources.extend((choice, kernels).sources()?);
            }
        }
        Ok(sources)
    }

    /// Tries every candidate of `choice`, and keeps the winner.
    fn round(&mut self, choice: Choice, tuning: &mut Tuning) -> Result<()> {
        let candidates = choice.candidates(tuning.kernels, &self.device.dot_products());
        let candidates = Vec::from_iter(candidates.into_iter().map(|kernels| (choice, kernels)));
        tuning.kernels = self.contest(&candidates, &mut tuning.trials)?.1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_gemm_variant_is_timed_on_padding() {
        let base = Kernels::new(Profile::Adreno, DotProduct::Khronos);
        for (units, scale) in [(3, FULL_SCALE), (6, FULL_SCALE / 2), (12, FULL_SCALE / 4)] {
            for kernels in Choice::Gemm.candidates(base, &[]) {
                let plan = (Choice::Gemm, kernels).workload(units, scale).unwrap();
                let rows = plan.buffer_bytes("input") / (2 * BlockShape::WAN.dim());
                assert_eq!(rows % kernels.gemm.tile[0], 0, "{units}: {kernels}");
            }
        }
    }
}
