//! Files that several commands write.

use std::path::{Path, PathBuf};

use anyhow::Result;
use heterovdiff::host::stream::Record;
use heterovdiff_video::write_atomically;

/// The name of one of several videos: `clip.mp4` becomes `clip-0001.mp4` for video 0.
pub fn numbered(path: &Path, video: usize) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{:04}", video + 1));
    path.with_file_name(name)
        .with_added_extension(path.extension().unwrap_or_default())
}

/// Whether `path` has this ending, in either case.
pub fn ends_in(path: &Path, ending: &str) -> bool {
    path.extension()
        .is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

/// A picture under `title` if `path` ends in `.svg`, else Perfetto's format.
pub fn write_trace(path: &Path, record: &Record, title: &str) -> Result<()> {
    let text = match ends_in(path, "svg") {
        true => record.to_svg(title),
        false => record.to_trace(),
    };
    Ok(write_atomically(path, text.as_bytes())?)
}
