//! Encoded prompts in safetensors files.

use std::path::Path;

use heterovdiff_files::typed_tensor_header;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Embeddings, MAX_WIDTH, ROWS};
use crate::files::{Output, Tensors};
use crate::{Error, MAX_PROMPTS, Result, Seed};

const PROMPT_TENSOR: &str = "prompt_embeds";
const NEGATIVE_TENSOR: &str = "negative_prompt_embeds";
/// The negative prompts that rows have of their own, each once.
const ROW_NEGATIVES_TENSOR: &str = "row_negative_prompt_embeds";
/// A [`RowTable`] as JSON. The header may have no room for it beside the recipe.
const TABLE_TENSOR: &str = "row_table";
const TABLE_VERSION: u32 = 1;
const MAX_TABLE_BYTES: u64 = 16 << 20;

/// What one prompt of an embeddings file has of its own.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct StoredRow {
    pub seed: Option<Seed>,
    /// For [`EmbeddingsFile::row_negative`].
    pub negative: Option<usize>,
}

#[derive(Deserialize, Serialize)]
struct RowTable<Rows> {
    version: u32,
    rows: Rows,
}

impl Embeddings {
    /// Writes `prompt_embeds`, F32 `[prompts, 512, width]`, and `negative_prompt_embeds` if given,
    /// by rename.
    ///
    /// # Errors
    /// If there is no prompt, the widths differ, or the file cannot be written.
    pub fn write(path: impl AsRef<Path>, prompts: &[Self], negative: Option<&Self>) -> Result<()> {
        Self::write_with_recipe(path.as_ref(), prompts, negative, (&[], &[]), None)
    }

    /// Like [`write`](Self::write), with a row for each prompt, the negative prompts that those
    /// count through, and a text in the file's metadata.
    #[doc(hidden)]
    pub fn write_with_recipe(
        path: &Path,
        prompts: &[Self],
        negative: Option<&Self>,
        (rows, row_negatives): (&[StoredRow], &[Self]),
        recipe: Option<&str>,
    ) -> Result<()> {
        let all = prompts.iter().chain(negative).chain(row_negatives);
        let width = prompts.first().map(Self::width);
        let width = width
            .filter(|&width| all.clone().all(|prompt| prompt.width == width))
            .ok_or_else(|| Error::invalid("an embeddings file needs prompts of one width"))?;
        let mut table = Vec::new();
        if rows.iter().any(|row| *row != StoredRow::default()) {
            let version = TABLE_VERSION;
            table = serde_json::to_vec(&RowTable { version, rows }).expect("its keys are text");
        }
        let embedded = |name, count| (name, Dtype::F32, vec![count, ROWS, width]);
        let mut tensors = vec![
            embedded(PROMPT_TENSOR, prompts.len()),
            embedded(NEGATIVE_TENSOR, negative.iter().len()),
            embedded(ROW_NEGATIVES_TENSOR, row_negatives.len()),
            (TABLE_TENSOR, Dtype::U8, vec![table.len()]),
        ];
        tensors.retain(|(_, _, shape)| shape[0] > 0);
        let mut output = Output::create(path)?;
        output.write(&typed_tensor_header(&tensors, recipe))?;
        for prompt in all {
            output.write(bytemuck::cast_slice(&prompt.padded_to(ROWS)))?;
        }
        output.write(&table)?;
        output.finish()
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

    /// What each prompt has of its own, which is nothing unless `encode` read it from a list.
    #[doc(hidden)]
    pub fn rows(&self) -> Result<Vec<StoredRow>> {
        if !self.tensors.contains(TABLE_TENSOR) {
            return Ok(vec![StoredRow::default(); self.prompts]);
        }
        let (label, table) = (self.tensors.label(), self.tensors.raw(TABLE_TENSOR)?);
        let damaged =
            |why: &dyn std::fmt::Display| Error::damaged(label, format!("{TABLE_TENSOR}: {why}"));
        if table.len() > MAX_TABLE_BYTES {
            return Err(damaged(&"it is too long"));
        }
        let table = table.to_vec()?;
        let RowTable::<&RawValue> { version, rows } =
            serde_json::from_slice(&table).map_err(|why| damaged(&why))?;
        if version > TABLE_VERSION {
            return Err(Error::unsupported(format!(
                "{label} has rows of version {version}, and this release reads up to version \
                 {TABLE_VERSION}: use a newer heterovdiff"
            )));
        }
        let rows: Vec<StoredRow> = serde_json::from_str(rows.get()).map_err(|why| damaged(&why))?;
        match rows.len() == self.prompts {
            true => Ok(rows),
            false => Err(damaged(&"it does not have a row for each prompt")),
        }
    }

    /// Reads the negative prompt that a [`StoredRow`] names.
    #[doc(hidden)]
    pub fn row_negative(&self, index: usize) -> Result<Embeddings> {
        if index >= count_prompts(&self.tensors, ROW_NEGATIVES_TENSOR, MAX_PROMPTS)? {
            bail!("{} has no negative prompt {index}", self.tensors.label());
        }
        self.read_from(ROW_NEGATIVES_TENSOR, index)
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
