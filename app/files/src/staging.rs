//! Files that appear whole or not at all.

use std::{
    fs::{self, File, Permissions},
    io::{self, Seek, SeekFrom, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::{Builder, TempPath};

use crate::refuse;

/// Where `path` really is, with its folder made. A link is followed rather than replaced.
pub fn resolve(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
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

/// A file that takes its name only when it is committed. Until then it has none, so that even a
/// killed process leaves nothing.
pub struct StagedFile {
    file: File,
    /// A temporary name, which dropping removes. See [`create_large`](Self::create_large).
    name: Option<TempPath>,
    folder: PathBuf,
    target: PathBuf,
}

fn temporary_names() -> Builder<'static, 'static> {
    let mut names = Builder::new();
    names
        .prefix(".heterovdiff-")
        .permissions(Permissions::from_mode(0o666));
    names
}

impl StagedFile {
    /// Starts the file `path`, and makes its folder. Where a file with no name cannot be given one,
    /// as on Android, FAT and NFS, committing copies it.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::start(path, false)
    }

    /// The same for a file too large to copy, which on those systems has a hidden name instead.
    pub fn create_large(path: &Path) -> io::Result<Self> {
        Self::start(path, true)
    }

    fn start(path: &Path, is_large: bool) -> io::Result<Self> {
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return refuse("name a file, not a folder");
        }
        let (folder, target) = resolve(path)?;
        if target.exists() && !target.is_file() {
            return refuse("it exists and is not a file");
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, name) = match rustix::fs::open(&folder, flags, Mode::from_raw_mode(0o666)) {
            // Android makes such a file, but refuses to link it.
            Ok(fd) if !(is_large && cfg!(target_os = "android")) => (fd.into(), None),
            _ if !is_large => (tempfile::tempfile_in(&folder)?, None),
            _ => {
                let (file, name) = temporary_names().tempfile_in(&folder)?.into_parts();
                (file, Some(name))
            }
        };
        Ok(Self {
            file,
            name,
            folder,
            target,
        })
    }

    /// Replaces `path` by `bytes`.
    pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = Self::create(path)?;
        file.write_all(bytes)?;
        file.commit()
    }

    /// The file so far, which can also be read.
    pub fn as_file(&self) -> &File {
        &self.file
    }

    /// Puts the file under its name, in place of what was there.
    pub fn commit(mut self) -> io::Result<()> {
        // A full disk may only show now, and must not cost the file being replaced.
        self.file.sync_all()?;
        if let Some(name) = self.name {
            return Ok(name.persist(&self.target)?);
        }
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |name: &Path| {
            rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)
                .map_err(io::Error::from)
        };
        if link(&self.target).is_ok() {
            return Ok(());
        }
        // Only a rename can replace a file, and that needs a name to start from.
        let name = match temporary_names().make_in(&self.folder, link) {
            Ok(linked) => linked.into_temp_path(),
            Err(_) => {
                let mut copy = temporary_names().tempfile_in(&self.folder)?;
                self.file.rewind()?;
                io::copy(&mut self.file, copy.as_file_mut())?;
                copy.as_file().sync_all()?;
                copy.into_temp_path()
            }
        };
        Ok(name.persist(&self.target)?)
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
    fn a_file_that_cannot_be_linked_is_copied_unless_it_has_a_name() {
        for has_name in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("file");
            let mut staged = StagedFile::create(&path).unwrap();
            (staged.file, staged.name) = if has_name {
                let (file, name) = temporary_names().tempfile_in(&folder).unwrap().into_parts();
                (file, Some(name))
            } else {
                let memfd = rustix::fs::memfd_create("elsewhere", rustix::fs::MemfdFlags::CLOEXEC);
                (memfd.unwrap().into(), None)
            };
            staged.write_all(b"whole").unwrap();
            staged.commit().unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"whole");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
    }
}
