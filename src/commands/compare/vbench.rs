//! Videos under the names that VBench looks for. It is the one place where a prompt names a file.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff::decoding::{FPS, spec};
use heterovdiff::wan::Clip;

use crate::cli::overwrite::claim;
use crate::cli::recipe::{Recipe, RecipeFlag};
use crate::cli::study::{Sample, Study};

const MAX_NAME_BYTES: usize = 255;

pub struct VBench {
    folder: PathBuf,
    carried: RecipeFlag,
}

fn file_name(prompt: &str, sample: usize) -> String {
    format!("{prompt}-{sample}.mp4")
}

impl VBench {
    /// Refuses a prompt that is not a plain file name, since VBench would not find an altered one.
    pub fn new(folder: PathBuf, study: &Study, carried: RecipeFlag) -> Result<Self> {
        let mut seen = HashSet::new();
        for (number, prompt) in (1..).zip(study.prompts.iter().map(|row| &row.text)) {
            let name = file_name(prompt, study.samples - 1);
            ensure!(
                name.len() <= MAX_NAME_BYTES
                    && !name.contains(|c: char| c == '/' || c.is_control()),
                "prompt {number} cannot be a file name for VBench: it has a slash or a control \
                 character, or the name would pass {MAX_NAME_BYTES} bytes"
            );
            if !seen.insert(prompt) {
                eprintln!(
                    "warning: prompt {number} repeats an earlier one, and replaces its videos"
                );
            }
        }
        ensure!(
            !folder.is_file(),
            "{} is a file: name a folder",
            folder.display()
        );
        claim(&folder)?;
        Ok(Self { folder, carried })
    }

    /// `video` is `[frame][3][height][width]`.
    pub fn write(
        &self,
        path: &str,
        sample: &Sample<'_>,
        clip: Clip,
        video: &[f32],
        recipe: Recipe,
    ) -> Result<()> {
        let file = self
            .folder
            .join(path)
            .join(file_name(sample.text, sample.index));
        let mut writer = self.carried.writer(&file, spec(clip, FPS), &[recipe])?;
        video
            .chunks(video.len() / clip.frames())
            .try_for_each(|frame| writer.push(frame))?;
        Ok(writer.finish()?)
    }
}
