//! Checks the convolution's tilings on a device, and lets it pick one.

use std::cell::OnceCell;

use heterovdiff_layout::decoder::{
    self, Activation, Buffer, Conv, Convolve, Input, Kernel, Op, Program, Step, Work,
};
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::{bounds, metrics};

use super::{FORMAT, Launched, Steps, Tiling};
use crate::launcher::{Candidate, Error, Launcher, Result, Trial};
use crate::{Kernels, Plan};

/// Every kernel, with attention as wide as Wan's. 70 channels take a tiling's widest form and 3 its
/// narrowest, and the pixels fill more than one work-group.
fn known_case() -> Case {
    let activated = |conv| Conv {
        activation: Activation::NormSilu,
        ..conv
    };
    let ops = vec![
        Op::Conv(Conv::new(0, [1, 1], 8, 384)),
        Op::Attention([1; 3]),
        Op::Conv(Conv {
            upsample: true,
            ..Conv::new(2, [1, 1], 384, 70)
        }),
        Op::Conv(activated(Conv {
            residual: Some(3),
            ..Conv::new(3, [2, 3], 70, 70)
        })),
        Op::Conv(activated(Conv::new(4, [1, 1], 70, 3))),
    ];
    let program = Program::new(8, Input::SoftClamp { limit: 1.0 }, ops, 0);
    Case::new(program.expect("the sizes chain"), [2, 2, 19]).rounded()
}

/// [`known_case`], with what each check of it needs.
struct Known {
    case: Case,
    plan: decoder::Plan,
    region: Vec<u32>,
    expected: Vec<f64>,
}

impl Known {
    fn new() -> Self {
        let case = known_case();
        Self {
            plan: case.plan(FORMAT, usize::MAX),
            region: case.region(),
            expected: case.expected(),
            case,
        }
    }

    /// Returns the relative L2.
    fn check(&self, launcher: &mut Launcher, kernels: &Kernels, tiling: Tiling) -> Result<f64> {
        let weights = launcher.upload(&self.region)?;
        let mut launched =
            Launched::new(launcher, kernels, &self.plan, weights)?.with_tiling(Some(tiling));
        Err(Error::WrongAnswer(
            match self.case.decode(&self.plan, &mut launched) {
                Ok(video) if metrics::psnr(&video, &self.expected) >= bounds::DECODER_GPU_DB => {
                    return Ok(metrics::relative_l2(&video, &self.expected));
                }
                Ok(_) => format!("the decoder's tiling {tiling} misses its bound"),
                Err(error) => format!("the decoder's tiling {tiling} fails: {error}"),
            },
        ))
    }
}

#[derive(Clone, Copy)]
struct Tiled<'a> {
    tiling: Tiling,
    kernels: &'a Kernels,
    /// Made by the first check, so that a cached choice does not wait for it.
    known: &'a OnceCell<Known>,
}

impl Candidate for Tiled<'_> {
    fn label(&self) -> String {
        format!("decoder tiling {}", self.tiling)
    }

    fn check(&self, launcher: &mut Launcher) -> Result<()> {
        let known = self.known.get_or_init(Known::new);
        known.check(launcher, self.kernels, self.tiling).map(drop)
    }

    /// A convolution of 3 x 3 x 3 at the middle one of Wan's three widths.
    fn workload(&self, units: usize, scale: usize) -> Result<Plan> {
        const CHANNELS: usize = 192;
        let (rows, width) = (scale, (8 * units).min(decoder::MAX_SIDE));
        let buffer = |bank, row_bytes| Buffer {
            bank,
            offset: 0,
            len: rows * row_bytes,
        };
        let work = Convolve {
            kernel: Kernel {
                time: 3,
                side: 3,
                inputs: CHANNELS,
                outputs: CHANNELS,
            },
            weights: 0,
            part: 0,
            operands: [1, 2, 3].map(|bank| Some(buffer(bank, FORMAT.operand_row(width, CHANNELS)))),
            operand_rows: rows,
            row_above: false,
            residual: None,
            relu: false,
        };
        let steps = &[Step {
            op: 0,
            rows,
            width,
            target: buffer(0, FORMAT.value_row(width, CHANNELS)),
            work: Work::Convolve(work),
        }];
        let tiling = Some(self.tiling);
        Ok(Steps { steps, tiling }.plan(self.kernels)?)
    }
}

impl Launcher {
    /// Checks the decoder's kernels against FP64. Returns the first tiling for `kernels` that builds
    /// and is right, with its relative L2.
    ///
    /// # Errors
    /// If none is: the reason of the last.
    pub fn check_decoder(&mut self, kernels: &Kernels) -> Result<(Tiling, f64)> {
        let known = Known::new();
        let mut outcome = Err(Error::WrongAnswer("the decoder has no tiling".into()));
        for tiling in Tiling::candidates(kernels) {
            outcome = outcome.or_else(|_| Ok((tiling, known.check(self, kernels, tiling)?)));
        }
        outcome
    }

    /// Chooses the decoder's tiling for `kernels` as [`tune`](Self::tune) chooses them. There are no trials
    /// if the choice comes from the cache, or the device is a CPU.
    ///
    /// # Errors
    /// If no tiling works, or the device is lost.
    pub fn tune_decoder(&mut self, kernels: &Kernels) -> Result<(Tiling, Vec<Trial>)> {
        let mut trials = Vec::new();
        if !self.device().is_gpu {
            return Ok((Tiling::of(kernels), trials));
        }
        let known = &OnceCell::new();
        let fitting = Tiling::ALL
            .iter()
            .filter(|tiling| tiling.fits(kernels.profile));
        let candidates = Vec::from_iter(fitting.map(|&tiling| Tiled {
            tiling,
            kernels,
            known,
        }));
        let sources: Result<Vec<_>> = candidates.iter().map(Tiled::sources).collect();
        let key = (kernels, sources?);

        let stored = self.cache.load("choice", &key).unwrap_or_default();
        if let Some(found) = candidates
            .iter()
            .find(|one| one.label().as_bytes() == stored)
        {
            return Ok((found.tiling, trials));
        }
        let winner = self.contest(&candidates, &mut trials)?;
        self.cache
            .store("choice", &key, || Some(winner.label().into()));
        Ok((winner.tiling, trials))
    }
}
