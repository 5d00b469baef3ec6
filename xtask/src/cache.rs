//! Tools that are fetched once, and kept outside the checkout.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::Context;

/// The folder of one `version` of `tool`. If there is none yet, `make` fills the empty folder that it
/// is given, and returns the part of it to keep, which must work after a move.
pub fn get(
    tool: &str,
    version: &str,
    make: impl FnOnce(&Path) -> anyhow::Result<PathBuf>,
) -> anyhow::Result<PathBuf> {
    let cache = folder()?.join(tool);
    // Another run may be setting it up.
    let turn = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("lock")));
    let turn = turn.with_context(|| format!("cannot write to {}", cache.display()))?;
    turn.lock()?;
    let root = cache.join(version);
    if !root.exists() {
        eprintln!("Setting up {}, once", root.display());
        // Only a whole set-up gets the final name. What an interrupted one left goes first.
        let partial = cache.join("partial");
        remove(&partial)?;
        fs::create_dir(&partial)?;
        let made = make(&partial).and_then(|kept| Ok(fs::rename(kept, &root)?));
        remove(&partial)?;
        made.with_context(|| format!("cannot set {tool} up"))?;
    }
    Ok(root)
}

fn folder() -> anyhow::Result<PathBuf> {
    let places = [
        ("HETEROVDIFF_CACHE", ""),
        ("XDG_CACHE_HOME", "heterovdiff"),
        ("HOME", ".cache/heterovdiff"),
    ];
    let folder = places.into_iter().find_map(|(name, below)| {
        let base = env::var_os(name).filter(|path| !path.is_empty())?;
        Some(Path::new(&base).join(below))
    });
    let folder = folder.context("there is no folder for tools: set HETEROVDIFF_CACHE")?;
    Ok(std::path::absolute(folder)?)
}

fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
