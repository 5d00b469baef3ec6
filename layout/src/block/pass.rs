//! What the blocks of one forward pass read, besides their weights and the hidden state.

use crate::{BlockShape, Expert, LayoutError};

/// The rows that cross-attention attends to.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    /// Row-major `[rows][dim]`, at most [`Context::MAX_ROWS`] rows.
    pub rows: &'a [f32],
    /// How many keys the last row stands for, at least 1. Equal padding rows collapse into one key
    /// whose score gains the logarithm of this count, which is exact.
    pub last_row_count: u32,
}

impl Context<'_> {
    /// The most rows a context may have.
    pub const MAX_ROWS: usize = 512;
}

/// The inputs of one pass. The hidden state beside them is FP32, row-major `[tokens][dim]`.
#[derive(Clone, Copy, Debug)]
pub struct PassInputs<'a> {
    /// Rows of the hidden state.
    pub tokens: usize,
    /// Whose adapters apply.
    pub expert: Expert,
    /// `[6][dim]`, added to each block's [`Modulation`](crate::BlockVector::Modulation).
    pub modulation: &'a [f32],
    /// The RoPE table, `[tokens][head_dim / 2][2]`: the cosine and sine that rotate each pair of
    /// adjacent channels of self-attention's queries and keys, alike in every head.
    pub rope: &'a [f32],
    /// The projected prompt.
    pub context: Context<'a>,
}

impl PassInputs<'_> {
    /// The most tokens a pass may have.
    pub const MAX_TOKENS: usize = 1 << 18;

    /// Checks every length against `shape`.
    ///
    /// # Errors
    /// Names the first input that does not fit.
    pub fn validate(&self, shape: &BlockShape) -> Result<(), LayoutError> {
        shape.validate()?;
        let dim = shape.dim();
        if !(1..=Self::MAX_TOKENS).contains(&self.tokens) {
            return Err(LayoutError::Shape("a pass must have 1 to 262144 tokens"));
        }
        let rows = self.context.rows.len() / dim;
        if !(1..=Context::MAX_ROWS).contains(&rows) || self.context.last_row_count == 0 {
            return Err(LayoutError::Shape(
                "a context must have 1 to 512 rows, each used at least once",
            ));
        }
        LayoutError::check_len("context", rows * dim, self.context.rows.len())?;
        LayoutError::check_len("modulation", 6 * dim, self.modulation.len())?;
        LayoutError::check_len(
            "rotary table",
            self.tokens * shape.head_dim as usize,
            self.rope.len(),
        )
    }
}
