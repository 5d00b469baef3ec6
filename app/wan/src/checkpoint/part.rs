//! One network of a checkpoint: a safetensors file, or a folder with one file or with shards.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use super::Companions;
use crate::artifact::Artifact;
use crate::error::excerpt;
use crate::files::{FOREIGN_ENDINGS, Location, Settings, Tensors};
use crate::{Error, Result, Sources};

const WEIGHTS: &str = ".safetensors";
const INDEX: &str = ".safetensors.index.json";
const USUAL_STEMS: [&str; 2] = ["diffusion_pytorch_model", "model"];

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
        tensors.refuse_fp8()?;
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

fn open_folder(folder: &Location) -> Result<Tensors> {
    let names = folder.list()?;
    let usual = |ending| USUAL_STEMS.map(|stem| format!("{stem}{ending}"));
    let mut usual_names = usual(INDEX).into_iter().chain(usual(WEIGHTS));
    if let Some(name) = usual_names.find(|name| names.contains(name)) {
        return open_file(&folder.join(&name));
    }
    let is_weights = |name: &&String| name.ends_with(WEIGHTS);
    // A set of shards counts once, and any of them leads to the rest.
    let mut seen = BTreeSet::new();
    let is_new = |name: &&String| seen.insert(shard_names(name).swap_remove(0));
    let found: Vec<&String> = names.iter().filter(is_weights).filter(is_new).collect();
    let is_foreign = |name: &&String| FOREIGN_ENDINGS.iter().any(|ending| name.ends_with(ending));
    match (&found[..], names.iter().find(is_foreign)) {
        (&[name], _) | (&[], Some(name)) => open_file(&folder.join(name)),
        ([], None) => bail!("{folder} holds no {WEIGHTS} file"),
        ([first, second, ..], _) => bail!(
            "{folder} holds {} models, such as {first} and {second}: name the file to use",
            found.len()
        ),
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
    let shards = names
        .iter()
        .map(|name| Tensors::parse(&folder.join(name).open()?));
    Tensors::join(folder.to_string(), shards.collect::<Result<_>>()?)
}

fn indexed_names(file: &Location) -> Result<Vec<String>> {
    let index = Settings::read(&file.open()?)?;
    let map = index.get("weight_map").and_then(Value::as_object);
    let map = map.ok_or_else(|| Error::damaged(file, "it has no weight_map"))?;
    let names = map.values().map(|shard| match shard.as_str() {
        Some(name) if name.ends_with(WEIGHTS) && !name.contains('/') => Ok(name.to_owned()),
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
        let (before, count) = name.strip_suffix(WEIGHTS)?.rsplit_once("-of-")?;
        let (stem, own) = before.rsplit_once('-')?;
        let (total, digits) = (count.parse::<u8>().ok()?, own.len());
        let shard = |index| format!("{stem}-{index:0digits$}-of-{count}{WEIGHTS}");
        (1..=total)
            .contains(&own.parse().ok()?)
            .then(|| (1..=total).map(shard).collect())
    };
    siblings().unwrap_or_else(|| vec![name.to_owned()])
}
