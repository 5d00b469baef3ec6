//! Checkpoints as they are published: finds each part and gives its tensors their Diffusers names.

mod axes;
mod block;
mod companions;
mod denoiser;
mod lora;
mod names;
mod nesting;
mod part;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub(crate) use block::read_block;
pub(crate) use companions::Companions;
pub(crate) use denoiser::open_denoiser;
pub use lora::Lora;
pub(crate) use lora::{AddedLoras, Applied};
pub(crate) use part::Part;

use crate::Result;
use crate::config::Named;
use crate::error::{counted, excerpt};
use crate::files::{Location, Tensors};

/// What to use besides a model's own files. Each path is a file or a folder, and may be another
/// whole checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sources {
    /// The VAE, or TAEHV.
    pub vae: Option<PathBuf>,
    /// The umT5 encoder.
    pub text_encoder: Option<PathBuf>,
    /// `tokenizer.json` or `spiece.model`, if it is not with the encoder or the model.
    pub tokenizer: Option<PathBuf>,
    /// For every expert: merged into a checkpoint's weights, or added to an artifact's adapters.
    pub loras: Vec<Lora>,
    /// Takes a path that does not exist and reads `owner/name[@revision][/path]` for a repository
    /// on the Hugging Face Hub, and downloads each file when it is first needed. This needs the
    /// feature `hub`.
    pub download: bool,
}

impl Sources {
    pub(crate) fn locate(&self, path: &Path) -> Result<Location> {
        let location = Location::named(path, self.download)?;
        // DCM's repository holds a model of another family beside this one.
        Ok(location.find(&["DCM_WAN"]).unwrap_or(location))
    }
}

/// Checks that `tensors` are exactly those `expected` of `what`, without reading any.
pub(crate) fn check_inventory(tensors: &Tensors, expected: &[Named], what: &str) -> Result<()> {
    let known: HashSet<&str> = expected.iter().map(|(name, _)| name.as_str()).collect();
    let names = expected.iter().map(|(name, _)| name.as_str());
    let missing: Vec<&str> = names.filter(|name| !tensors.contains(name)).collect();
    let unknown: Vec<&str> = tensors
        .names()
        .filter(|name| !known.contains(name))
        .collect();
    let mut faults = Vec::new();
    for (names, fault) in [(&missing, "missing"), (&unknown, "unknown")] {
        if let Some(first) = names.first() {
            let count = counted(names.len(), &format!("{fault} tensor"));
            faults.push(format!("{count} (first: {})", excerpt(first, 120)));
        }
    }
    if faults.is_empty() {
        return expected
            .iter()
            .try_for_each(|(name, shape)| tensors.check(name, shape));
    }
    let (label, faults) = (tensors.label(), faults.join(" and "));
    bail!("{label} does not fit {what}: {faults}")
}

/// One more than the highest `N` among names that start with `prefix`, `N` and a dot.
pub(crate) fn count_layers(tensors: &Tensors, prefix: &str) -> usize {
    let names = tensors.names();
    let indices = names.filter_map(|name| Some(names::split_index(name, prefix)?.0));
    indices.max().map_or(0, |last| usize::from(last) + 1)
}
