//! Community LoRAs. They are merged as the weights are read, so they cost an engine nothing.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::names::original_layer;
use crate::config::embedder;
use crate::digest::{Digest, MergedLora};
use crate::error::excerpt;
use crate::files::{Location, Settings, Tensor, Tensors, Update};
use crate::math::{Mat, MatMut, matmul};
use crate::{Error, Result, Sources};
use heterovdiff_layout::Expert;

/// What trainers put before a layer's name. Several may be stacked.
const PREFIXES: [&str; 7] = [
    "base_model.",
    "model.",
    "diffusion_model.",
    "transformer.",
    "pipe.dit.",
    "lora_unet__",
    "lora_unet_",
];
const DOWN: usize = 0;
const UP: usize = 1;
const ALPHA: usize = 2;
const ENDINGS: [(&str, usize); 9] = [
    (".lora_A.weight", DOWN),
    (".lora_B.weight", UP),
    (".lora_A.default.weight", DOWN),
    (".lora_B.default.weight", UP),
    (".lora_down.weight", DOWN),
    (".lora_up.weight", UP),
    (".lora.down.weight", DOWN),
    (".lora.up.weight", UP),
    (".alpha", ALPHA),
];

/// A LoRA file and how strongly to apply it.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    path: PathBuf,
    strength: f32,
}

impl Lora {
    /// Each layer in the file gains `strength * alpha / rank * up * down`. Without an alpha, it is
    /// the rank.
    pub fn new(path: impl Into<PathBuf>, strength: f32) -> Self {
        Self {
            path: path.into(),
            strength,
        }
    }

    pub(crate) fn merge_into(&self, model: &mut Tensors, sources: &Sources) -> Result<MergedLora> {
        if !self.strength.is_finite() {
            return Err(Error::not_finite("a LoRA's strength"));
        }
        let mut file = sources.locate(&self.path)?;
        if file.is_folder() {
            let usual = [
                "adapter_model.safetensors",
                "pytorch_lora_weights.safetensors",
            ];
            file = file.find(&usual).unwrap_or(file);
        }
        let lora = Tensors::parse(&file.open()?)?;
        let training = Training::find(&file, &lora)?;
        let mut parts = vec![Digest::of_tensors(&lora, Digest::of_blob)?];
        for (layer, keys) in group_by_layer(&lora, model)? {
            let [Some(down), Some(up), alpha] = keys else {
                let label = lora.label();
                bail!("{label} lacks a factor for {layer}");
            };
            let rank = lora.extent(down)?[0] as f32;
            let scale = match alpha {
                Some(alpha) => lora.scalar(alpha)? / rank,
                None => training.scale(&layer, rank)?,
            };
            parts.push(Digest::of(&[scale]));
            for weight in weights_of(&layer, model) {
                let ([outputs, inputs], rank) = (model.extent(&weight)?, rank as usize);
                lora.check(down, &[rank, inputs])?;
                lora.check(up, &[outputs, rank])?;
                let update = LowRank {
                    down: lora.tensor(down)?.clone(),
                    up: lora.tensor(up)?.clone(),
                    rank,
                    scale: self.strength * scale,
                };
                model.update(&weight, update)?;
            }
        }
        let name = self.path.file_name().unwrap_or_default();
        Ok(MergedLora {
            name: name.to_string_lossy().into(),
            strength: self.strength,
            digest: Digest::joined(parts),
        })
    }
}

/// Adds `scale * up * down` to a matrix.
struct LowRank {
    down: Tensor,
    up: Tensor,
    rank: usize,
    scale: f32,
}

impl Update for LowRank {
    fn apply(&self, rows: Range<usize>, values: &mut [f32]) -> Result<()> {
        let (mut up, down) = (self.up.read_rows(rows.clone())?, self.down.read_all()?);
        up.iter_mut().for_each(|value| *value *= self.scale);
        let inputs = down.len() / self.rank;
        matmul(
            MatMut::new(values, rows.len(), inputs),
            Mat::new(&up, rows.len(), self.rank),
            Mat::new(&down, self.rank, inputs),
            true,
        );
        Ok(())
    }
}

