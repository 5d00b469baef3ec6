//! Named tensors in safetensors files, read as FP32 a few rows at a time.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Blob, refuse_foreign};
use crate::error::{check_finite, excerpt};
use crate::{Error, Result};

const MAX_HEADER: u64 = 16 << 20;

/// One tensor of an index. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Tensor {
    stored_name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Blob,
    updates: Vec<Arc<dyn Update>>,
}

/// A change to a tensor that is made as it is read, such as a LoRA's.
pub(crate) trait Update: Send + Sync {
    /// Changes `values`, which are these `rows` of the first axis.
    fn apply(&self, rows: Range<usize>, values: &mut [f32]) -> Result<()>;
}

/// The index of one or more files. No tensor is in memory until it is read.
#[derive(Clone)]
pub(crate) struct Tensors {
    label: String,
    entries: BTreeMap<String, Tensor>,
    notes: HashMap<String, String>,
}

impl Tensors {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::parse(&Blob::open(path)?)
    }

    pub(crate) fn parse(file: &Blob) -> Result<Self> {
        let (data_start, header) = read_header(file)?;
        let data = file.slice(data_start, file.len() - data_start)?;
        let entries = header.tensors().into_iter().map(|(name, info)| {
            let (start, end) = info.data_offsets;
            let entry = Tensor {
                stored_name: excerpt(&name, 120),
                dtype: info.dtype,
                shape: info.shape.clone(),
                bytes: data.slice(start as u64, (end - start) as u64)?,
                updates: Vec::new(),
            };
            Ok((name, entry))
        });
        Ok(Self {
            label: file.label().to_owned(),
            entries: entries.collect::<Result<_>>()?,
            notes: header.metadata().clone().unwrap_or_default(),
        })
    }

    /// Joins the shards of one model.
    pub(crate) fn join(label: String, shards: Vec<Self>) -> Result<Self> {
        let entries = shards.into_iter().flat_map(|shard| shard.entries);
        Self::distinct(label, entries, HashMap::new())
    }

    /// Gives each tensor the name that `rename` returns, and drops those without one.
    pub(crate) fn renamed(self, mut rename: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        let entries = self.entries.into_iter();
        let entries = entries.filter_map(|(name, entry)| Some((rename(&name)?, entry)));
        Self::distinct(self.label, entries, self.notes)
    }

    fn distinct(
        label: String,
        entries: impl Iterator<Item = (String, Tensor)>,
        notes: HashMap<String, String>,
    ) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for (name, entry) in entries {
            if let Some(first) = by_name.insert(name, entry) {
                let reason = format!("it holds {} twice", first.stored_name);
                return Err(Error::damaged(label, reason));
            }
        }
        Ok(Self {
            label,
            entries: by_name,
            notes,
        })
    }

    /// What messages call the file or folder.
    pub(crate) fn label(&self) -> &str {
        &self.label
    }

    /// An entry of the header's free-form metadata.
    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        self.notes.get(key).map(String::as_str)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(crate) fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.tensor(name)?.shape)
    }

    /// The rows and columns of a tensor that must be a matrix.
    pub(crate) fn extent(&self, name: &str) -> Result<[usize; 2]> {
        let entry = self.tensor(name)?;
        match entry.shape[..] {
            [rows @ 1..=0x100_0000, columns @ 1..=0x100_0000] => Ok([rows, columns]),
            _ => Err(entry.misshapen("a matrix")),
        }
    }

    /// Checks, without reading it, that `name` is there with this shape and a readable type.
    pub(crate) fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        let entry = self.tensor(name)?;
        entry.check_type()?;
        if entry.shape == shape {
            Ok(())
        } else {
            Err(entry.misshapen(&format!("{shape:?}")))
        }
    }

    /// Refuses a file of quantised weights.
    pub(crate) fn refuse_fp8(&self) -> Result<()> {
        let found = self.entries.values().find(|entry| entry.is_fp8());
        found.map_or(Ok(()), Tensor::check_type)
    }

    /// The values of a tensor of this shape, all finite.
    pub(crate) fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.check(name, shape)?;
        self.tensor(name)?.read_all()
    }

    /// Some of the first axis of a tensor, all finite.
    pub(crate) fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        self.tensor(name)?.read_rows(rows)
    }

    /// The value of a tensor with one element, which may be an integer.
    pub(crate) fn scalar(&self, name: &str) -> Result<f32> {
        let entry = self.tensor(name)?;
        if entry.shape.iter().any(|&len| len != 1) {
            return Err(entry.misshapen("one number"));
        }
        match entry.dtype {
            Dtype::I32 => Ok(entry.elements::<i32>(0..1)?[0] as f32),
            Dtype::I64 => Ok(entry.elements::<i64>(0..1)?[0] as f32),
            _ => Ok(entry.read_all()?[0]),
        }
    }

    /// The bytes of a tensor as they are stored.
    pub(crate) fn raw(&self, name: &str) -> Result<&Blob> {
        Ok(&self.tensor(name)?.bytes)
    }

    /// From now on, `name` reads with `update` applied, after any earlier ones.
    pub(crate) fn update(&mut self, name: &str, update: impl Update + 'static) -> Result<()> {
        self.tensor(name)?;
        let entry = self.entries.get_mut(name).expect("`tensor` found it");
        entry.updates.push(Arc::new(update));
        Ok(())
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&Tensor> {
        let missing = || Error::invalid(format!("{} has no tensor {name}", self.label));
        self.entries.get(name).ok_or_else(missing)
    }
}

