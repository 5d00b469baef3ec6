//! Files that appear whole or not at all.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use crate::{Error, Result};

/// Written under a temporary name, which dropping removes and [`Output::finish`] renames.
pub(crate) struct Output {
    file: NamedTempFile,
    path: PathBuf,
}

impl Output {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            let path = path.display();
            return Err(Error::invalid(format!(
                "{path} exists and is not a regular file"
            )));
        }
        // Write through a link instead of replacing it.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().filter(|folder| *folder != Path::new(""));
        let folder = folder.unwrap_or(Path::new("."));
        if !folder.is_dir() {
            let (path, folder) = (path.display(), folder.display());
            return Err(Error::invalid(format!(
                "{path}: there is no folder {folder}"
            )));
        }
        let file = tempfile::Builder::new()
            .prefix("heterovdiff-")
            .suffix(".partial")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)
            .map_err(|cause| Error::io(path.display(), cause.kind().into()))?;
        Ok(Self { file, path: target })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.file.as_file_mut().write_all(bytes);
        self.named(written)
    }

    pub(crate) fn overwrite_start(&mut self, bytes: &[u8]) -> Result<()> {
        self.named(self.file.as_file().write_all_at(bytes, 0))
    }

    pub(crate) fn finish(self) -> Result<()> {
        // A full disk may only show now, and must not cost the file being replaced.
        self.named(self.file.as_file().sync_all())?;
        let renamed = self.file.persist(&self.path).map(drop);
        renamed.map_err(|failure| Error::io(self.path.display(), failure.error))
    }

    fn named(&self, result: io::Result<()>) -> Result<()> {
        result.map_err(|cause| Error::io(self.path.display(), cause))
    }
}

/// The start of a safetensors file whose F32 tensors then follow in this order.
pub(crate) fn tensor_header(tensors: &[(String, Vec<usize>)]) -> Vec<u8> {
    let mut end = 0;
    let entries = tensors.iter().map(|(name, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<f32>();
        let info = TensorInfo {
            dtype: Dtype::F32,
            shape: shape.clone(),
            data_offsets: (start, end),
        };
        (name.clone(), info)
    });
    let metadata = Metadata::new(None, entries.collect()).expect("the offsets are consecutive");
    let mut json = serde_json::to_vec(&metadata).expect("names and numbers are valid JSON");
    json.resize(json.len().next_multiple_of(8), b' ');
    [&(json.len() as u64).to_le_bytes(), &json[..]].concat()
}
