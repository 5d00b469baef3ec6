//! Sets of files that appear whole or not at all.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::{
    claim::{holds_claim, is_claimed, take_turn},
    partial::{Partial, is_hidden_work, sweep, sweep_once, uninterrupted},
    place::{check_replaceable, inherit, resolve},
    refuse,
};

/// Files that gather in a hidden folder, and then replace the older set in a folder.
pub struct StagedFolder {
    staging: Partial,
    folder: PathBuf,
    target: PathBuf,
    is_part: fn(&OsStr) -> bool,
    /// Of a file in the older set.
    old_part: Option<Metadata>,
}

/// The sorted names of the set in `folder`, and the other names.
fn list(folder: &Path, is_part: fn(&OsStr) -> bool) -> io::Result<[Vec<OsString>; 2]> {
    let [mut parts, mut others] = [Vec::new(), Vec::new()];
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok([parts, others]),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        match entry.file_name() {
            name if is_part(&name) && !entry.path().is_dir() => parts.push(name),
            name => others.push(name),
        }
    }
    parts.sort();
    Ok([parts, others])
}

impl StagedFolder {
    /// Starts a set in the folder `path`. `is_part` knows the names of its files.
    ///
    /// A folder with other files is the user's, and is refused. What this process has claimed does
    /// not count, and once it has claimed the folder itself, nothing does.
    pub fn create(path: &Path, is_part: fn(&OsStr) -> bool) -> io::Result<Self> {
        let (folder, target) = resolve(path)?;
        let _turn = take_turn(&folder, &target)?;
        sweep_once(&folder);
        sweep(&target);
        let [parts, others] = list(&target, is_part)?;
        let may_stay = |name: &OsString| {
            is_hidden_work(name) || name == "lost+found" || holds_claim(&target.join(name))
        };
        if !is_claimed(&target) && !others.iter().all(may_stay) {
            return refuse(
                "the folder holds other files; name a new one, or a file such as NAME.mp4",
            );
        }
        for name in &parts {
            check_replaceable(&target.join(name))?;
        }
        // Only its inside is sure to be writable, and on its own file system.
        let staging = Partial::folder(if target.exists() { &target } else { &folder })?;
        Ok(Self {
            old_part: (parts.first()).and_then(|name| target.join(name).metadata().ok()),
            staging,
            folder,
            target,
            is_part,
        })
    }

    /// Adds a file to the set.
    pub fn add(&self, name: &str, mut contents: impl Read) -> io::Result<()> {
        let mut file = {
            let _guard = uninterrupted();
            File::create(self.staging.contents().join(name))?
        };
        inherit(&file, self.old_part.as_ref());
        io::copy(&mut contents, &mut file)?;
        file.sync_all()
    }

    /// Puts the set in place of the older one. Other files in the folder stay.
    pub fn commit(mut self) -> io::Result<()> {
        let _turn = take_turn(&self.folder, &self.target)?;
        if !self.target.exists() {
            let _guard = uninterrupted();
            return fs::rename(self.staging.contents(), &self.target);
        }
        let [old, others] = list(&self.target, self.is_part)?;
        let is_alone = (others.iter()).all(|name| self.target.join(name) == self.staging.path());
        // The shell that started this would be left in a folder that is gone.
        let is_current = env::current_dir().is_ok_and(|current| current == self.target);
        if is_alone && !is_current && self.exchange().is_ok() {
            return Ok(());
        }
        let contents = self.staging.contents();
        let [new, _] = list(&contents, self.is_part)?;
        let _guard = uninterrupted();
        // The first file goes first and comes last, so a set that SIGKILL cuts short lacks it.
        for name in old {
            fs::remove_file(self.target.join(name))?;
        }
        let mut new = new.iter().rev();
        new.try_for_each(|name| fs::rename(contents.join(name), self.target.join(name)))
    }

    /// Replaces the whole folder in one step. It fails for a mount point, and on NFS and FAT.
    fn exchange(&mut self) -> io::Result<()> {
        self.staging.move_to(&self.folder)?;
        let (contents, target) = (self.staging.contents(), &self.target);
        inherit(&File::open(&contents)?, Some(&target.metadata()?));
        let _guard = uninterrupted();
        renameat_with(CWD, &contents, CWD, target, RenameFlags::EXCHANGE)?;
        // The old folder is about to be removed, and something may just have been put in it.
        let [_, others] = list(&contents, self.is_part).unwrap_or_default();
        for name in others {
            let _ = fs::rename(contents.join(&name), target.join(&name));
        }
        Ok(())
    }
}
