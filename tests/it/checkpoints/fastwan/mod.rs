//! FastWan, and `--sparsity` on any model.

mod accuracy;
mod forms;
mod option;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use heterovdiff::wan::{Clip, Embeddings, Model};
use serde_json::{Value, json};

use super::files::{Tensors, renamed, single_expert};
use crate::support::*;

const GATE: &str = "to_gate_compress";
const DMD_INDEX: &str = r#"{"_class_name": "WanDMDPipeline"}"#;

/// The denoiser that `tests/golden/sparse/README.md` describes.
fn gated() -> Tensors {
    let is_late = |name: &str| name.starts_with("blocks.2.") || name.starts_with("blocks.3.");
    let mut tensors = renamed(&single_expert(), |name| {
        (!is_late(name)).then(|| name.into())
    });
    for (original, copy) in [("attn2.to_q", GATE), ("attn1.to_q", "attn1.to_k")] {
        let rename = |name: &str| {
            name.contains(original)
                .then(|| name.replace(original, copy))
        };
        tensors.extend(renamed(&tensors, rename));
    }
    tensors
}

fn without(tensors: &Tensors, part: &str) -> Tensors {
    renamed(tensors, |name| (!name.contains(part)).then(|| name.into()))
}

/// A folder as FastVideo publishes them, with the VAE and the text encoder of `small`.
fn folder_of(denoiser: &Tensors) -> Folder {
    let folder = Folder::checkpoint(denoiser);
    folder.configure(|config| {
        config["num_layers"] = json!(2);
        config["num_attention_heads"] = json!(2);
        config["attention_head_dim"] = json!(64);
    });
    folder.write("model_index.json", DMD_INDEX);
    folder
}

pub fn checkpoint() -> Folder {
    folder_of(&gated())
}

/// A model in FastWan's layout, with PyTorch's latents.
struct Set {
    /// Holds `case.json` and `expected.safetensors`.
    folder: PathBuf,
    model: PathBuf,
    embeds: PathBuf,
    case: Value,
    _written: Option<Folder>,
}

impl Set {
    /// The one in the repository.
    fn own() -> Self {
        let (folder, written) = (in_repository("tests/golden/sparse"), checkpoint());
        Self {
            model: written.to_path_buf(),
            embeds: Golden::small().expected_file(),
            case: json(&folder.join("case.json")),
            folder,
            _written: Some(written),
        }
    }

    /// That, then the set that `HETEROVDIFF_FASTWAN` names, if it is set.
    fn all() -> Vec<Self> {
        let named = env::var_os("HETEROVDIFF_FASTWAN").map(|name| {
            let folder = std::path::absolute(name).unwrap();
            Self {
                model: folder.join("FastWan"),
                embeds: folder.join("expected.safetensors"),
                case: json(&folder.join("case.json")),
                folder,
                _written: None,
            }
        });
        [Self::own()].into_iter().chain(named).collect()
    }

    fn number(&self, key: &str) -> usize {
        self.case[key].number() as usize
    }

    fn clip(&self) -> Clip {
        let [frames, width, height] = ["frames", "width", "height"].map(|key| self.number(key));
        Clip::new(frames, width, height).unwrap()
    }

    fn prompt(&self, model: &Model) -> Embeddings {
        Embeddings::new(model.text_dim(), tensor(&self.embeds, "prompt_embeds").1).unwrap()
    }

    fn expected(&self, name: &str) -> Vec<f32> {
        tensor(&self.folder.join("expected.safetensors"), name).1
    }

    /// `generate` of its case on `model`, with no sampling flags, and the quickest decoder.
    fn generate(&self, model: &Path) -> Command {
        let mut command = heterovdiff("generate");
        for key in ["frames", "width", "height", "seed"] {
            command.flag(&format!("--{key}"), self.case[key].to_string());
        }
        command
            .flag("--model", model)
            .flag("--embeds", &self.embeds);
        command.flag("--taehv", taehv());
        command
    }

    #[track_caller]
    fn latent(&self, model: &Path, flags: &str) -> Vec<f32> {
        let [latent, _] = self.generate(model).flags(flags).generates();
        latent
    }
}

/// `line` on `model` in `folder`, for the smallest video that has several cubes.
fn speck(line: &str, model: &Path, folder: &Path) -> Command {
    let mut command = heterovdiff(line);
    command.flags("--frames 1 --width 208 --height 16 --prompt boats");
    command.flag("--model", model).current_dir(folder);
    command
}
