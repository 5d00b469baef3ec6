//! Files that appear whole or not at all.

use std::{
    fs::{self, File, Permissions},
    io::{self, Seek, SeekFrom, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::{Result, refuse, writing};

/// Replaces `path` by `bytes` in one step, creating its folder if need be.
///
/// # Errors
/// If it cannot be written. What was there is then untouched.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    writing(path, || StagedFile::write_whole(path, bytes))
}

/// Finds out now, before long work, whether a file can be put at `path`. Creates its folder.
///
/// # Errors
/// If it cannot.
pub fn check_writable(path: &Path) -> Result<()> {
    writing(path, || StagedFile::create(path).map(drop))
}

/// Where `path` really is, with its folder made. A link is followed rather than replaced.
pub(crate) fn resolve(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let (Some(folder), Some(name)) = (target.parent(), target.file_name()) else {
        return refuse("that is not a name for an output");
    };
    fs::create_dir_all(folder)?;
    match fs::symlink_metadata(&target) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok((folder.into(), folder.join(name))),
    }
}

/// A file with no name until it is committed, so that even a killed process leaves nothing.
pub(crate) struct StagedFile {
    file: File,
    folder: PathBuf,
    target: PathBuf,
}

impl StagedFile {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return refuse("name a file, not a folder");
        }
        let (folder, target) = resolve(path)?;
        if target.exists() && !target.is_file() {
            return refuse("it exists and is not a file");
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = match rustix::fs::open(&folder, flags, Mode::from_raw_mode(0o666)) {
            Ok(fd) => fd.into(),
            Err(_) => tempfile::tempfile_in(&folder)?,
        };
        Ok(Self {
            file,
            folder,
            target,
        })
    }

    pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = Self::create(path)?;
        file.write_all(bytes)?;
        file.commit()
    }

    pub(crate) fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        let mut names = tempfile::Builder::new();
        names.prefix(".heterovdiff-");
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |name: &Path| {
            rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)
                .map_err(io::Error::from)
        };
        if link(&self.target).is_ok() {
            return Ok(());
        }
        let named = match names.make_in(&self.folder, link) {
            Ok(linked) => linked.into_temp_path(),
            // Android and FAT allow no hard links.
            Err(_) => {
                names.permissions(Permissions::from_mode(0o666));
                let mut copy = names.tempfile_in(&self.folder)?;
                self.file.rewind()?;
                io::copy(&mut self.file, copy.as_file_mut())?;
                copy.as_file().sync_all()?;
                copy.into_temp_path()
            }
        };
        Ok(named.persist(&self.target)?)
    }
}

impl Write for StagedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for StagedFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_be_linked_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let mut staged = StagedFile::create(&path).unwrap();
        let memfd = rustix::fs::memfd_create("elsewhere", rustix::fs::MemfdFlags::CLOEXEC);
        staged.file = memfd.unwrap().into();
        staged.write_all(b"whole").unwrap();
        staged.commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"whole");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
