//! Recipes as `inspect` prints them.

use std::fmt::{self, Display};

use heterovdiff::host::Engine;

use super::{EncodedPrompts, Prompt, Recipe, Start, Stored};

/// A file's text may hold anything, so what would steer a terminal is escaped.
fn row(f: &mut fmt::Formatter<'_>, name: &str, value: impl Display) -> fmt::Result {
    write!(f, "{name:<17}")?;
    for letter in value.to_string().chars() {
        match letter.is_control() {
            true => write!(f, "{}", letter.escape_default())?,
            false => write!(f, "{letter}")?,
        }
    }
    writeln!(f)
}

fn listed(items: impl IntoIterator<Item: ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(" ")
}

impl Display for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Encoded { embeddings } => write!(f, "(embeddings {embeddings}, without text)"),
        }
    }
}

impl Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        row(f, "prompt", &self.prompt)?;
        if let Some(negative) = &self.negative_prompt {
            row(f, "negative prompt", negative)?;
        }
        match self.start {
            Start::Seed(seed) => row(f, "seed", seed)?,
            Start::Noise(digest) => row(f, "noise", digest)?,
        }
        row(f, "frames", self.frames)?;
        row(f, "size", format_args!("{}x{}", self.width, self.height))?;
        row(f, "sampler", self.sampling.sampler)?;
        if let Some(seed) = self.sampling.seed {
            row(f, "later noise", format_args!("seed {seed}"))?;
        }
        row(f, "timesteps", listed(&self.sampling.timesteps))?;
        row(f, "guidance", self.sampling.guidance)?;
        if self.sampling.sparsity > 0.0 {
            row(f, "sparsity", self.sampling.sparsity)?;
        }
        let kind = match self.is_artifact {
            true => "an artifact",
            false => "a checkpoint",
        };
        row(f, "model", format_args!("{}, {kind}", self.model))?;
        for lora in &self.loras {
            let (name, strength, digest) = (&lora.name, lora.strength, lora.digest);
            row(f, "LoRA", format_args!("{digest}, {name} at {strength}"))?;
        }
        if let Some(digest) = self.text_encoder {
            row(f, "text encoder", digest)?;
        }
        if !self.is_fp32() {
            row(f, "cut", format_args!("{} of {}", self.cut, self.blocks))?;
        }
        for (engine, device) in &self.engines {
            row(f, &engine.to_string(), device)?;
        }
        if self.engines.contains_key(&Engine::Npu) {
            row(f, "NPU precision", self.npu_precision)?;
        }
        if self.static_scales {
            row(f, "scales", "static")?;
        }
        if !self.float_blocks.is_empty() {
            row(f, "float blocks", listed(&self.float_blocks))?;
        }
        if let Some(used) = self.decoding {
            let mut decoder = format!("{}, on the {}", used.decoder, used.engine);
            if used.engine == Engine::Npu {
                decoder += &format!(" in {}", used.npu_precision);
            }
            if used.refined {
                decoder += ", with refined layers";
            }
            row(f, "decoder", decoder)?;
            row(f, "frames a second", used.fps)?;
        }
        row(f, "made by", &self.signature.generator)
    }
}

impl Display for EncodedPrompts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, prompt) in (1..).zip(&self.prompts) {
            row(f, &format!("prompt {number}"), &prompt.text)?;
        }
        if let Some(negative) = &self.negative_prompt {
            row(f, "negative prompt", &negative.text)?;
        }
        for negative in &self.row_negative_prompts {
            row(f, "a row's negative", &negative.text)?;
        }
        row(f, "text encoder", self.text_encoder)?;
        row(f, "made by", &self.signature.generator)
    }
}

impl Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Video(recipe) => recipe.fmt(f),
            Self::Joined(recipes) => (1..).zip(recipes).try_for_each(|(number, recipe)| {
                row(f, "video", format_args!("{number} of {}", recipes.len()))?;
                recipe.fmt(f)
            }),
            Self::Prompts(prompts) => prompts.fmt(f),
            Self::Stamp { stamp } => {
                let why = "Y4M has no room for the whole recipe";
                row(f, "stamp", format_args!("{stamp} ({why})"))
            }
        }
    }
}
