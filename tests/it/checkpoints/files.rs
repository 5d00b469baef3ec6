//! Checkpoints to edit.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors, View};
use serde_json::Value;

use crate::support::*;

pub const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

#[derive(Clone)]
pub struct Tensor {
    /// How it is saved.
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub type Tensors = BTreeMap<String, Tensor>;

impl Tensor {
    pub fn new(shape: &[usize], values: Vec<f32>) -> Self {
        Self {
            dtype: Dtype::F32,
            shape: shape.to_vec(),
            values,
        }
    }

    pub fn filled(shape: &[usize], value: f32) -> Self {
        Self::new(shape, vec![value; shape.iter().product()])
    }

    pub fn stored_as(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }
}

impl View for &Tensor {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values = self.values.iter();
        match self.dtype {
            Dtype::F32 => bytemuck::cast_slice(&self.values).into(),
            Dtype::F16 => values
                .flat_map(|&v| f16::from_f32(v).to_le_bytes())
                .collect(),
            Dtype::BF16 => values
                .flat_map(|&v| bf16::from_f32(v).to_le_bytes())
                .collect(),
            Dtype::I64 => values.flat_map(|&v| (v as i64).to_le_bytes()).collect(),
            _ => values.map(|&v| v as u8).collect(),
        }
    }

    fn data_len(&self) -> usize {
        self.values.len() * self.dtype.bitsize() / 8
    }
}

/// The floating-point tensors of a file, or of every file in a folder, to be saved as F32.
pub fn load(path: &Path) -> Tensors {
    if path.is_dir() {
        let files = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let files = files.filter(|file| file.extension().is_some_and(|end| end == "safetensors"));
        return files.flat_map(|file| load(&file)).collect();
    }
    let bytes = read(path);
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let tensors = tensors.into_iter().filter_map(|(name, view)| {
        let values = match view.dtype() {
            Dtype::F32 => elements(view.data()).collect(),
            Dtype::F16 => elements(view.data()).map(f16::to_f32).collect(),
            Dtype::BF16 => elements(view.data()).map(bf16::to_f32).collect(),
            _ => return None,
        };
        Some((name, Tensor::new(view.shape(), values)))
    });
    tensors.collect()
}

pub fn renamed(tensors: &Tensors, rename: impl Fn(&str) -> Option<String>) -> Tensors {
    let entries = tensors.iter();
    entries
        .filter_map(|(name, tensor)| Some((rename(name)?, tensor.clone())))
        .collect()
}

/// One network of the golden set `small`.
pub fn small_part(part: &str) -> PathBuf {
    Golden::small().checkpoint().join(part)
}

/// The denoiser of `small` without its detail expert: a plain Wan2.1 model.
pub fn single_expert() -> Tensors {
    let plain = |name: &str| (!name.contains("lora")).then(|| name.replace(".base_layer", ""));
    renamed(&load(&small_part("transformer")), plain)
}

impl Folder {
    /// The checkpoint `small` with another denoiser.
    pub fn checkpoint(denoiser: &Tensors) -> Self {
        let folder = Self::new();
        for part in ["vae", "text_encoder", "tokenizer"] {
            std::os::unix::fs::symlink(small_part(part), folder.join(part)).unwrap();
        }
        folder.configure(|_| {});
        folder.save(&format!("transformer/{WEIGHTS}"), denoiser);
        folder
    }

    /// Writes the denoiser config of `small`, edited.
    pub fn configure(&self, edit: impl FnOnce(&mut Value)) {
        let mut config = json(&small_part("transformer/config.json"));
        edit(&mut config);
        self.write("transformer/config.json", config.to_string());
    }

    pub fn save(&self, name: &str, tensors: &Tensors) -> PathBuf {
        self.write(name, safetensors::serialize(tensors, None).unwrap())
    }
}
