//! `--embeds`: prompts that are encoded already.

use std::path::Path;

use anyhow::{Context, Result};
use heterovdiff::wan::{Embeddings, EmbeddingsFile, Seed, StoredRow, digest::Digest};

use crate::cli::{
    prompts::warn_of_negatives,
    recipe::{EncodedPrompts, Prompt, Recipe, Stored},
};

pub struct PromptFile {
    file: EmbeddingsFile,
    noted: Option<EncodedPrompts>,
    /// One for each video.
    chosen: Vec<Chosen>,
    /// Those that [`StoredRow::negative`] counts through.
    row_negatives: Vec<Prompt>,
}

struct Chosen {
    /// In the file.
    place: usize,
    prompt: Prompt,
    own: StoredRow,
}

impl PromptFile {
    /// Reads every prompt, so that none can stop the stream part of the way through.
    pub fn open(path: &Path, only: Option<&Recipe>) -> Result<Self> {
        let file = EmbeddingsFile::open(path)?;
        // The embeddings do not depend on their recipe, so one that cannot be read is no obstacle.
        let noted = match file.recipe().map(Stored::parse) {
            Some(Ok(Some(Stored::Prompts(noted)))) => Some(noted),
            _ => None,
        };
        let (mut chosen, mut row_negatives) = (Vec::new(), Vec::new());
        for (place, own) in file.rows()?.into_iter().enumerate() {
            let text = noted.as_ref().and_then(|noted| noted.prompts.get(place));
            let prompt = Prompt::of(&file.read(place)?, text);
            chosen.push(Chosen { place, prompt, own });
        }
        let last = chosen.iter().filter_map(|row| row.own.negative).max();
        for index in last.into_iter().flat_map(|last| 0..=last) {
            let text = (noted.as_ref()).and_then(|noted| noted.row_negative_prompts.get(index));
            row_negatives.push(Prompt::of(&file.row_negative(index)?, text));
        }
        if let Some(recipe) = only {
            let found = chosen.into_iter().find(|row| row.prompt == recipe.prompt);
            let missing = || format!("{} does not have the recipe's prompt", path.display());
            let mut row = found.with_context(missing)?;
            // The recipe decides these, since rows with one prompt may differ in them.
            let is_asked = |own| Some(own) == recipe.negative_prompt.as_ref();
            (row.own.seed, row.own.negative) = (None, row_negatives.iter().position(is_asked));
            chosen = vec![row];
        }
        Ok(Self {
            file,
            noted,
            chosen,
            row_negatives,
        })
    }

    pub fn count(&self) -> usize {
        self.chosen.len()
    }

    pub fn text_encoder(&self) -> Option<Digest> {
        self.noted.as_ref().map(|noted| noted.text_encoder)
    }

    pub fn prompt(&self, video: usize) -> &Prompt {
        &self.chosen[video].prompt
    }

    pub fn own_seed(&self, video: usize) -> Option<Seed> {
        self.chosen[video].own.seed
    }

    pub fn own_negative(&self, video: usize) -> Option<&Prompt> {
        Some(&self.row_negatives[self.chosen[video].own.negative?])
    }

    pub fn drop_negatives(&mut self) {
        let dropped = self
            .chosen
            .iter_mut()
            .filter_map(|row| row.own.negative.take());
        let has_text = |&index: &usize| self.row_negatives[index].text() != Some("");
        warn_of_negatives(dropped.filter(has_text).count());
    }

    pub fn read(&self, video: usize) -> Result<Embeddings> {
        Ok(self.file.read(self.chosen[video].place)?)
    }

    pub fn read_own_negative(&self, video: usize) -> Result<Option<Embeddings>> {
        let index = self.chosen[video].own.negative;
        Ok(index
            .map(|index| self.file.row_negative(index))
            .transpose()?)
    }

    /// That of rows without their own.
    pub fn negative(&self) -> Result<Option<(Embeddings, Prompt)>> {
        let noted = (self.noted.as_ref()).and_then(|noted| noted.negative_prompt.as_ref());
        Ok(self.file.negative()?.map(|embeddings| {
            let prompt = Prompt::of(&embeddings, noted);
            (embeddings, prompt)
        }))
    }
}
