//! A Llama's `config.json`, in the spellings of transformers 4 and 5.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use heterovdiff_examples::Folder;
use serde::Deserialize;
use serde_json::Value;

/// The defaults are those of transformers.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    #[serde(default = "default_eps")]
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    /// All other keys.
    #[serde(flatten)]
    rest: Value,
}

fn default_eps() -> f32 {
    1e-6
}

impl Config {
    /// Refuses what would give wrong text.
    pub fn read(folder: &Folder) -> Result<Self> {
        let config: Self = folder.json("config.json")?;
        for (key, implemented) in [
            ("architectures", ["LlamaForCausalLM"].into()),
            ("hidden_act", "silu".into()),
            ("rope_interleaved", Value::Bool(false)),
        ] {
            let found = &config.rest[key];
            ensure!(
                found.is_null() || *found == implemented,
                "{key} {found} is not implemented, only {implemented}"
            );
        }
        ensure!(
            config.num_hidden_layers > 0 && config.num_attention_heads > 0,
            "num_hidden_layers and num_attention_heads must not be 0"
        );
        Ok(config)
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        let share = self.hidden_size / self.num_attention_heads;
        self.head_dim.unwrap_or(share)
    }

    /// The angle by which RoPE rotates each pair of channels from one token to the next.
    pub fn rope_frequencies(&self) -> Result<Vec<f32>> {
        let rope = |key: &str| {
            let rest = &self.rest;
            let places = [&rest["rope_scaling"], &rest["rope_parameters"], rest];
            places.into_iter().find_map(|place| {
                let value = &place[key];
                (!value.is_null()).then_some(value)
            })
        };
        let number = |key: &str, default: Option<f64>| {
            let found = rope(key).map_or(default, Value::as_f64);
            let found = found.filter(|&one| one > 0.0).map(|one| one as f32);
            found.with_context(|| format!("RoPE's {key} must be a positive number"))
        };
        ensure!(
            number("partial_rotary_factor", Some(1.0))? == 1.0,
            "partial_rotary_factor is not implemented"
        );
        let (theta, size) = (number("rope_theta", Some(1e4))?, self.head_size());
        let plain = (0..size / 2).map(|pair| theta.powf((2 * pair) as f32 / size as f32).recip());

        let kind = rope("rope_type").or(rope("type"));
        match kind.map_or(Some("default"), Value::as_str) {
            Some("default") => Ok(plain.collect()),
            // Pairs that turn few times in the original context are slowed by `factor`.
            Some("llama3") => {
                let context = number("original_max_position_embeddings", None)?;
                let low = number("low_freq_factor", None)?;
                let high = number("high_freq_factor", None)?;
                let factor = number("factor", None)?;
                let scale = |frequency: f32| {
                    let turns = context * frequency / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / factor)
                };
                Ok(plain.map(scale).collect())
            }
            _ => bail!(
                "rope_type {} is not implemented, only \"default\" and \"llama3\"",
                kind.unwrap_or_default()
            ),
        }
    }

    /// The tokens that end a text. `generation_config.json` has the last word.
    pub fn end_tokens(&self, folder: &Folder) -> Result<Vec<u32>> {
        let generation = folder.optional_json("generation_config.json")?;
        let ids = generation.get("eos_token_id");
        let ids = match ids.unwrap_or(&self.rest["eos_token_id"]).clone() {
            Value::Null => Value::Array(Vec::new()),
            Value::Number(id) => [id].into(),
            ids => ids,
        };
        serde_json::from_value(ids).context("cannot read eos_token_id")
    }
}
