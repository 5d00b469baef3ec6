//! Keeps outputs from replacing inputs.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::{self, Path, PathBuf},
};

use anyhow::{Result, ensure};
use safetensors::tensor::Metadata;
use serde::Deserialize;

/// The tensors of the files that the commands write.
const OUTPUT_TENSORS: [&str; 3] = ["video", "latent", "prompt_embeds"];

/// Refuses an output that would replace one of `inputs`, or that cannot be written.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    spare_inputs(output, inputs)?;
    Ok(heterovdiff_video::check_writable(output)?)
}

/// Refuses an output that would replace one of `inputs`, or weights in a folder among them.
pub fn spare_inputs(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let name = output.display();
    let existing = output.canonicalize().ok();
    let is_same = |input: &PathBuf| existing == input.canonicalize().ok();
    let is_input = existing.is_some() && inputs.iter().any(is_same);
    ensure!(!is_input, "{name} is the input: name another output");
    spare_weights(output, inputs)
}

/// Refuses an output that would replace weights in a folder among `inputs`.
pub fn spare_weights(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let holds_it = |input: &PathBuf| {
        let folder = input.canonicalize().ok().filter(|input| input.is_dir());
        folder.is_some_and(|folder| place(output).is_some_and(|place| place.starts_with(folder)))
    };
    ensure!(
        !(inputs.iter().any(holds_it) && has_weights(output)),
        "{} is a part of the model: name another output",
        output.display()
    );
    Ok(())
}

/// Where the name itself lies, even if it is a link or does not exist.
pub fn place(path: &Path) -> Option<PathBuf> {
    let path = path::absolute(path).ok()?;
    let folder = fs::canonicalize(path.parent()?).ok()?;
    Some(folder.join(path.file_name()?))
}

/// Whether it is a safetensors file, even a damaged one, and not an earlier output.
fn has_weights(path: &Path) -> bool {
    if !path.is_file() || path.extension() != Some("safetensors".as_ref()) {
        return false;
    }
    let Ok(mut file) = File::open(path).map(BufReader::new) else {
        return true;
    };
    // The header's length comes first, but JSON shows its own end.
    let start = file.seek_relative(8).and_then(|()| file.fill_buf());
    let has_header = start.map_or(true, |bytes| bytes.trim_ascii_start().starts_with(b"{"));
    let is_output = |header: Metadata| OUTPUT_TENSORS.iter().any(|n| header.info(n).is_some());
    let json = &mut serde_json::Deserializer::from_reader(file);
    has_header && !Metadata::deserialize(json).is_ok_and(is_output)
}
