//! Names of repositories on the Hugging Face Hub.

#[cfg(feature = "hub")]
mod client;

use std::path::Path;

use super::{Location, WEIGHT_ENDINGS};
use crate::Result;

const SCHEME: &str = "hf://";

/// `[hf://]owner/name[@revision][/path]`.
#[cfg_attr(
    not(feature = "hub"),
    expect(dead_code, reason = "only the client reads it all")
)]
pub(super) struct Address<'a> {
    repository: String,
    revision: &'a str,
    inside: &'a str,
}

impl<'a> Address<'a> {
    /// Without the scheme, what looks like a mistyped path is not taken for a repository, so that
    /// it is not sent anywhere.
    pub(super) fn parse(path: &'a Path) -> Option<Self> {
        let text = path.to_str()?;
        let explicit = text.strip_prefix(SCHEME);
        let (owner, rest) = explicit.unwrap_or(text).split_once('/')?;
        let (name, inside) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_word = |word: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            word.starts_with(|c: char| c.is_ascii_alphanumeric()) && word.chars().all(is_allowed)
        };
        let mut endings = [".hvd"].iter().chain(&WEIGHT_ENDINGS);
        let is_local = Path::new(owner).exists() || endings.any(|ending| name.ends_with(ending));
        let is_meant = explicit.is_some() || !is_local;
        (is_meant && [owner, name, revision].into_iter().all(is_word)).then(|| Self {
            repository: format!("{owner}/{name}"),
            revision,
            inside,
        })
    }

    #[cfg(feature = "hub")]
    pub(super) fn locate(&self) -> Result<Location> {
        client::locate(self)
    }

    #[cfg(not(feature = "hub"))]
    pub(super) fn locate(&self) -> Result<Location> {
        Err(crate::Error::unsupported(format!(
            "{} is not a file or folder, and this build cannot download it: it lacks the feature `hub`",
            self.repository
        )))
    }
}
