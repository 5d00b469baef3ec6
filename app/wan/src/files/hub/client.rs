//! A repository as a tree whose files are downloaded when opened, so none is fetched in vain.

use std::path::{Component, Path, PathBuf};
use std::{env, fs, io};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, CacheRepo, Repo, RepoType};

use super::Address;
use crate::error::excerpt;
use crate::files::location::Tree;
use crate::files::{Blob, Location, refuse_by_name};
use crate::{Error, Result};

/// Each one goes on from the bytes already there.
const RETRIES: usize = 3;

/// One commit of a repository.
struct Snapshot {
    root: PathBuf,
    files: Vec<PathBuf>,
    commit: String,
    remote: ApiRepo,
    cache: CacheRepo,
}

/// Asks the Hub for the revision's files. If that fails, those of an earlier run will do.
pub(super) fn locate(address: &Address<'_>) -> Result<Location> {
    let cache = cache()?;
    let root = match Snapshot::list(address, &cache) {
        Ok(snapshot) => {
            let root = snapshot.root.clone();
            Location::in_tree(snapshot, root)
        }
        Err(why) => cached(address, &cache).ok_or_else(|| {
            let name = &address.repository;
            Error::invalid(format!(
                "{name} is not a file or folder, and cannot be downloaded: {why}"
            ))
        })?,
    };
    match address.inside {
        "" => Ok(root),
        inside => root
            .find(&[inside])
            .ok_or_else(|| Error::invalid(format!("{root} has no {inside}"))),
    }
}

/// The cache that the Python client uses too.
fn cache() -> Result<Cache> {
    let variable = |name| {
        let value = env::var_os(name)?;
        (!value.is_empty()).then(|| PathBuf::from(value))
    };
    let folder = variable("HF_HUB_CACHE")
        .or_else(|| Some(variable("HF_HOME")?.join("hub")))
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("huggingface/hub")))
        .or_else(|| Some(variable("HOME")?.join(".cache/huggingface/hub")));
    let folder = folder.ok_or_else(|| Error::invalid("set HF_HOME to a folder for downloads"))?;
    Ok(Cache::new(folder))
}

fn at_revision(address: &Address<'_>, revision: &str) -> Repo {
    let name = address.repository.clone();
    Repo::with_revision(name, RepoType::Model, revision.to_owned())
}

fn cached(address: &Address<'_>, cache: &Cache) -> Option<Location> {
    let repository = at_revision(address, address.revision);
    let folder = cache.path().join(repository.folder_name());
    let commit = fs::read_to_string(folder.join("refs").join(address.revision));
    let commit = commit.as_deref().unwrap_or(address.revision);
    let snapshot = folder.join("snapshots").join(commit);
    snapshot.is_dir().then(|| Location::on_disk(&snapshot))
}

impl Snapshot {
    fn list(address: &Address<'_>, cache: &Cache) -> Result<Self, String> {
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default();
        if matches!(&*offline.to_lowercase(), "1" | "on" | "yes" | "true") {
            return Err("HF_HUB_OFFLINE is set".into());
        }
        let mut builder = ApiBuilder::from_cache(cache.clone()).with_retries(RETRIES);
        if let Ok(endpoint) = env::var("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        if let Ok(token) = env::var("HF_TOKEN") {
            builder = builder.with_token(Some(token));
        }
        let api = builder.build().map_err(|why| why.to_string())?;
        let named = at_revision(address, address.revision);
        let info = api.repo(named.clone()).info().map_err(|why| {
            let hint = match &why {
                ApiError::RequestError(cause) if matches!(**cause, ureq::Error::StatusCode(_)) => {
                    "check the name; a private repository needs HF_TOKEN"
                }
                _ => "files that `hf download` has fetched will do instead",
            };
            format!("{} ({hint})", excerpt(why, 160))
        })?;
        if !info.sha.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err("the server named no commit".into());
        }
        let root = PathBuf::from(&address.repository);
        let names = info.siblings.iter().map(|file| Path::new(&file.rfilename));
        let is_plain = |name: &&Path| {
            name.components()
                .all(|part| matches!(part, Component::Normal(_)))
        };
        Ok(Self {
            files: names.filter(is_plain).map(|name| root.join(name)).collect(),
            remote: api.repo(at_revision(address, &info.sha)),
            cache: cache.repo(named),
            commit: info.sha,
            root,
        })
    }
}

impl Tree for Snapshot {
    fn paths(&self) -> Vec<&Path> {
        self.files.iter().map(PathBuf::as_path).collect()
    }

    fn open(&self, path: &Path) -> Result<Blob> {
        refuse_by_name(path)?;
        let name = path.strip_prefix(&self.root).unwrap_or(path);
        let local = self.cache.pointer_path(&self.commit).join(name);
        if !local.exists() {
            let failed = |why| {
                let why = format!("{}; run again to resume the download", excerpt(why, 160));
                Error::io(path.display(), io::Error::other(why))
            };
            self.remote
                .download(&name.to_string_lossy())
                .map_err(failed)?;
            let recorded = self.cache.create_ref(&self.commit);
            recorded.map_err(|cause| Error::io(local.display(), cause))?;
        }
        Blob::open(&local)
    }
}
