//! A path on disk, or among named byte slices.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Blob;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Location {
    memory: Option<Arc<BTreeMap<PathBuf, &'static [u8]>>>,
    path: PathBuf,
}

impl Location {
    pub(crate) fn on_disk(path: &Path) -> Self {
        Self {
            memory: None,
            path: path.to_owned(),
        }
    }

    /// The folder that holds `files`, whose names are relative paths.
    pub(crate) fn in_memory<'a>(files: impl Iterator<Item = (&'a str, &'static [u8])>) -> Self {
        let path = PathBuf::from("<memory>");
        let files = files.map(|(name, bytes)| (path.join(name), bytes));
        Self {
            memory: Some(Arc::new(files.collect())),
            path,
        }
    }

    pub(crate) fn join(&self, name: &str) -> Self {
        self.at(self.path.join(name))
    }

    pub(crate) fn parent(&self) -> Self {
        let parent = self.path.parent().filter(|path| *path != Path::new(""));
        self.at(parent.unwrap_or(Path::new(".")).to_owned())
    }

    fn at(&self, path: PathBuf) -> Self {
        Self {
            memory: self.memory.clone(),
            path,
        }
    }

    pub(crate) fn name(&self) -> &str {
        let name = self.path.file_name();
        name.and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// True of a dangling link too, so that reading it reports the fault.
    pub(crate) fn exists(&self) -> bool {
        match &self.memory {
            None => self.path.symlink_metadata().is_ok(),
            Some(files) => files.keys().any(|file| file.starts_with(&self.path)),
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        match &self.memory {
            None => self.path.is_dir(),
            Some(files) => self.exists() && !files.contains_key(&self.path),
        }
    }

    /// The first of `names` that exists in this folder.
    pub(crate) fn find(&self, names: &[&str]) -> Option<Self> {
        names.iter().map(|name| self.join(name)).find(Self::exists)
    }

    /// The names in this folder, less hidden ones such as macOS's `._*` copies.
    pub(crate) fn list(&self) -> Result<BTreeSet<String>> {
        let names: Vec<_> = match &self.memory {
            None => fs::read_dir(&self.path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
                .map_err(|cause| Error::io(self, cause))?,
            Some(files) => files
                .keys()
                .filter_map(|file| Some(file.strip_prefix(&self.path).ok()?.iter().next()?.into()))
                .collect(),
        };
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }

    pub(crate) fn open(&self) -> Result<Blob> {
        let Some(files) = &self.memory else {
            return Blob::open(&self.path);
        };
        match files.get(&self.path) {
            Some(&bytes) => Ok(Blob::in_memory(&self.to_string(), bytes)),
            None => Err(Error::io(self, std::io::ErrorKind::NotFound.into())),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