/// The layer's matrix, and the detail expert's copy if it has one.
fn weights_of(layer: &str, model: &Tensors) -> Vec<String> {
    let copy = match layer.strip_prefix(&embedder(Expert::Semantic, "")) {
        Some(inner) => embedder(Expert::Detail, inner),
        None => format!("{layer}_lora"),
    };
    let weights = [layer, &copy].map(|layer| format!("{layer}.weight"));
    weights
        .into_iter()
        .filter(|name| model.contains(name))
        .collect()
}

/// Some trainers write underscores for dots, so names are compared that way.
fn flattened(name: &str) -> String {
    name.replace('.', "_")
}

/// The model's linear layers, under both naming schemes.
fn layers_by_spelling(model: &Tensors) -> HashMap<String, &str> {
    let matrices = model.names().filter(|name| model.extent(name).is_ok());
    let layers = matrices.filter_map(|name| name.strip_suffix(".weight"));
    let spellings =
        |layer| [flattened(layer), flattened(&original_layer(layer))].map(|s| (s, layer));
    layers.flat_map(spellings).collect()
}

fn without_prefixes(mut name: &str) -> &str {
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name
}

/// For each layer of `model` that `lora` changes, its keys at [`DOWN`], [`UP`] and [`ALPHA`].
fn group_by_layer<'a>(
    lora: &'a Tensors,
    model: &Tensors,
) -> Result<BTreeMap<String, [Option<&'a str>; 3]>> {
    let layers = layers_by_spelling(model);
    let mut groups = BTreeMap::<String, [Option<&str>; 3]>::new();
    let mut unmatched = Vec::new();
    for key in lora.names() {
        let matched = ENDINGS.iter().find_map(|&(ending, role)| {
            let spelling = flattened(without_prefixes(key.strip_suffix(ending)?));
            Some((*layers.get(&spelling)?, role))
        });
        let Some((layer, role)) = matched else {
            unmatched.push(key);
            continue;
        };
        let keys = groups.entry(layer.to_owned()).or_default();
        if keys[role].replace(key).is_some() {
            let reason = format!("it holds {key} under two names");
            return Err(Error::damaged(lora.label(), reason));
        }
    }
    let (label, total) = (lora.label(), lora.names().count());
    match unmatched.first() {
        None if total == 0 => bail!("{label} holds no tensors"),
        None => Ok(groups),
        Some(first) => bail!(
            "{label}: {} of its {total} keys match nothing in this model (first: {}); a LoRA must \
             be for a model of this size and hold only low-rank factors and alphas",
            unmatched.len(),
            excerpt(first, 120)
        ),
    }
}

/// PEFT's settings, which hold the alpha of files that have no alpha tensors.
struct Training(Settings);

impl Training {
    fn find(file: &Location, lora: &Tensors) -> Result<Self> {
        let beside = file.parent().find(&["adapter_config.json"]);
        let mut settings = match (lora.note("lora_adapter_metadata"), beside) {
            (Some(note), _) => Settings::parse(lora.label(), note)?,
            (None, Some(config)) if file.name().starts_with("adapter_model") => {
                Settings::read(&config.open()?)?
            }
            _ => return Ok(Self(Settings::default())),
        };
        let entries = settings.value.as_object().into_iter().flatten();
        let entries = entries.map(|(key, value)| (without_prefixes(key).to_owned(), value.clone()));
        settings.value = Value::Object(entries.collect());
        settings.require("use_dora", &json!(false), "DoRA is not supported")?;
        Ok(Self(settings))
    }

    fn scale(&self, layer: &str, rank: f32) -> Result<f32> {
        let patterns = self.0.get("alpha_pattern").and_then(Value::as_object);
        let own = patterns.into_iter().flatten().find_map(|(pattern, alpha)| {
            let pattern = without_prefixes(pattern.trim_start_matches('^'));
            let matches = |name: &str| format!(".{name}").ends_with(&format!(".{pattern}"));
            (matches(layer) || matches(&original_layer(layer))).then(|| alpha.as_f64())?
        });
        let Some(alpha) = own.or(self.0.number(&["lora_alpha"])?) else {
            return Ok(1.0);
        };
        let stabilised = self.0.get("use_rslora") == Some(&Value::Bool(true));
        Ok(alpha as f32 / if stabilised { rank.sqrt() } else { rank })
    }
}
