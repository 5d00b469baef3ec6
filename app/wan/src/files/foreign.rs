//! Recognises files that users have and that are not read, so as to name the way out.

use super::Blob;
use crate::{Error, Result};

/// How the names of such weight files end.
pub(crate) const FOREIGN_ENDINGS: [&str; 5] = [".pth", ".pt", ".bin", ".ckpt", ".gguf"];

const PICKLE: &str = "a PyTorch pickle, which is not read because it can run code; use the \
    .safetensors release of the same weights (Wan-AI/Wan2.1-T2V-1.3B-Diffusers has every part), or \
    re-save it with safetensors.torch.save_file";
const GGUF: &str = "a GGUF file, which is not read; use the F32, F16 or BF16 .safetensors release \
    of the same weights";

/// Spares a download that [`refuse_foreign`] or the check of types would end in.
#[cfg(feature = "hub")]
pub(super) fn refuse_by_name(path: &std::path::Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default();
    let name = name.to_string_lossy().to_lowercase();
    let kind = if name.ends_with(".gguf") {
        GGUF
    } else if FOREIGN_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        PICKLE
    } else if name.contains("e4m3") || name.contains("e5m2") || name.contains("fp8_scaled") {
        "an FP8 file, which is not read; use an F32, F16 or BF16 file"
    } else {
        return Ok(());
    };
    Err(Error::unsupported(format!("{} is {kind}", path.display())))
}

/// Goes by content: a renamed file is still recognised.
pub(crate) fn refuse_foreign(file: &Blob) -> Result<()> {
    let start = file.prefix(64)?;
    // The length that opens a safetensors file can start with any byte.
    if let [_, _, _, _, 0, 0, 0, 0, b'{', ..] = start[..] {
        return Ok(());
    }
    let text = start.trim_ascii_start().to_ascii_lowercase();
    let kind = match start[..] {
        [] => "empty; download it again",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => PICKLE,
        [b'G', b'G', b'U', b'F', ..] => GGUF,
        _ if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
        }
        _ if text.starts_with(b"<!doctype") || text.starts_with(b"<html") => {
            "a web page, not the file itself; download it again from its direct link"
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported(format!("{} is {kind}", file.label())))
}
