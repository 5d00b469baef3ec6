//! Encoded prompts, their files, and their projection for cross-attention.

mod file;

use heterovdiff_layout::{Context, Expert};

pub use self::file::{EmbeddingsFile, StoredRow};
use crate::config::embedder;
use crate::error::check_finite;
use crate::math::{gelu, map_in_place, streamed_linear};
use crate::{Model, Result};

/// The model attends to this many rows, however short the prompt.
const ROWS: usize = Context::MAX_ROWS;
const MAX_WIDTH: usize = 16384;

/// The text encoder's output for one prompt. The zero rows that pad it to 512 are not stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Embeddings {
    width: usize,
    rows: Vec<f32>,
}

/// A prompt as one expert's cross-attention sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProjectedContext {
    /// Row-major `[rows][dim]`: the prompt's rows, then one for all of its padding.
    pub rows: Vec<f32>,
    /// How many keys the last row stands for.
    pub last_row_count: u32,
}

impl ProjectedContext {
    /// The form that a pass takes.
    #[must_use]
    pub fn as_context(&self) -> Context<'_> {
        Context {
            rows: &self.rows,
            last_row_count: self.last_row_count,
        }
    }
}

impl Embeddings {
    /// Takes up to 512 rows of `width` values.
    ///
    /// # Errors
    /// If there are more, the last is not whole, or a value is not finite.
    pub fn new(width: usize, mut rows: Vec<f32>) -> Result<Self> {
        let len = rows.len();
        if !(1..=MAX_WIDTH).contains(&width) || !len.is_multiple_of(width) || len / width > ROWS {
            bail!("{len} values are not up to {ROWS} rows of {width}");
        }
        check_finite("the prompt's embedding", &rows)?;
        let used = rows.iter().rposition(|&value| value != 0.0);
        rows.truncate(used.map_or(0, |last| (last + 1).next_multiple_of(width)));
        rows.shrink_to_fit();
        Ok(Self { width, rows })
    }

    /// Values in a row.
    #[must_use]
    pub fn width(&self) -> usize {
        self.width
    }

    /// The rows before the padding.
    #[must_use]
    pub fn rows(&self) -> &[f32] {
        &self.rows
    }

    fn padded_to(&self, rows: usize) -> Vec<f32> {
        let mut padded = self.rows.clone();
        padded.resize(rows * self.width, 0.0);
        padded
    }
}

impl Model {
    /// Projects a prompt for `expert`. The equal padding rows become one row with a count.
    ///
    /// # Errors
    /// If the embeddings are not as wide as the model expects, or the result is not finite.
    pub fn context(&self, expert: Expert, prompt: &Embeddings) -> Result<ProjectedContext> {
        self.check_expert(expert)?;
        self.check_text_width("the prompt's embeddings are", prompt.width)?;
        let rows = (prompt.rows.len() / prompt.width + 1).min(ROWS);
        let layer = |name, x: &[f32]| streamed_linear(&self.tensors, &embedder(expert, name), x);
        let mut inner = layer("text_embedder.linear_1", &prompt.padded_to(rows))?;
        map_in_place(&mut inner, gelu);
        let projected = layer("text_embedder.linear_2", &inner)?;
        check_finite("the projected prompt", &projected)?;
        Ok(ProjectedContext {
            rows: projected,
            last_row_count: (ROWS - rows + 1) as u32,
        })
    }

    pub(crate) fn check_text_width(&self, subject: &str, width: usize) -> Result<()> {
        ensure!(
            width == self.text_dim(),
            "{subject} {width} wide, but this model needs {} (Wan2.1 uses umT5-xxl)",
            self.text_dim()
        );
        Ok(())
    }
}