impl Tensor {
    fn describe(&self) -> String {
        format!("{}: {}", self.bytes.label(), self.stored_name)
    }

    fn misshapen(&self, wanted: &str) -> Error {
        let (tensor, shape) = (self.describe(), excerpt(format!("{:?}", self.shape), 80));
        Error::invalid(format!(
            "{tensor} has shape {shape} where {wanted} is needed"
        ))
    }

    fn is_fp8(&self) -> bool {
        self.dtype.to_string().starts_with("F8")
    }

    fn check_type(&self) -> Result<()> {
        if let Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 = self.dtype {
            return Ok(());
        }
        let family = if self.is_fp8() { "FP8 " } else { "" };
        Err(Error::unsupported(format!(
            "{} is {family}of type {}, which is not read; use an F32, F16 or BF16 file",
            self.describe(),
            self.dtype
        )))
    }

    pub(crate) fn read_all(&self) -> Result<Vec<f32>> {
        self.read_rows(0..self.shape.first().copied().unwrap_or(1))
    }

    pub(crate) fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.check_type()?;
        if self.shape.contains(&0) {
            return Ok(Vec::new());
        }
        let width: usize = self.shape.iter().skip(1).product();
        let range = rows.start * width..rows.end * width;
        let mut values = match self.dtype {
            Dtype::F16 => self.elements::<f16>(range)?.to_f32_vec(),
            Dtype::BF16 => self.elements::<bf16>(range)?.to_f32_vec(),
            Dtype::F64 => Vec::from_iter(self.elements::<f64>(range)?.iter().map(|&v| v as f32)),
            _ => self.elements(range)?,
        };
        for update in &self.updates {
            update.apply(rows.clone(), &mut values)?;
        }
        check_finite(self.describe(), &values)?;
        Ok(values)
    }

    fn elements<T: bytemuck::Pod + Default>(&self, range: Range<usize>) -> Result<Vec<T>> {
        let [start, len] = [range.start, range.len()].map(|n| n as u64 * size_of::<T>() as u64);
        let bytes = self.bytes.slice(start, len)?;
        let mut values = vec![T::default(); range.len()];
        bytes.read_at(0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

/// Where the data starts, and the header, whose offsets and shapes agree and fill the file.
fn read_header(file: &Blob) -> Result<(u64, Metadata)> {
    refuse_foreign(file)?;
    let mut len = [0; 8];
    file.read_at(0, &mut len)?;
    let len = u64::from_le_bytes(len);
    if len > MAX_HEADER {
        let reason =
            format!("it is not a safetensors file, or its header of {len} bytes is absurd");
        return Err(Error::damaged(file.label(), reason));
    }
    let header: Metadata = serde_json::from_slice(&file.slice(8, len)?.to_vec()?)
        .map_err(|error| Error::damaged(file.label(), format!("its header is invalid: {error}")))?;
    let needed = (header.data_len() as u64).saturating_add(8 + len);
    let found = file.len();
    if found != needed {
        let reason = match found < needed {
            true => format!("it is truncated, with {found} of its {needed} bytes"),
            false => format!("it is too long, with {found} bytes for {needed}; download it again"),
        };
        return Err(Error::damaged(file.label(), reason));
    }
    Ok((8 + len, header))
}
