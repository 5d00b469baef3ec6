//! Brings one file into the cache: resumed after each break, and checked before it is admitted.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::ProgressBar;

use super::cache::Cache;
use super::console::progress_bar;
use super::http::{Hub, Response, Want, broken, header};
use super::listing::Entry;
use super::retry::{Failure, Kind, Retries};
use super::settings;
use super::verifier::Verifier;

/// The first may only have finished an earlier run's damaged bytes.
const WHOLE_TRIES: usize = 2;

pub(super) struct Download<'a> {
    pub(super) hub: &'a Hub,
    pub(super) route: &'a str,
    pub(super) name: &'a str,
    pub(super) entry: &'a Entry,
}

impl Download<'_> {
    /// The caller holds the blob's lock.
    pub(super) fn run(&self, cache: &Cache, verifier: &Verifier<'_>) -> Result<(), Failure> {
        let hash = self.entry.hash();
        let (partial, blob) = (cache.partial(hash), cache.blob(hash));
        let disk = |cause| unwritable(&partial, cause);
        if !partial.exists() {
            // The first release's name for it.
            _ = fs::rename(blob.with_extension("part"), &partial);
        }
        for _ in 0..WHOLE_TRIES {
            let file = heterovdiff_files::open_to_append(&partial).map_err(disk)?;
            self.complete(&file, &partial)?;
            if verifier.admit(&file, &partial, &blob).map_err(disk)? {
                return Ok(());
            }
            fs::remove_file(&partial).map_err(disk)?;
        }
        Err(Kind::Lasting.because(
            "what arrives does not have the hash that the Hub lists: check any proxy or mirror",
        ))
    }

    fn complete(&self, file: &File, path: &Path) -> Result<(), Failure> {
        let timeout = settings::download_timeout();
        let mut retries = Retries::for_file(timeout);
        let metadata = file.metadata().map_err(|cause| unwritable(path, cause))?;
        let mut len = metadata.len();
        let bar = progress_bar("downloading", self.name, self.entry.size).with_position(len);
        bar.reset_eta();
        while len < self.entry.size {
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
        let size = self.entry.size;
        let response = self.hub.ask(self.route, Want::File(*len), timeout)?;
        let is_page = response.body().mime_type() == Some("text/html");
        let start = first_offset(&response, size).filter(|start| start <= len && !is_page);
        let start = start.ok_or_else(|| {
            Kind::Passing.because(format!(
                "the answer is not the file of {size} bytes that the Hub lists: check whether the \
                 network wants a login"
            ))
        })?;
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

/// Where an answer's body starts in the file, unless it is of a file of another size.
fn first_offset(response: &Response, size: u64) -> Option<u64> {
    let (start, total) = if response.status() == 206 {
        let range = header(response, "content-range")?.strip_prefix("bytes ")?;
        let (start, rest) = range.split_once('-')?;
        (start.parse().ok()?, rest.split_once('/')?.1.parse().ok())
    } else {
        (0, response.body().content_length())
    };
    total.is_none_or(|total| total == size).then_some(start)
}

fn unwritable(path: &Path, cause: io::Error) -> Failure {
    Kind::Lasting.because(format!("{}: {cause}", path.display()))
}
