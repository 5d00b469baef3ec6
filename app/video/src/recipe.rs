//! Reads back the text that a video carries.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

pub(crate) use heterovdiff_files::RECIPE_KEY as KEY;
use heterovdiff_files::open_regular;

use crate::{Format, boxes, frames, pictures, refuse, tensor, y4m};

/// The longest recipe. With every byte escaped, it still fits in what is read at once.
pub(crate) const MAX_BYTES: usize = 2 << 20;
/// The most that is read at once, whatever a file says of itself.
pub(crate) const MAX_READ: usize = 16 << 20;

/// The text that [`VideoWriter::with_recipe`](crate::VideoWriter::with_recipe) stored in a file
/// or a folder of frames, or `None` if that is sound and has none. Nothing is decoded.
///
/// # Errors
/// If the file is missing, truncated or not what its ending says, or if a folder's frames have a
/// gap or different recipes. A folder that lacks only its last frames looks like a shorter video.
pub fn read_recipe(path: &Path) -> io::Result<Option<String>> {
    let ending = path.extension().unwrap_or_default();
    let recipe = if path.is_dir() {
        frames::read_recipe(path)
    } else if ending.eq_ignore_ascii_case("png") {
        pictures::read_recipe(path)
    } else {
        let file = open_regular(path)?;
        match Format::of(path) {
            Ok(Format::Mp4) => boxes::read_comment(&file),
            Ok(Format::Safetensors) => tensor::read_recipe(&file),
            Ok(Format::Y4m) => y4m::read_recipe(&file),
            _ => refuse("it is not an MP4, Y4M, PNG or safetensors file, or a folder of frames"),
        }
    };
    recipe.or_else(|error| match error.kind() {
        ErrorKind::UnexpectedEof => damaged("it is truncated"),
        _ => Err(error),
    })
}

pub(crate) fn damaged<T>(reason: impl Into<String>) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::InvalidData, reason.into()))
}

pub(crate) fn read_range(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let len = range.end - range.start;
    if len > MAX_READ as u64 {
        return damaged(format!("its header of {len} bytes is absurd"));
    }
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}
