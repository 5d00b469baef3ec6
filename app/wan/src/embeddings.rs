//! Encoded prompts, their files, and their projection for cross-attention.

use std::path::Path;

use heterovdiff_layout::{Context, Expert};

use crate::config::embedder;
use crate::error::check_finite;
use crate::files::{Output, Tensors, tensor_header};
use crate::math::{gelu, map_in_place, streamed_linear};
use crate::{Error, MAX_PROMPTS, Model, Result};

const PROMPT_TENSOR: &str = "prompt_embeds";
const NEGATIVE_TENSOR: &str = "negative_prompt_embeds";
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

    /// Writes `prompt_embeds`, F32 `[prompts, 512, width]`, and `negative_prompt_embeds` if given,
    /// by rename.
    ///
    /// # Errors
    /// If there is no prompt, the widths differ, or the file cannot be written.
    pub fn write(path: impl AsRef<Path>, prompts: &[Self], negative: Option<&Self>) -> Result<()> {
        Self::write_with_recipe(path.as_ref(), prompts, negative, None)
    }

    /// Like [`write`](Self::write), with a text in the file's metadata.
    #[doc(hidden)]
    pub fn write_with_recipe(
        path: &Path,
        prompts: &[Self],
        negative: Option<&Self>,
        recipe: Option<&str>,
    ) -> Result<()> {
        let all = prompts.iter().chain(negative);
        let width = prompts.first().map(Self::width);
        let width = width
            .filter(|&width| all.clone().all(|prompt| prompt.width == width))
            .ok_or_else(|| Error::invalid("an embeddings file needs prompts of one width"))?;
        let mut tensors = vec![(PROMPT_TENSOR.to_owned(), vec![prompts.len(), ROWS, width])];
        tensors.extend(negative.map(|_| (NEGATIVE_TENSOR.to_owned(), vec![1, ROWS, width])));
        let mut output = Output::create(path)?;
        output.write(&tensor_header(&tensors, recipe))?;
        for prompt in all {
            output.write(bytemuck::cast_slice(&prompt.padded_to(ROWS)))?;
        }
        output.finish()
    }

    fn padded_to(&self, rows: usize) -> Vec<f32> {
        let mut padded = self.rows.clone();
        padded.resize(rows * self.width, 0.0);
        padded
    }
}

/// A safetensors file with the tensor `prompt_embeds`, and perhaps `negative_prompt_embeds`. Each
/// is `[rows, width]` or `[prompts, rows, width]`. Prompts are read one at a time.
pub struct EmbeddingsFile {
    tensors: Tensors,
    prompts: usize,
}

impl EmbeddingsFile {
    /// Opens the file and checks the shape of its prompts.
    ///
    /// # Errors
    /// If `prompt_embeds` is missing, has over 512 rows or is not of a floating-point type.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let tensors = Tensors::open(path.as_ref())?;
        let prompts = count_prompts(&tensors, PROMPT_TENSOR, MAX_PROMPTS)?;
        Ok(Self { tensors, prompts })
    }

    /// How many prompts it holds, at least 1.
    #[must_use]
    pub fn prompts(&self) -> usize {
        self.prompts
    }

    /// The text that [`Embeddings::write_with_recipe`] stored.
    #[doc(hidden)]
    #[must_use]
    pub fn recipe(&self) -> Option<&str> {
        self.tensors.note(heterovdiff_files::RECIPE_KEY)
    }

    /// Reads one prompt.
    ///
    /// # Errors
    /// If there is no such prompt, or it holds a value that is not finite.
    pub fn read(&self, index: usize) -> Result<Embeddings> {
        if index >= self.prompts {
            bail!("{} has no prompt {index}", self.tensors.label());
        }
        self.read_from(PROMPT_TENSOR, index)
    }

    /// Reads the negative prompt, if there is one.
    ///
    /// # Errors
    /// If there are several, or it holds a value that is not finite.
    pub fn negative(&self) -> Result<Option<Embeddings>> {
        if !self.tensors.contains(NEGATIVE_TENSOR) {
            return Ok(None);
        }
        count_prompts(&self.tensors, NEGATIVE_TENSOR, 1)?;
        self.read_from(NEGATIVE_TENSOR, 0).map(Some)
    }

    fn read_from(&self, name: &str, index: usize) -> Result<Embeddings> {
        let shape = self.tensors.shape(name)?;
        let rows = match *shape {
            [rows, _] => 0..rows,
            _ => index..index + 1,
        };
        Embeddings::new(shape[shape.len() - 1], self.tensors.read_rows(name, rows)?)
    }
}

fn count_prompts(tensors: &Tensors, name: &str, most: usize) -> Result<usize> {
    let shape = tensors.shape(name)?;
    tensors.check(name, shape)?;
    match *shape {
        [1..=ROWS, 1..=MAX_WIDTH] => Ok(1),
        [prompts, 1..=ROWS, 1..=MAX_WIDTH] if (1..=most).contains(&prompts) => Ok(prompts),
        _ => bail!(
            "{}: {name} has shape {:?}, but must be [rows, width] or [prompts, rows, width], \
             with 1 to {ROWS} rows and a prompt count up to {most}",
            tensors.label(),
            &shape[..shape.len().min(8)]
        ),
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
