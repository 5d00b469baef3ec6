//! One network of a checkpoint: a file, or a folder with one file or with shards.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::companions::{self, Companions};
use crate::artifact::Artifact;
use crate::error::excerpt;
use crate::files::{Location, Settings, Tensors, WEIGHT_ENDINGS};
use crate::{Error, Result, Sources};

const INDEX: &str = ".index.json";
const USUAL_STEMS: [&str; 3] = ["diffusion_pytorch_model", "model", "pytorch_model"];

/// A network's tensors, and the `config.json` beside them.
pub(crate) struct Part {
    pub(crate) config: Option<Value>,
    pub(crate) tensors: Tensors,
    config_label: String,
}

impl Part {
    /// Opens a VAE or TAEHV: a file, a folder, or the one in a checkpoint.
    pub(crate) fn open_vae(path: &Path) -> Result<Self> {
        let sources = Sources {
            vae: Some(path.to_owned()),
            ..Sources::default()
        };
        Companions::new(None, &sources)?.vae()
    }

    /// A lone file may share its folder with another network's config, so that config counts only
    /// if it has one of `own_keys`.
    pub(super) fn open(location: &Location, own_keys: &[&str]) -> Result<Self> {
        let (folder, tensors) = if location.is_folder() {
            (location.clone(), open_folder(location)?)
        } else {
            (location.parent(), open_file(location)?)
        };
        if let Some(config) = gguf_encoder_config(&tensors) {
            return Ok(Self {
                config_label: tensors.label().to_owned(),
                config: Some(config),
                tensors,
            });
        }
        let config = folder.find(&["config.json"]);
        let config = config
            .map(|file| Settings::read(&file.open()?))
            .transpose()?;
        let is_own = |config: &Settings| own_keys.iter().any(|key| config.get(key).is_some());
        let config = config.filter(|config| location.is_folder() || is_own(config));
        Ok(Self {
            config_label: folder.join("config.json").to_string(),
            config: config.map(|config| config.value),
            tensors,
        })
    }

    pub(super) fn renamed(self, rename: impl FnOnce(Tensors) -> Result<Tensors>) -> Result<Self> {
        Ok(Self {
            tensors: rename(self.tensors)?,
            ..self
        })
    }

    /// The config, empty if there is none.
    pub(crate) fn settings(&self) -> Settings {
        Settings {
            label: self.config_label.clone(),
            value: self.config.clone().unwrap_or_default(),
        }
    }
}

/// llama.cpp keeps a T5's config in the file's metadata.
fn gguf_encoder_config(tensors: &Tensors) -> Option<Value> {
    let architecture = tensors.note("general.architecture");
    let architecture = architecture.filter(|name| matches!(*name, "t5" | "t5encoder"))?;
    let note = |key| tensors.note(&format!("{architecture}.{key}"));
    let eps = note("attention.layer_norm_rms_epsilon").or(note("attention.layer_norm_epsilon"));
    Some(json!({"num_layers": note("block_count"), "layer_norm_epsilon": eps}))
}

/// Other formats count only where there is no safetensors file, since many folders have both.
fn open_folder(folder: &Location) -> Result<Tensors> {
    let names = folder.list()?;
    let (safetensors, others) = WEIGHT_ENDINGS.split_at(1);
    for endings in [safetensors, others] {
        if let Some(name) = choose_file(folder, &names, endings)? {
            return open_file(&folder.join(name));
        }
    }
    bail!("{folder} holds no .safetensors file, and no GGUF or PyTorch file of this part")
}

/// The one model among `names` that has one of `endings`.
fn choose_file<'a>(
    folder: &Location,
    names: &'a BTreeSet<String>,
    endings: &[&str],
) -> Result<Option<&'a String>> {
    let kinds = endings.iter().flat_map(|end| [[end, INDEX], [end, ""]]);
    let mut usual = kinds.flat_map(|kind| USUAL_STEMS.map(|stem| stem.to_owned() + &kind.concat()));
    if let Some(name) = usual.find_map(|name| names.get(&name)) {
        return Ok(Some(name));
    }
    let is_weights = |name: &&String| endings.iter().any(|ending| name.ends_with(ending));
    // A set of shards counts once, and any of them leads to the rest.
    let mut seen = BTreeSet::new();
    let is_new = |name: &&String| seen.insert(shard_names(name).swap_remove(0));
    let mut found: Vec<&String> = names.iter().filter(is_weights).filter(is_new).collect();
    if found.len() > 1 {
        found.retain(|name| !companions::is_usual_name(name));
    }
    match found[..] {
        [first, second, ..] => bail!(
            "{folder} holds {} models, such as {first} and {second}: name the file to use",
            found.len()
        ),
        _ => Ok(found.pop()),
    }
}

/// Opens a whole file, or all the shards that an index or one shard stands for.
fn open_file(file: &Location) -> Result<Tensors> {
    let names = if file.name().ends_with(INDEX) {
        indexed_names(file)?
    } else {
        shard_names(file.name())
    };
    if names == [file.name()] {
        let blob = file.open()?;
        if Artifact::is_meant(&blob)? {
            bail!("{file} is an artifact, which serves only as a whole model");
        }
        return Tensors::parse(&blob);
    }
    let folder = file.parent();
    let shards = names.iter().map(|name| folder.join(name).open());
    Tensors::join(folder.to_string(), &shards.collect::<Result<Vec<_>>>()?)
}

fn indexed_names(file: &Location) -> Result<Vec<String>> {
    let index = Settings::read(&file.open()?)?;
    let map = index.get("weight_map").and_then(Value::as_object);
    let map = map.ok_or_else(|| Error::damaged(file, "it has no weight_map"))?;
    let names = map.values().map(|shard| match shard.as_str() {
        Some(name) if split_ending(name).is_some() && !name.contains('/') => Ok(name.to_owned()),
        _ => {
            let reason = format!("{} is not a shard in its folder", excerpt(shard, 80));
            Err(Error::damaged(file, reason))
        }
    });
    Ok(Vec::from_iter(names.collect::<Result<BTreeSet<_>>>()?))
}

/// For `x-00002-of-00005.safetensors`, all five names. For any other name, itself.
fn shard_names(name: &str) -> Vec<String> {
    let siblings = || {
        let (name, ending) = split_ending(name)?;
        let (before, count) = name.rsplit_once("-of-")?;
        let (stem, own) = before.rsplit_once('-')?;
        let (total, digits) = (count.parse::<u8>().ok()?, own.len());
        let shard = |index| format!("{stem}-{index:0digits$}-of-{count}{ending}");
        (1..=total)
            .contains(&own.parse().ok()?)
            .then(|| (1..=total).map(shard).collect())
    };
    siblings().unwrap_or_else(|| vec![name.to_owned()])
}

/// The stem and the ending of a weight file's name.
fn split_ending(name: &str) -> Option<(&str, &str)> {
    let mut endings = WEIGHT_ENDINGS.into_iter();
    endings.find_map(|ending| Some((name.strip_suffix(ending)?, ending)))
}
