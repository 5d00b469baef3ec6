//! A file being written, whose errors name it.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use heterovdiff_files::StagedFile;

use crate::{Error, Result};

/// It appears under its name, whole, at [`Output::finish`].
pub(crate) struct Output {
    file: StagedFile,
    path: PathBuf,
}

impl Output {
    /// Unlike a video, it is refused if its folder is missing.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let name = path.display();
        if path.exists() && !path.is_file() {
            bail!("{name} exists and is not a regular file");
        }
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        if let Some(folder) = folder.filter(|folder| !folder.is_dir()).map(Path::display) {
            bail!("{name}: there is no folder {folder}");
        }
        let file = named(path, StagedFile::create_large(path))?;
        Ok(Self {
            file,
            path: path.into(),
        })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        named(&self.path, self.file.write_all(bytes))
    }

    /// Makes the next write replace the first bytes.
    pub(crate) fn rewind(&mut self) -> Result<()> {
        named(&self.path, self.file.rewind())
    }

    pub(crate) fn finish(self) -> Result<()> {
        named(&self.path, self.file.commit())
    }
}

fn named<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    result.map_err(|cause| Error::io(path.display(), cause))
}
