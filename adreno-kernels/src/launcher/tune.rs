//! Lets the device pick its kernels: each candidate is checked against a known answer, then timed.

use std::time::{Duration, Instant};

use half::f16;
use heterovdiff_layout::{BlockShape, MatrixLayout};
use heterovdiff_reference::Rng;

use super::{Buffer, Error, Launcher, Result};
use crate::{
    Attention, AttentionVariant, DotProduct, Element, Gemm, GemmVariant, Kernels, Mixing, Plan,
    Profile, Role,
};

const FULL_SCALE: usize = 64;
/// A slower device gets a smaller workload, which takes about this long.
const LONG_ENOUGH: Duration = Duration::from_millis(10);

/// One candidate's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// What was tried, such as `GEMM 64x64-8x4-staged`.
    pub candidate: String,
    /// The operations a second that it reached, or why it was dropped.
    pub outcome: Result<f64>,
}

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

    fn label(self, kernels: &Kernels) -> String {
        match self {
            Self::Dot => format!("dot product {}", kernels.dot),
            Self::Gemm => format!("GEMM {}", kernels.gemm),
            Self::Attention => format!("attention {}", kernels.attention),
        }
    }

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

    /// Wan's widths. At [`FULL_SCALE`] the rows fill `units` compute units several times over, and the
    /// keys are too many for a phone's cache.
    fn workload(self, kernels: &Kernels, units: usize, scale: usize) -> Result<Plan> {
        let (dim, head_dim) = (BlockShape::WAN.dim(), BlockShape::WAN.head_dim as usize);
        let matrix = MatrixLayout {
            offset: 0,
            inputs: dim,
            outputs: dim,
        };
        Ok(match self {
            Self::Dot | Self::Gemm => {
                Gemm::new(4 * scale * units, matrix, Element::F16).plan(kernels)?
            }
            Self::Attention => {
                Attention::new(6 * scale * units, 320 * scale, 1, head_dim, Element::F16)
                    .plan(kernels)?
            }
        })
    }
}

/// The size and the buffers on which a round's candidates are timed.
struct Workload {
    scale: usize,
    buffers: Vec<(&'static str, Buffer)>,
}

impl Launcher {
    /// The kernels of `profile` that this device runs fastest. A candidate that does not build, or gives
    /// a wrong answer, is dropped and appears in the trials. The choice is cached, if there is a cache.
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

    /// The source of everything that a choice was made among.
    fn candidate_sources(&self, profile: Profile) -> Result<Vec<String>> {
        let mut sources = vec![profile.to_string()];
        for choice in Choice::ALL {
            for kernels in
                choice.candidates(self.first_candidate(profile), &self.device.dot_products())
            {
                sources.extend(
                    choice
                        .workload(&kernels, 1, 1)?
                        .programs()
                        .iter()
                        .map(|program| program.source.clone()),
                );
            }
        }
        Ok(sources)
    }

    /// Tries every candidate of `choice`, and keeps the fastest.
    fn round(&mut self, choice: Choice, tuning: &mut Tuning) -> Result<()> {
        let mut workload = None;
        let mut best = Err(Error::WrongAnswer("there is no candidate".into()));
        for kernels in choice.candidates(tuning.kernels, &self.device.dot_products()) {
            let outcome = self.trial(choice, &kernels, &mut workload);
            match &outcome {
                Ok(rate) if !best.as_ref().is_ok_and(|(fastest, _)| fastest >= rate) => {
                    best = Ok((*rate, kernels))
                }
                Ok(_) => {}
                Err(error) => {
                    // If even a small copy fails now, the fault is the device's and not the candidate's.
                    self.upload(&[0_u32])?;
                    best = best.or(Err(error.clone()));
                }
            }
            tuning.trials.push(Trial {
                candidate: choice.label(&kernels),
                outcome,
            });
        }
        tuning.kernels = best?.1;
        Ok(())
    }

    /// The first candidate that is right sizes the `workload` for the rest.
    fn trial(
        &mut self,
        choice: Choice,
        kernels: &Kernels,
        workload: &mut Option<Workload>,
    ) -> Result<f64> {
        match choice {
            Choice::Dot | Choice::Gemm => {
                self.check_gemm(kernels)?;
                // A block has the other epilogues and the unsigned product. Attention is not chosen yet, so
                // either of two variants may vouch for them.
                let simplest = Kernels {
                    attention: AttentionVariant::DIRECT,
                    ..*kernels
                };
                self.check_block(&simplest)
                    .or_else(|_| self.check_block(kernels))?
            }
            Choice::Attention => {
                self.check_attention(kernels, Mixing::Int8)?;
                self.check_attention(kernels, Mixing::Float)?
            }
        };
        let units = self.device.compute_units;
        let mut scale = 1;
        let Workload { scale, buffers } = loop {
            if let Some(workload) = workload {
                break workload;
            }
            let plan = choice.workload(kernels, units, scale)?;
            let buffers = self.random_buffers(&plan)?;
            if scale == FULL_SCALE || self.fastest(&plan, &buffers)? >= LONG_ENOUGH {
                *workload = Some(Workload { scale, buffers });
            }
            scale *= 2;
        };
        let plan = choice.workload(kernels, units, *scale)?;
        Ok(plan.operations() as f64 / self.fastest(&plan, buffers)?.as_secs_f64().max(1e-9))
    }

    /// The best of three runs, of which the first finds the dispatches' pace.
    fn fastest(&mut self, plan: &Plan, buffers: &[(&'static str, Buffer)]) -> Result<Duration> {
        let named: Vec<_> = buffers
            .iter()
            .map(|(name, buffer)| (*name, buffer))
            .collect();
        (0..3).try_fold(Duration::MAX, |fastest, _| {
            let started = Instant::now();
            let timing = self.run(plan, &named)?;
            Ok(fastest.min(if self.profiling {
                timing.dispatches.iter().sum()
            } else {
                started.elapsed()
            }))
        })
    }

    /// Normal FP16 values, or random INT8 values and small scales for a matrix that ends its `weights`.
    fn random_buffers(&self, plan: &Plan) -> Result<Vec<(&'static str, Buffer)>> {
        let mut rng = Rng::new(5);
        let halves: Vec<f16> = (0..10_007).map(|_| f16::from_f32(rng.gaussian())).collect();
        // As FP32 these lie between 2^-15 and 2^-13, and three of their bytes are random.
        let words: Vec<u32> = (0..10_007)
            .map(|_| 0x3800_0000 | rng.bits() as u32 >> 8)
            .collect();
        let own = plan
            .buffers()
            .iter()
            .filter(|need| matches!(need.role, Role::Input | Role::Output));
        own.map(|need| {
            let buffer = match need.name {
                "weights" => self.repeated(&words, need.bytes / 4),
                _ => self.repeated(&halves, need.bytes / 2),
            };
            Ok((need.name, buffer?))
        })
        .collect()
    }
}
