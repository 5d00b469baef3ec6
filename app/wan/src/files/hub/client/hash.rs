//! The hashes by which the Hub names commits and the contents of files.

use std::fmt;
use std::io::{self, Read};
use std::ops::Deref;
use std::path::Path;

use ring::digest::{Algorithm, Context, Digest, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

use super::console::progress_bar;

/// 40 or 64 hexadecimal digits, and so safe in a path.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "String")]
pub(super) struct Hash(String);

impl Hash {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_hash = matches!(text.len(), 40 | 64) && text.bytes().all(|c| c.is_ascii_hexdigit());
        is_hash.then(|| Self(text.to_ascii_lowercase()))
    }

    /// Reads the whole file. `name` is for the progress bar.
    pub(super) fn is_of(&self, path: &Path, name: &str) -> io::Result<bool> {
        // A large file goes by its plain SHA-256, and a small one by Git's hash of it as a blob.
        // A mirror's ETag may be the other way about.
        let git_header = format!("blob {}\0", path.metadata()?.len());
        let (algorithm, usual, other) = match self.0.len() {
            40 => (&SHA1_FOR_LEGACY_USE_ONLY, &*git_header, ""),
            _ => (&SHA256, "", &*git_header),
        };
        let matches = |header| hex_digest(algorithm, header, path, name).map(|hex| hex == self.0);
        Ok(matches(usual)? || matches(other)?)
    }
}

fn hex_digest(
    algorithm: &'static Algorithm,
    header: &str,
    path: &Path,
    name: &str,
) -> io::Result<String> {
    let mut file = heterovdiff_files::open_regular(path)?;
    let bar = progress_bar("checking", name, file.metadata()?.len());
    let mut context = Context::new(algorithm);
    context.update(header.as_bytes());
    let mut buffer = vec![0; 256 << 10];
    while let len @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..len]);
        bar.inc(len as u64);
    }
    Ok(hex(context.finish()))
}

pub(super) fn hex(digest: Digest) -> String {
    let digits = digest.as_ref().iter().map(|byte| format!("{byte:02x}"));
    digits.collect()
}

impl TryFrom<String> for Hash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a hash")
    }
}

impl Deref for Hash {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
