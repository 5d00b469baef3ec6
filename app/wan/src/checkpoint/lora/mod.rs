//! Community LoRAs, and their kin: DoRA, LoKr, LoHa and plain differences.
//!
//! [`keys`] finds the layer and the meaning of each key, [`training`] reads the settings, and [`layer`]
//! makes a [`Change`] of those for each tensor. A tensor in a file takes its changes as it is read. An
//! artifact's INT8 blocks take theirs from [`adapters`].

mod adapters;
mod change;
mod delta;
mod factors;
mod file;
mod keys;
mod layer;
mod training;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub(crate) use self::adapters::AddedLoras;
use self::change::{Change, Merged};
use self::keys::{Keys, Shapes};
use self::layer::Layer;
use self::training::Training;
use super::block::own_tensors;
use crate::config::{Config, embedder, head};
use crate::digest::{Digest, MergedLora};
use crate::files::Tensors;
use crate::{Error, Result, Sources};
use heterovdiff_layout::Expert;

/// A LoRA file and how strongly to apply it.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    path: PathBuf,
    strength: f32,
}

/// The changes to each tensor, under its Diffusers name, in the order of their LoRAs.
type Changes = BTreeMap<String, Vec<Change>>;

/// What [`Sources::loras`] came to.
pub(crate) struct Applied {
    pub(crate) records: Vec<MergedLora>,
    /// Whether time embeddings that were computed without them are stale.
    pub(crate) changes_time: bool,
    /// For tensors that are in no file's index: those of an artifact's blocks.
    left: Changes,
}

impl Lora {
    /// Each layer in the file gains `strength * alpha / rank * up * down`. Without an alpha, it is
    /// the rank. DoRA, LoKr, LoHa and plain differences take the strength as PEFT or ComfyUI does.
    pub fn new(path: impl Into<PathBuf>, strength: f32) -> Self {
        Self {
            path: path.into(),
            strength,
        }
    }

    fn read(
        &self,
        sources: &Sources,
        shapes: &Shapes,
        warnings: &mut Vec<String>,
    ) -> Result<(MergedLora, Vec<(String, Change)>)> {
        if !self.strength.is_finite() {
            return Err(Error::not_finite("a LoRA's strength"));
        }
        let file = file::find(sources.locate(&self.path)?)?;
        let lora = file::open(&file, warnings)?;
        let training = Training::find(&file, &lora, warnings)?;
        let mut digests = vec![Digest::of_tensors(&lora, Digest::of_blob)?];
        let mut changes = Vec::new();
        for (name, keys) in Keys::by_layer(&lora, shapes, training.saves_tensors(), warnings)? {
            let layer = Layer {
                name: &name,
                keys,
                lora: &lora,
                shapes,
                training: &training,
                strength: self.strength,
            };
            digests.extend(layer.read(&mut changes)?.map(|scale| Digest::of(&[scale])));
        }
        let name = self.path.file_name().unwrap_or_default();
        let record = MergedLora {
            name: name.to_string_lossy().into(),
            strength: self.strength,
            digest: Digest::joined(digests),
            added: false,
        };
        Ok((record, changes))
    }
}

impl Applied {
    /// From now on, `tensors` read with the LoRAs of `sources`.
    pub(crate) fn to(
        tensors: &mut Tensors,
        config: &Config,
        sources: &Sources,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let layout = config.layout()?;
        let in_blocks = (0..config.blocks).flat_map(|block| own_tensors(&layout, block));
        let shapes: Shapes = in_blocks.chain(config.outer_tensors()).collect();
        let (mut records, mut changes) = (Vec::new(), Changes::new());
        for lora in &sources.loras {
            let (record, own) = lora.read(sources, &shapes, warnings)?;
            records.push(record);
            for (name, change) in own {
                if let Some(copy) = detail_copy(&name).filter(|copy| shapes.contains_key(copy)) {
                    let change = change.for_copy_of(tensors.tensor(&name)?);
                    changes.entry(copy).or_default().push(change);
                }
                changes.entry(name).or_default().push(change);
            }
        }
        let changes_time = changes.keys().any(|name| name.contains(".time_"));
        let mut left = Changes::new();
        for (name, changes) in changes {
            if tensors.contains(&name) {
                let merged = Merged::new(tensors.tensor(&name)?, &shapes[&name], changes);
                tensors.update(&name, merged)?;
            } else {
                left.insert(name, changes);
            }
        }
        Ok(Self {
            records,
            changes_time,
            left,
        })
    }
}

/// The detail expert's own version of a tensor outside the blocks.
fn detail_copy(name: &str) -> Option<String> {
    if let Some(inner) = name.strip_prefix(&embedder(Expert::Semantic, "")) {
        return Some(embedder(Expert::Detail, inner));
    }
    let ending = name.strip_prefix(head(Expert::Semantic))?;
    Some(format!("{}{ending}", head(Expert::Detail)))
}
