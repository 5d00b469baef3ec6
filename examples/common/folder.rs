//! Reads a Hugging Face model folder, and writes results.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A model's settings and tensors. A tensor stays on disk until it is read.
pub struct Folder {
    path: PathBuf,
    shards: Vec<Shard>,
}

impl Folder {
    /// Opens a model of this `model_type`. The Hub's `repository` is offered if there is none.
    pub fn open(path: &Path, model_type: &str, repository: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }

        let (_, local) = repository.split_once('/').unwrap_or_default();
        ensure!(
            path.join("config.json").is_file(),
            "{} is not a model folder with a config.json. To download one:\n    \
             pip install huggingface_hub\n    \
             hf download {repository} --local-dir {local} --include '*.json' --include 'model*.safetensors'",
            path.display(),
        );
        let (path, shards) = (path.to_owned(), Vec::new());
        let mut folder = Self { path, shards };

        let config: Value = folder.json("config.json")?;
        let found = &config["model_type"];
        ensure!(
            found == model_type,
            "model_type {found} is not implemented, only \"{model_type}\""
        );
        ensure!(
            config["quantization_config"].is_null(),
            "quantization_config is not implemented: use F32, F16 or BF16 weights"
        );

        let mut names = BTreeSet::from(["model.safetensors".to_owned()]);
        if folder.file("model.safetensors.index.json").exists() {
            let index: Index = folder.json("model.safetensors.index.json")?;
            names = index.weight_map.into_values().collect();
        }
        for name in names {
            let path = folder.file(&name);
            let shard = Shard::open(&path).with_context(|| cannot_read(&path))?;
            folder.shards.push(shard);
        }
        Ok(folder)
    }

    /// The path of one of its files.
    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// One of its JSON files.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.file(name);
        let bytes = fs::read(&path).with_context(|| cannot_read(&path))?;
        serde_json::from_slice(&bytes).with_context(|| cannot_read(&path))
    }

    /// One of its JSON files, or null if it lacks that.
    pub fn optional_json(&self, name: &str) -> Result<Value> {
        match self.file(name).exists() {
            true => self.json(name),
            false => Ok(Value::Null),
        }
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        let mut shards = self.shards.iter();
        shards.any(|shard| shard.header.info(name).is_some())
    }

    /// The values of a tensor, which must have this shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let mut shards = self.shards.iter();
        let found = shards.find_map(|shard| Some((shard, shard.header.info(name)?)));
        let (shard, info) = found.with_context(|| format!("the model has no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "{name} has the shape {:?}, where config.json implies {shape:?}",
            info.shape
        );
        let (start, count) = (info.data_offsets.0, shape.iter().product());
        Ok(match info.dtype {
            Dtype::F32 => shard.read(start, count)?,
            Dtype::F16 => shard.read::<f16>(start, count)?.to_f32_vec(),
            Dtype::BF16 => shard.read::<bf16>(start, count)?.to_f32_vec(),
            other => bail!("{name} is {other}, and only F32, F16 and BF16 are implemented"),
        })
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// One safetensors file.
struct Shard {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let (mut file, mut length) = (File::open(path)?, [0; 8]);
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        ensure!(length < 1 << 27, "it is not a safetensors file");
        let mut json = vec![0; length as usize];
        file.read_exact(&mut json)?;
        let (header, data_start): (Metadata, _) = (serde_json::from_slice(&json)?, 8 + length);
        let data_bytes = file.metadata()?.len() - data_start;
        ensure!(data_bytes >= header.data_len() as u64, "it is truncated");
        Ok(Self {
            file,
            header,
            data_start,
        })
    }

    fn read<T: bytemuck::Pod>(&self, start: usize, count: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(count);
        let bytes = bytemuck::cast_slice_mut(&mut values);
        self.file
            .read_exact_at(bytes, self.data_start + start as u64)?;
        Ok(values)
    }
}

/// Writes a safetensors file of one F32 matrix, whose rows have `width` values.
pub fn save(path: &Path, name: &str, values: &[f32], width: usize) -> Result<()> {
    // The file is written under another name and then renamed, which would replace a device.
    let is_file = path.is_file() || !path.exists();
    ensure!(is_file, "{} is not a file", path.display());
    let shape = vec![values.len() / width, width];
    let tensor = TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?;
    safetensors::serialize_to_file([(name, tensor)], None, path)
        .with_context(|| format!("cannot write {}", path.display()))
}
