//! Inputs that are known to break low-precision attention.

use core::iter::zip;

use super::{Problem, Shape};
use crate::bounds;
use crate::rng::{Rng, round_to_half};

/// A kind of input that attention must handle on both engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Case {
    /// Standard normal tensors.
    Gaussian,
    /// Every key shares an offset of 8 standard deviations, which wastes an INT8 range.
    KeyOffset,
    /// One key holds half the mass and a nearly flat tail the other half, which small probabilities
    /// must not lose.
    DominantKey,
    /// Scores up to about 130, where FP16's last bit is 13% of a probability.
    LargeScores,
    /// Equal scores over values of 100, whose unnormalised sum overflows FP16.
    EqualScores,
}

impl Case {
    /// Every case.
    pub const ALL: &[Self] = &[
        Self::Gaussian,
        Self::KeyOffset,
        Self::DominantKey,
        Self::LargeScores,
        Self::EqualScores,
    ];

    /// The bound on relative L1 for the NPU.
    #[must_use]
    pub const fn npu_bound(self) -> f64 {
        bounds::ATTENTION_NPU
    }

    /// The bound on relative L1 for scores in INT8: on the GPU, and in the NPU's `int8`.
    #[must_use]
    pub const fn gpu_bound(self) -> f64 {
        match self {
            Self::LargeScores => bounds::ATTENTION_LARGE_SCORES_GPU,
            _ => bounds::ATTENTION,
        }
    }

    /// The case at `shape`, in values that FP16 holds exactly.
    #[must_use]
    pub fn problem(self, shape: Shape, seed: u64) -> Problem {
        let mut problem = Problem::gaussian(shape, seed);
        let mut rng = Rng::new(!seed);
        match self {
            Self::Gaussian => {}
            Self::KeyOffset => {
                let offset = signs(&mut rng, shape.kv_heads * shape.head_dim, 8.0);
                zip(&mut problem.k, offset.iter().cycle()).for_each(|(k, offset)| *k += offset);
            }
            Self::DominantKey => plant_dominant_key(&mut problem, &mut rng),
            Self::LargeScores => {
                // The largest of 20,000 normal scores is about 4.3 deviations.
                let gain = libm::sqrtf(130.0 / 4.3);
                let both = problem.q.iter_mut().chain(&mut problem.k);
                both.for_each(|value| *value *= gain);
            }
            Self::EqualScores => {
                let row = shape.kv_heads * shape.head_dim;
                (1..shape.keys).for_each(|key| problem.k.copy_within(..row, key * row));
                problem.v.fill(100.0);
            }
        }
        [&mut problem.q, &mut problem.k, &mut problem.v]
            .into_iter()
            .for_each(|tensor| round_to_half(tensor));
        problem
    }
}

fn signs(rng: &mut Rng, len: usize, size: f32) -> alloc::vec::Vec<f32> {
    (0..len)
        .map(|_| if rng.below(2) == 0 { size } else { -size })
        .collect()
}

/// Points every query and one key the same way, so that this key scores the logarithm of the tail's
/// length. The tail's values share a mean: losing the tail then shows in the output.
fn plant_dominant_key(problem: &mut Problem, rng: &mut Rng) {
    const NOISE: f32 = 0.1;
    let Shape { keys, head_dim, .. } = problem.shape;
    let direction = signs(rng, head_dim, 1.0);
    zip(&mut problem.q, direction.iter().cycle()).for_each(|(q, sign)| *q = sign + NOISE * *q);
    problem.k.iter_mut().for_each(|k| *k *= NOISE);
    problem.v.iter_mut().for_each(|v| *v += 1.0);

    let row = problem.shape.kv_heads * head_dim;
    let dominant = rng.below(keys) * row;
    let gain = libm::logf((keys - 1).max(1) as f32) / libm::sqrtf(head_dim as f32);
    for (channel, sign) in direction.iter().cycle().take(row).enumerate() {
        problem.k[dominant + channel] = gain * sign;
        problem.v[dominant + channel] -= 1.0;
    }
}
