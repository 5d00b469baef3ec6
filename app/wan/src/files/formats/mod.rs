//! The formats of weight files. Each reader gives an index of tensors, and leaves them in the file.

mod gguf;
mod pickle;
mod safetensors;
mod torch;
mod vocabulary;

use std::collections::HashMap;

use super::{Blob, Tensor};
use crate::{Error, Result};

/// How the names of weight files end, the most usual first.
pub(crate) const WEIGHT_ENDINGS: [&str; 6] =
    [".safetensors", ".gguf", ".pth", ".pt", ".bin", ".ckpt"];
/// The tensor in which ComfyUI keeps a SentencePiece model. A GGUF vocabulary is given as one too.
pub(crate) const EMBEDDED_TOKENIZER: &str = "spiece_model";

/// What a file holds.
#[derive(Default)]
pub(super) struct Index {
    pub(super) tensors: Vec<(String, Tensor)>,
    /// Free-form metadata.
    pub(super) notes: HashMap<String, String>,
}

enum Format {
    Torch,
    Gguf,
    /// Safetensors has no signature.
    Other,
}

pub(super) fn read_index(file: &Blob) -> Result<Index> {
    match recognise(file)? {
        Format::Torch => torch::read_index(file),
        Format::Gguf => gguf::read_index(file),
        Format::Other => safetensors::read_index(file),
    }
}

/// Names what users have in place of a config, a tokenizer or an artifact.
pub(crate) fn refuse_foreign(file: &Blob) -> Result<()> {
    let kind = match recognise(file)? {
        Format::Torch => "a PyTorch file or another ZIP archive",
        Format::Gguf => "a GGUF file",
        Format::Other => return Ok(()),
    };
    let message = format!("{} is {kind}, which does not belong here", file.label());
    Err(Error::unsupported(message))
}

/// Goes by content, so a renamed file is still recognised. Refuses what is never read.
fn recognise(file: &Blob) -> Result<Format> {
    let start = file.prefix(64)?;
    let text = start.trim_ascii_start().to_ascii_lowercase();
    let kind = match start[..] {
        // As the length that opens a safetensors file, this would pass the limit on headers.
        [b'G', b'G', b'U', b'F', ..] => return Ok(Format::Gguf),
        [b'P', b'K', 3, 4, ..] => return Ok(Format::Torch),
        // Otherwise that length can start with any bytes.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Format::Other),
        [] => "empty; download it again",
        [0x80, 2..=5, ..] => {
            "a bare pickle, as PyTorch wrote before 1.6, which is not read; load it with \
             torch.load(weights_only=True), and save it again with torch.save or as safetensors"
        }
        _ if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
        }
        _ if text.starts_with(b"<!doctype") || text.starts_with(b"<html") => {
            "a web page, not the file itself; download it again from its direct link"
        }
        _ => return Ok(Format::Other),
    };
    Err(Error::unsupported(format!("{} is {kind}", file.label())))
}
