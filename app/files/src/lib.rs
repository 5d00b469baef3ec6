//! What the model's and the video's writers share. It is no part of the released interface.
#![doc(hidden)]
// Those macros panic if the stream is closed or full.
#![cfg_attr(not(test), warn(clippy::print_stdout, clippy::print_stderr))]

mod claim;
mod folder;
mod partial;
mod place;
mod staging;
mod text;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

pub use claim::claim;
pub use folder::StagedFolder;
pub use partial::{ScratchFolder, discard_partials};
pub use place::{real_path, refuse_dash};
use rustix::fs::{Mode, OFlags};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
pub use staging::StagedFile;
pub use text::decode_text;

/// What a PNG or safetensors file calls its recipe.
pub const RECIPE_KEY: &str = "recipe";

/// An error for which the request is at fault, not the disk.
pub fn refuse<T>(reason: impl Into<String>) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidInput, reason.into()))
}

/// These mutexes guard sets, which a panic leaves sound.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens a file to read. A pipe, which would wait for a writer, is refused, and so is a device.
pub fn open_regular(path: &Path) -> io::Result<File> {
    open(path, OFlags::RDONLY)
}

fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))?);
    if !file.metadata()?.is_file() {
        return refuse("it is not a regular file");
    }
    Ok(file)
}

/// The whole of a regular file that has no business being longer than `limit` bytes.
pub fn read_regular(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (open_regular(path)?, Vec::new());
    if file.metadata()?.len() > limit {
        return refuse(format!("it is longer than {limit} bytes"));
    }
    file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

/// Opens a file to add to, and makes it if need be. It does not wait for a pipe's reader.
pub fn open_to_append(path: &Path) -> io::Result<File> {
    open(path, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)
}

/// The start of a safetensors file whose F32 tensors then follow in this order. Its metadata
/// holds `recipe`.
pub fn tensor_header(tensors: &[(String, Vec<usize>)], recipe: Option<&str>) -> Vec<u8> {
    let floats = (tensors.iter()).map(|(name, shape)| (name.as_str(), Dtype::F32, shape.clone()));
    typed_tensor_header(&Vec::from_iter(floats), recipe)
}

/// Like [`tensor_header`], for tensors of any type.
pub fn typed_tensor_header(tensors: &[(&str, Dtype, Vec<usize>)], recipe: Option<&str>) -> Vec<u8> {
    let mut end = 0;
    let entries = tensors.iter().map(|&(name, dtype, ref shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = TensorInfo {
            dtype,
            shape: shape.clone(),
            data_offsets: (start, end),
        };
        (name.to_owned(), info)
    });
    let notes = recipe.map(|text| [(RECIPE_KEY.into(), text.into())].into());
    let metadata = Metadata::new(notes, entries.collect()).expect("the offsets are consecutive");
    let mut json = serde_json::to_vec(&metadata).expect("names and numbers are valid JSON");
    json.resize(json.len().next_multiple_of(8), b' ');
    [&(json.len() as u64).to_le_bytes(), &json[..]].concat()
}
