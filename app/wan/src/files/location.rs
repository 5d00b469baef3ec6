//! A path on disk, among named byte slices, or in a remote repository.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Blob;
use crate::{Error, Result};

/// Files that are not in the file system.
pub(super) trait Tree: Send + Sync {
    fn paths(&self) -> Vec<&Path>;
    /// Opens one of [`Tree::paths`].
    fn open(&self, path: &Path) -> Result<Blob>;
}

impl Tree for BTreeMap<PathBuf, &'static [u8]> {
    fn paths(&self) -> Vec<&Path> {
        self.keys().map(PathBuf::as_path).collect()
    }

    fn open(&self, path: &Path) -> Result<Blob> {
        Ok(Blob::in_memory(&path.to_string_lossy(), self[path]))
    }
}

#[derive(Clone)]
pub(crate) struct Location {
    tree: Option<Arc<dyn Tree>>,
    path: PathBuf,
}

impl Location {
    /// What a user's name stands for: a path that exists or, if `download`, a repository.
    pub(crate) fn named(path: &Path, download: bool) -> Result<Self> {
        let Err(missing) = path.metadata() else {
            return Ok(Self::on_disk(path));
        };
        match super::hub::Address::parse(path) {
            Some(address) if download => address.locate(),
            _ => Err(Error::io(path.display(), missing)),
        }
    }

    pub(crate) fn on_disk(path: &Path) -> Self {
        Self {
            tree: None,
            path: path.to_owned(),
        }
    }

    /// The folder that holds `files`, whose names are relative paths.
    pub(crate) fn in_memory<'a>(files: impl Iterator<Item = (&'a str, &'static [u8])>) -> Self {
        let path = PathBuf::from("<memory>");
        let files = files.map(|(name, bytes)| (path.join(name), bytes));
        Self::in_tree(files.collect::<BTreeMap<_, _>>(), path)
    }

    pub(super) fn in_tree(tree: impl Tree + 'static, path: PathBuf) -> Self {
        Self {
            tree: Some(Arc::new(tree)),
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
            tree: self.tree.clone(),
            path,
        }
    }

    pub(crate) fn name(&self) -> &str {
        let name = self.path.file_name();
        name.and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// True of a dangling link too, so that reading it reports the fault.
    pub(crate) fn exists(&self) -> bool {
        match &self.tree {
            None => self.path.symlink_metadata().is_ok(),
            Some(tree) => tree.paths().iter().any(|file| file.starts_with(&self.path)),
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        match &self.tree {
            None => self.path.is_dir(),
            Some(tree) => self.exists() && !tree.paths().contains(&&*self.path),
        }
    }

    /// The first of `names` that exists in this folder.
    pub(crate) fn find(&self, names: &[&str]) -> Option<Self> {
        names.iter().map(|name| self.join(name)).find(Self::exists)
    }

    /// The names in this folder, less hidden ones such as macOS's `._*` copies.
    pub(crate) fn list(&self) -> Result<BTreeSet<String>> {
        let child = |file: &Path| Some(file.strip_prefix(&self.path).ok()?.iter().next()?.into());
        let names: Vec<_> = match &self.tree {
            None => fs::read_dir(&self.path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
                .map_err(|cause| Error::io(self, cause))?,
            Some(tree) => tree.paths().into_iter().filter_map(child).collect(),
        };
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }

    pub(crate) fn open(&self) -> Result<Blob> {
        match &self.tree {
            None => Blob::open(&self.path),
            Some(tree) if tree.paths().contains(&&*self.path) => tree.open(&self.path),
            Some(_) => Err(Error::io(self, ErrorKind::NotFound.into())),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
