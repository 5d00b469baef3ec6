//! Brings one file into the cache: resumed after each break, and checked before it is admitted.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use heterovdiff_files::open_to_append;
use indicatif::ProgressBar;

use super::console::progress_bar;
use super::http::{Hub, Want, broken, extent, tag};
use super::retry::{Failure, Kind, Retries};
use super::settings;
use super::verifier::Verifier;

/// The first may only have finished an earlier run's damaged bytes.
const WHOLE_TRIES: usize = 2;

pub(super) struct Download<'a> {
    pub(super) hub: &'a Hub,
    pub(super) route: &'a str,
    pub(super) name: &'a str,
    pub(super) size: u64,
    /// Where there is no hash, the ETag that every answer must have.
    pub(super) tag: Option<&'a str>,
    pub(super) partial: PathBuf,
    pub(super) blob: PathBuf,
}

impl Download<'_> {
    /// For a file with no hash. The caller holds the blob's lock.
    pub(super) fn run_unhashed(&self) -> Result<(), Failure> {
        let disk = |cause| unwritable(&self.partial, cause);
        let file = self.open_partial().map_err(disk)?;
        if file.metadata().map_err(disk)?.len() > self.size {
            file.set_len(0).map_err(disk)?;
        }
        self.complete(&file, &self.partial)?;
        file.sync_all().map_err(disk)?;
        fs::rename(&self.partial, &self.blob).map_err(disk)
    }

    /// The caller holds the blob's lock.
    pub(super) fn run(&self, verifier: &Verifier<'_>) -> Result<(), Failure> {
        let (partial, blob) = (&self.partial, &self.blob);
        let disk = |cause| unwritable(partial, cause);
        if !partial.exists() {
            // The first release's name for it.
            _ = fs::rename(blob.with_extension("part"), partial);
        }
        for _ in 0..WHOLE_TRIES {
            let file = self.open_partial().map_err(disk)?;
            self.complete(&file, partial)?;
            if verifier.admit(&file, partial, blob).map_err(disk)? {
                return Ok(());
            }
            fs::remove_file(partial).map_err(disk)?;
        }
        Err(Kind::Lasting.because(
            "what arrives does not have the hash that the Hub lists: check any proxy or mirror",
        ))
    }

    /// Starts afresh if another user left it. The lock shows that they have stopped.
    fn open_partial(&self) -> io::Result<File> {
        open_to_append(&self.partial).or_else(|why| {
            if why.kind() == io::ErrorKind::PermissionDenied
                && fs::remove_file(&self.partial).is_ok()
            {
                return open_to_append(&self.partial);
            }
            Err(why)
        })
    }

    fn complete(&self, file: &File, path: &Path) -> Result<(), Failure> {
        let timeout = settings::download_timeout();
        let mut retries = Retries::for_file(timeout);
        let metadata = file.metadata().map_err(|cause| unwritable(path, cause))?;
        let mut len = metadata.len();
        let bar = progress_bar("downloading", self.name, self.size).with_position(len);
        bar.reset_eta();
        while len < self.size {
            let before = len;
            let result = self.append(file, path, &mut len, timeout, &bar);
            if len > before {
                retries.note_progress();
            }
            result.or_else(|failure| retries.pause_after(failure))?;
        }
        bar.finish();
        Ok(())
    }

    /// One request for the rest of a file, of which `len` bytes are there.
    fn append(
        &self,
        mut file: &File,
        path: &Path,
        len: &mut u64,
        timeout: Duration,
        bar: &ProgressBar,
    ) -> Result<(), Failure> {
        let size = self.size;
        let response = self.hub.ask(self.route, Want::File(*len), timeout)?;
        let fits = |&(start, total): &(u64, Option<u64>)| {
            start <= *len && total.is_none_or(|total| total == size)
        };
        let (start, _) = extent(&response).filter(fits).ok_or_else(|| {
            Kind::Passing.because(format!(
                "the answer is not the file of {size} bytes that the Hub lists: check whether the \
                 network wants a login"
            ))
        })?;
        if self.tag.is_some() && self.tag != tag(&response) {
            return Err(Kind::Passing.because("the file's ETag has changed on the server"));
        }
        let lost = |why: io::Error| broken(why.into(), "the server");
        let mut body = response.into_body().into_reader().take(size - start);
        // A server that ignores the range sends what we have.
        io::copy(&mut (&mut body).take(*len - start), &mut io::sink()).map_err(lost)?;
        let mut buffer = vec![0; 128 << 10];
        while *len < size {
            let arrived = body.read(&mut buffer).map_err(lost)?;
            if arrived == 0 {
                return Err(lost(io::ErrorKind::UnexpectedEof.into()));
            }
            let written = file.write_all(&buffer[..arrived]);
            written.map_err(|cause| unwritable(path, cause))?;
            *len += arrived as u64;
            bar.set_position(*len);
        }
        Ok(())
    }
}

fn unwritable(path: &Path, cause: io::Error) -> Failure {
    Kind::Lasting.because(format!("{}: {cause}", path.display()))
}
