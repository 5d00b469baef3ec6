//! One repository's part of the cache, laid out and locked as the Python client does it.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH                 contents; with no hash, named by the ETag
//!                    /snapshots/COMMIT/PATH      a link to them
//!                    /trees/COMMIT.json          the commit's listing
//!                    /refs/REVISION              the commit that a branch or tag last named
//! .locks/models--OWNER--NAME/HASH.lock           held by whoever writes that blob
//! ```

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use heterovdiff_files::{StagedFile, open_to_append, read_regular};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, retry_on_intr};
use serde::{Deserialize, Serialize};

use super::console::notice;
use super::hash::Hash;
use super::listing::{Files, Listing};
use crate::{Error, Result};

const TREE_FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Deserialize, Serialize)]
struct SavedTree {
    format_version: u32,
    files: Files,
}

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        }
    }

    pub(super) fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub(super) fn blob(&self, blob: &str) -> PathBuf {
        self.blobs().join(blob)
    }

    /// Python prunes files that end so. The name is not the one that its older releases resume,
    /// since they would not check our bytes.
    pub(super) fn partial(&self, blob: &str) -> PathBuf {
        self.blob(blob).with_extension("heterovdiff.incomplete")
    }

    pub(super) fn snapshot(&self, commit: &Hash) -> PathBuf {
        self.folder.join(format!("snapshots/{commit}"))
    }

    /// Python trusts its file for ever, so a listing that lacks a hash goes beside it.
    fn tree(&self, commit: &Hash, is_whole: bool) -> PathBuf {
        let ending = if is_whole { "json" } else { "heterovdiff.json" };
        self.folder.join(format!("trees/{commit}.{ending}"))
    }

    fn commit(&self, revision: &str) -> Option<Hash> {
        let named = read_regular(&self.folder.join("refs").join(revision), MAX_FILE_BYTES);
        let named = named.ok().and_then(|bytes| String::from_utf8(bytes).ok());
        Hash::parse(named.as_deref().unwrap_or(revision).trim())
    }

    /// What an earlier run learnt of a revision. A saved listing also names the files that were
    /// never fetched, so that half a checkpoint is not taken for one with no config.
    pub(super) fn listing(&self, revision: &str) -> Option<Listing> {
        let commit = self.commit(revision)?;
        let mut files = Files::new();
        add_names(&self.snapshot(&commit), "", &mut files).ok()?;
        for is_whole in [false, true] {
            files.extend(saved_files(&self.tree(&commit, is_whole)).unwrap_or_default());
        }
        Some(Listing {
            commit,
            files,
            lost_hashes: false,
        })
    }

    /// Of the commits that have a file, the one that has most others.
    pub(super) fn commit_with(&self, name: &str) -> Option<Hash> {
        let snapshots = fs::read_dir(self.folder.join("snapshots")).ok()?.flatten();
        let commits = snapshots.filter_map(|entry| Hash::parse(entry.file_name().to_str()?));
        let commits = commits.filter(|commit| self.snapshot(commit).join(name).exists());
        commits.max_by_key(|commit| {
            let mut files = Files::new();
            _ = add_names(&self.snapshot(commit), "", &mut files);
            files.len()
        })
    }

    /// Writes only what has changed.
    pub(super) fn save(&self, revision: &str, listing: &Listing) -> io::Result<()> {
        let Listing { commit, files, .. } = listing;
        fs::create_dir_all(self.snapshot(commit))?;
        let path = self.tree(commit, files.values().all(Option::is_some));
        if saved_files(&path).as_ref() != Some(files) {
            let tree = SavedTree {
                format_version: TREE_FORMAT,
                files: files.clone(),
            };
            StagedFile::write_whole(&path, &serde_json::to_vec(&tree)?)?;
        }
        if self.commit(revision).as_ref() != Some(commit) {
            let path = self.folder.join("refs").join(revision);
            StagedFile::write_whole(&path, commit.to_string().as_bytes())?;
        }
        Ok(())
    }

    /// Points a file of a snapshot at its blob.
    pub(super) fn link(&self, commit: &Hash, name: &str, blob: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(name);
        let ascent = "../".repeat(name.split('/').count() + 1);
        let target = PathBuf::from(format!("{ascent}blobs/{blob}"));
        let is_linked = || fs::read_link(&link).is_ok_and(|found| found == target);
        if is_linked() {
            return Ok(());
        }
        fs::create_dir_all(link.parent().unwrap_or(&link))?;
        _ = fs::remove_file(&link);
        symlink(&target, &link).or_else(|why| if is_linked() { Ok(()) } else { Err(why) })
    }

    /// Whether any link but `own`, in any snapshot, names a blob.
    pub(super) fn is_taken(&self, blob: &str, own: &Path) -> bool {
        let (snapshots, mut files) = (self.folder.join("snapshots"), Files::new());
        let is_unread = add_names(&snapshots, "", &mut files).is_err() && snapshots.exists();
        let names_it = |link: &Path| fs::read_link(link).is_ok_and(|to| to.ends_with(blob));
        let mut links = files.keys().map(|name| snapshots.join(name));
        is_unread || links.any(|link| link != own && names_it(&link))
    }

    /// Waits for any other writer of a blob. Dropping the file lets the next one in.
    pub(super) fn lock(&self, blob: &str, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{blob}.lock"));
        let lock = || loop {
            fs::create_dir_all(&self.locks)?;
            let file = open_to_append(&path)?;
            // For a cache that a group shares.
            _ = file.set_permissions(Permissions::from_mode(0o664));
            match flock(&file, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) => {
                    notice(format!("waiting for another program to download {name}"));
                    retry_on_intr(|| flock(&file, FlockOperation::LockExclusive))?;
                }
                other => other?,
            }
            // Some releases of Python's `filelock` delete the file as they let go.
            let held = file.metadata()?.ino();
            if path.metadata().is_ok_and(|found| found.ino() == held) {
                return Ok(file);
            }
        };
        lock().map_err(|cause| Error::io(path.display(), cause))
    }
}

/// The hash in the name of the blob that a snapshot's file links to.
pub(super) fn linked_hash(link: &Path) -> Option<Hash> {
    Hash::parse(fs::read_link(link).ok()?.file_name()?.to_str()?)
}

fn saved_files(path: &Path) -> Option<Files> {
    let tree: SavedTree = serde_json::from_slice(&read_regular(path, MAX_FILE_BYTES).ok()?).ok()?;
    (tree.format_version == TREE_FORMAT).then_some(tree.files)
}

fn add_names(folder: &Path, prefix: &str, files: &mut Files) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        // The system's limit on links in a path ends any cycle.
        if entry.path().is_dir() {
            add_names(&entry.path(), &format!("{name}/"), files)?;
        } else {
            files.insert(name, None);
        }
    }
    Ok(())
}
