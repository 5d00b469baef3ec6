//! Seeded inputs for a block of any shape.

use alloc::vec::Vec;
use core::f32::consts::TAU;

use heterovdiff_layout::{BlockShape, Context, Expert, PassInputs};

use crate::rng::Rng;

/// A hidden state and everything else that a pass reads.
#[derive(Clone, Debug)]
pub struct SyntheticPass {
    /// Rows of the hidden state.
    pub tokens: usize,
    /// Standard normal, `[tokens][dim]`.
    pub hidden: Vec<f32>,
    /// See [`PassInputs::modulation`].
    pub modulation: Vec<f32>,
    /// Unrelated angles, so that any mix-up of tokens or pairs shows.
    pub rope: Vec<f32>,
    /// Standard normal, `[context_rows][dim]`.
    pub context: Vec<f32>,
    /// Pads the context to 512 keys, as a prompt is padded.
    pub last_row_count: u32,
}

impl SyntheticPass {
    /// Draws the inputs of `seed`.
    #[must_use]
    pub fn new(shape: &BlockShape, tokens: usize, context_rows: usize, seed: u64) -> Self {
        // A block drawn from the same seed must not share these numbers.
        let mut rng = Rng::new(Rng::new(seed).bits());
        let dim = shape.dim();
        Self {
            tokens,
            hidden: rng.gaussians(tokens * dim, 0.0, 1.0),
            modulation: rng.gaussians(6 * dim, 0.0, 0.25),
            context: rng.gaussians(context_rows * dim, 0.0, 1.0),
            rope: (0..tokens * shape.head_dim as usize / 2)
                .map(|_| libm::sincosf(TAU * rng.uniform()))
                .flat_map(|(sin, cos)| [cos, sin])
                .collect(),
            last_row_count: Context::MAX_ROWS.saturating_sub(context_rows) as u32 + 1,
        }
    }

    /// The inputs for a pass of `expert`.
    #[must_use]
    pub fn inputs(&self, expert: Expert) -> PassInputs<'_> {
        PassInputs {
            tokens: self.tokens,
            expert,
            modulation: &self.modulation,
            rope: &self.rope,
            context: Context {
                rows: &self.context,
                last_row_count: self.last_row_count,
            },
        }
    }
}
