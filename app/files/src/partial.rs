//! Unfinished work that must have a name, and how that name goes away.
//!
//! Dropping removes it, and [`discard_partials`] does for a process that is about to end. Its
//! maker holds a lock on it, so [`sweep`] can tell what a killed process left from a live one's.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io::{self, ErrorKind},
    mem,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use rustix::{
    fs::{FlockOperation, flock},
    io::Errno,
};

use crate::{locked, open_regular};

const PREFIX: &str = ".heterovdiff-";
const SUFFIX: &str = ".partial";
/// A partial folder holds these two. NFS shares only the locks of files between machines.
const LOCK: &str = "lock";
const CONTENTS: &str = "contents";

static LIVE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// Removes this process's unfinished files. The caller then ends it: other threads that write wait
/// for ever.
pub fn discard_partials() {
    let live = locked(&LIVE);
    live.iter().for_each(|path| remove(path, None));
    mem::forget(live);
}

/// Keeps [`discard_partials`] waiting. No [`Partial`] may be made, moved or dropped meanwhile.
pub(crate) fn uninterrupted() -> MutexGuard<'static, impl Sized> {
    locked(&LIVE)
}

/// A hidden file or folder.
pub(crate) struct Partial {
    path: PathBuf,
    lock: Option<File>,
}

impl Partial {
    /// A file in `folder`, which `create` makes under the name that it is given.
    pub(crate) fn file(
        folder: &Path,
        create: impl Fn(&Path) -> io::Result<File>,
    ) -> io::Result<(Self, File)> {
        let partial = Self::new(folder, create)?;
        let file = partial.lock.as_ref().expect("it is new").try_clone()?;
        Ok((partial, file))
    }

    /// A folder in `folder`, whose files go in [`contents`](Self::contents).
    pub(crate) fn folder(folder: &Path) -> io::Result<Self> {
        let partial = Self::new(folder, |path| {
            fs::create_dir(path)?;
            File::create_new(path.join(LOCK)).map_err(|error| match fs::remove_dir(path) {
                Err(gone) if gone.kind() == ErrorKind::NotFound => ErrorKind::AlreadyExists.into(),
                _ => error,
            })
        })?;
        let made = {
            let _guard = uninterrupted();
            fs::create_dir(partial.contents())
        };
        made.map(|()| partial)
    }

    fn new(folder: &Path, create: impl Fn(&Path) -> io::Result<File>) -> io::Result<Self> {
        let mut live = locked(&LIVE);
        let mut names = tempfile::Builder::new();
        names.prefix(PREFIX).suffix(SUFFIX).disable_cleanup(true);
        let made = names.make_in(folder, |path| {
            let lock = create(path)?;
            let is_taken =
                flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
            // A sweep came before the lock. This error has another name tried.
            if is_taken || !lock_of(path).exists() {
                return Err(ErrorKind::AlreadyExists.into());
            }
            Ok(lock)
        })?;
        let (lock, path) = made.into_parts();
        live.insert(path.to_path_buf());
        Ok(Self {
            path: path.to_path_buf(),
            lock: Some(lock),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn contents(&self) -> PathBuf {
        self.path.join(CONTENTS)
    }

    pub(crate) fn move_to(&mut self, folder: &Path) -> io::Result<()> {
        let mut live = locked(&LIVE);
        let moved = folder.join(self.path.file_name().unwrap_or_default());
        fs::rename(&self.path, &moved)?;
        live.remove(&mem::replace(&mut self.path, moved.clone()));
        live.insert(moved);
        Ok(())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let mut live = locked(&LIVE);
        remove(&self.path, self.lock.take());
        live.remove(&self.path);
    }
}

/// A hidden folder for work that is not kept. It goes as any partial does.
pub struct ScratchFolder(Partial);

impl ScratchFolder {
    /// Makes one in `parent`, and clears what killed processes left there.
    pub fn create(parent: &Path) -> io::Result<Self> {
        sweep(parent);
        Partial::folder(parent).map(Self)
    }

    /// Where the files go.
    pub fn path(&self) -> PathBuf {
        self.0.contents()
    }
}

fn lock_of(path: &Path) -> PathBuf {
    match path.is_dir() {
        true => path.join(LOCK),
        false => path.into(),
    }
}

/// In this order a folder without its lock is always empty.
fn remove(path: &Path, lock: Option<File>) {
    let _ = fs::remove_dir_all(path.join(CONTENTS));
    let _ = fs::remove_file(lock_of(path));
    // NFS keeps an open file in its folder.
    drop(lock);
    let _ = fs::remove_dir(path);
}

/// Whether a name is hidden work of this or an earlier release.
pub(crate) fn is_hidden_work(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// Removes what killed processes left in `folder`.
pub(crate) fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name(), entry.path());
        let is_partial =
            is_hidden_work(&name) && name.as_encoded_bytes().ends_with(SUFFIX.as_bytes());
        if !is_partial || path.is_symlink() {
            continue;
        }
        match open_regular(&lock_of(&path)) {
            Ok(lock) if flock(&lock, FlockOperation::NonBlockingLockShared).is_ok() => {
                remove(&path, Some(lock));
            }
            Ok(_) => {}
            Err(_) => drop(fs::remove_dir(&path)),
        }
    }
}

/// Like [`sweep`], but a stream of videos does not list its folder again for each.
pub(crate) fn sweep_once(folder: &Path) {
    const REMEMBERED: usize = 64;
    static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut swept = locked(&SWEPT);
    if !swept.contains(folder) {
        sweep(folder);
        if swept.len() == REMEMBERED {
            swept.clear();
        }
        swept.insert(folder.into());
    }
}
