//! Keeps outputs from replacing inputs, or what another run is writing.

use std::{
    cell::OnceCell,
    collections::HashSet,
    fs,
    io::{BufRead, BufReader},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use heterovdiff_files::{open_regular, real_path};
use heterovdiff_video::{Spec, VideoWriter, check_writable};
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::output::ends_in;

/// The tensors of the files that the commands write.
const OUTPUT_TENSORS: [&str; 3] = ["video", "latent", "prompt_embeds"];
/// How an artifact starts.
const ARTIFACT: &[u8] = b"\x89HVD";
/// How GGUF and PyTorch files start. No output does.
const OTHER_FORMATS: [&[u8]; 2] = [b"GGUF", b"PK\x03\x04"];
/// The endings of those files.
const OTHER_WEIGHTS: [&str; 5] = ["bin", "ckpt", "gguf", "pt", "pth"];
/// A checkpoint's small files, beside the index of its shards.
const SETTINGS: [&str; 13] = [
    ".gitattributes",
    "LICENSE",
    "LICENSE.txt",
    "README.md",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "model_index.json",
    "scheduler_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
];
/// Where a part's config and tokenizer are looked for, from the folder that holds it.
const BESIDE: [&str; 3] = [".", "tokenizer", "google/umt5-xxl"];
/// One more than `REPOSITORY/DCM_WAN/vae/config.json` needs.
const DEPTH: usize = 4;

/// Refuses an output that would replace one of `inputs` or cannot be written, and claims it.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    spare_inputs(output, inputs)?;
    check_writable(output)?;
    claim(output)
}

/// The same for a video.
pub fn check_video(output: &Path, spec: Spec, inputs: &[PathBuf]) -> Result<()> {
    spare_inputs(output, inputs)?;
    drop(VideoWriter::create(output, spec)?);
    claim(output)
}

/// Keeps other runs from `output` until this one ends, or refuses it if one has it.
pub fn claim(output: &Path) -> Result<()> {
    heterovdiff_files::claim(output).with_context(|| format!("cannot write {}", output.display()))
}

fn spare_inputs(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let is_input = output.exists() && inputs.iter().any(|one| identity(one) == identity(output));
    let name = output.display();
    ensure!(!is_input, "{name} is the input: name another output");
    ModelFiles::new(inputs).spare(output)
}

/// One name for a file, by whatever route it is reached, even if it does not exist yet.
pub fn identity(path: &Path) -> PathBuf {
    real_path(path).unwrap_or_else(|_| path.into())
}

/// The files of the checkpoints that flags name. A user's outputs may lie among them.
pub struct ModelFiles<'a> {
    named: &'a [PathBuf],
    /// Those that are named as a checkpoint's are, by identity.
    found: OnceCell<HashSet<PathBuf>>,
}

impl<'a> ModelFiles<'a> {
    pub fn new(named: &'a [PathBuf]) -> Self {
        let found = OnceCell::new();
        Self { named, found }
    }

    /// Refuses an output that would replace one of them, or a file of the Hub's cache.
    pub fn spare(&self, output: &Path) -> Result<()> {
        let real = identity(output);
        let is_part = match hub_folder(&real) {
            Some("blobs" | "refs" | "trees") => true,
            Some("snapshots") if is_settings(&real) => true,
            Some("snapshots") => is_weights(&real) && is_worth_keeping(&real),
            _ => is_worth_keeping(&real) && self.found().contains(&real),
        };
        let name = output.display();
        ensure!(
            !is_part,
            "{name} is a part of the model: name another output"
        );
        Ok(())
    }

    fn found(&self) -> &HashSet<PathBuf> {
        self.found.get_or_init(|| {
            let mut found = Vec::new();
            let named = self.named.iter().filter(|named| named.exists());
            for named in named.flat_map(path::absolute) {
                if named.is_dir() {
                    walk(&named, DEPTH, &mut found);
                } else if !is_weights(&named) && !is_settings(&named) {
                    continue;
                }
                let is_one_of_many = name(&named).contains("-of-") || is_index(&named);
                // A folder has its own config.
                let is_read = |file: &PathBuf| match name(file) {
                    "config.json" => !named.is_dir(),
                    _ => is_settings(file) || is_one_of_many && is_weights(file),
                };
                let beside = BESIDE.map(|place| named.with_file_name(place));
                found.extend(
                    beside
                        .iter()
                        .flat_map(|folder| entries(folder))
                        .filter(is_read),
                );
            }
            found.iter().map(|file| identity(file)).collect()
        })
    }
}

/// The `blobs` of `models--OWNER--NAME/blobs/...`. The whole cache is spared, wherever it is.
fn hub_folder(real: &Path) -> Option<&str> {
    let mut parts = real.iter().map(|part| part.to_str().unwrap_or_default());
    parts.find(|part| part.starts_with("models--"))?;
    parts.next()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn walk(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    for path in entries(folder) {
        if is_weights(&path) || is_settings(&path) {
            found.push(path);
        } else if depth > 1 && !name(&path).starts_with('.') {
            walk(&path, depth - 1, found);
        }
    }
}

fn name(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}

fn is_index(path: &Path) -> bool {
    name(path).ends_with(".index.json")
}

fn is_settings(path: &Path) -> bool {
    SETTINGS.contains(&name(path)) || is_index(path)
}

fn is_weights(path: &Path) -> bool {
    ends_in(path, "safetensors") || OTHER_WEIGHTS.iter().any(|ending| ends_in(path, ending))
}

/// Whether it is a file that may be a checkpoint's, even a damaged one, and is no earlier output.
fn is_worth_keeping(path: &Path) -> bool {
    let is_picture = ["mp4", "y4m", "png", "svg"]
        .iter()
        .any(|end| ends_in(path, end));
    if is_picture || !path.is_file() {
        return false;
    }
    let Ok(mut file) = open_regular(path).map(BufReader::new) else {
        return true;
    };
    let start = file.fill_buf().unwrap_or_default();
    if start.starts_with(ARTIFACT) {
        return false;
    }
    if OTHER_FORMATS.iter().any(|magic| start.starts_with(magic)) {
        return true;
    }
    // The header's length comes first, but JSON shows its own end.
    let start = file.seek_relative(8).and_then(|()| file.fill_buf());
    if start.is_ok_and(|bytes| !bytes.trim_ascii_start().starts_with(b"{")) {
        return !ends_in(path, "safetensors");
    }
    let is_output = |header: Metadata| OUTPUT_TENSORS.iter().any(|n| header.info(n).is_some());
    let json = &mut serde_json::Deserializer::from_reader(file);
    !Metadata::deserialize(json).is_ok_and(is_output)
}
