//! Finds one network in a file that was saved from training, under whatever keys and wrappers.

use std::collections::BTreeSet;

use crate::error::excerpt;
use crate::files::Tensors;
use crate::{Error, Result};

/// What FSDP, activation checkpointing and `torch.compile` put anywhere in a name.
const WRAPPERS: [&str; 3] = [
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_orig_mod",
];
/// Among several networks, the one that its authors' inference loads: Self-Forcing's, CausVid's
/// and rCM's.
const PREFERRED: [&str; 3] = ["generator_ema.", "generator.", "net."];

/// A network's tensors, under its own names.
pub(super) struct Network {
    pub(super) tensors: Tensors,
    /// What those names began with in the file.
    pub(super) prefix: String,
    /// The first keys of the file's other tensors.
    pub(super) passed_over: BTreeSet<String>,
}

/// The network that has one of the tensors `landmarks`. If there is none, all of `tensors`.
pub(super) fn find_network(tensors: Tensors, landmarks: &[&str]) -> Result<Network> {
    let tensors = without_wrappers(tensors)?;
    let prefix = choose_prefix(&tensors, landmarks)?;
    let mut passed_over = BTreeSet::new();
    let tensors = tensors.renamed(|name| {
        let inner = name.strip_prefix(&prefix);
        if inner.is_none() {
            passed_over.extend(name.split('.').next().map(str::to_owned));
        }
        inner.map(str::to_owned)
    })?;
    Ok(Network {
        tensors,
        prefix,
        passed_over,
    })
}

pub(super) fn without_wrappers(tensors: Tensors) -> Result<Tensors> {
    tensors.renamed(|name| {
        let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
        Some(Vec::from_iter(parts).join("."))
    })
}

fn choose_prefix(tensors: &Tensors, landmarks: &[&str]) -> Result<String> {
    let prefixes = tensors.names().flat_map(|name| {
        let prefixes = landmarks.iter().filter_map(|mark| name.strip_suffix(mark));
        prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    });
    let mut prefixes: BTreeSet<&str> = prefixes.collect();
    let is_present = |key: &&str| prefixes.iter().any(|prefix| prefix.starts_with(key));
    if let Some(key) = PREFERRED.into_iter().find(is_present) {
        prefixes.retain(|prefix| prefix.starts_with(key));
    }
    if prefixes.len() <= 1 {
        return Ok(prefixes.pop_first().unwrap_or_default().to_owned());
    }
    let listed = Vec::from_iter(prefixes.iter().map(|prefix| format!("{prefix}*")));
    Err(Error::unsupported(format!(
        "{} holds {} networks ({}): save the one to use in a file of its own",
        tensors.label(),
        listed.len(),
        excerpt(listed.join(", "), 200)
    )))
}
