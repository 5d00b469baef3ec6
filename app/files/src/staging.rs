//! Files that appear whole or not at all.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::{
    partial::{Partial, sweep_once, uninterrupted},
    place::{check_replaceable, inherit, is_mount_point, resolve},
    refuse,
};

/// A file that takes its name only when it is committed. Until then it has none, so that even a
/// killed process leaves nothing.
pub struct StagedFile {
    file: File,
    /// A temporary name, which dropping removes. See [`create_large`](Self::create_large).
    name: Option<Partial>,
    folder: PathBuf,
    target: PathBuf,
}

fn hidden_file(folder: &Path) -> io::Result<(Partial, File)> {
    Partial::file(folder, |name| File::create_new(name))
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
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return refuse("it exists and is not a file");
        }
        let (folder, target) = resolve(path)?;
        if is_mount_point(&target) {
            return refuse("a mounted file cannot be replaced; mount its folder instead");
        }
        check_replaceable(&target)?;
        sweep_once(&folder);
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (name, file) = match rustix::fs::open(&folder, flags, Mode::from_raw_mode(0o666)) {
            // Android makes such a file, but refuses to link it.
            Ok(fd) if !(is_large && cfg!(target_os = "android")) => (None, fd.into()),
            _ => hidden_file(&folder).map(|(name, file)| (is_large.then_some(name), file))?,
        };
        inherit(&file, old.as_ref());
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

    /// Puts the file under its name, in place of what was there and with its permissions.
    pub fn commit(mut self) -> io::Result<()> {
        // A full disk may only show now, and must not cost the file being replaced.
        self.file.sync_all()?;
        let name = match self.name.take() {
            Some(name) => name,
            None if self.link(&self.target).is_ok() => return Ok(()),
            // Only a rename can replace a file, and that needs a name to start from.
            None => self.hidden_link().or_else(|_| self.hidden_copy())?,
        };
        let _guard = uninterrupted();
        fs::rename(name.path(), &self.target)
    }

    fn link(&self, name: &Path) -> io::Result<()> {
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        Ok(rustix::fs::linkat(
            CWD,
            unnamed,
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }

    fn hidden_link(&self) -> io::Result<Partial> {
        let linked = Partial::file(&self.folder, |name| {
            let file = self.file.try_clone()?;
            self.link(name).map(|()| file)
        });
        Ok(linked?.0)
    }

    fn hidden_copy(&mut self) -> io::Result<Partial> {
        let (name, mut copy) = hidden_file(&self.folder)?;
        inherit(&copy, self.target.metadata().ok().as_ref());
        self.file.rewind()?;
        io::copy(&mut self.file, &mut copy)?;
        copy.sync_all().map(|()| name)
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
                let (name, file) = hidden_file(folder.path()).unwrap();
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
