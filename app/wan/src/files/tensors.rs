//! Named tensors in weight files of any format, read as FP32 a few rows at a time.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use super::formats::read_index;
use super::stored::{Encoding, Stored};
use super::{Blob, scales};
use crate::error::{check_finite, excerpt};
use crate::{Error, Result};

/// One tensor of an index. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Tensor {
    stored_name: String,
    shape: Vec<usize>,
    stored: Stored,
    /// One factor for all values, or one for each row as it is stored.
    scale: Option<Arc<Tensor>>,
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
        Self::join(file.label().to_owned(), std::slice::from_ref(file))
    }

    /// Joins the shards of one model. A weight and its scale may be in different ones.
    pub(crate) fn join(label: String, shards: &[Blob]) -> Result<Self> {
        let (mut entries, mut notes) = (Vec::new(), HashMap::new());
        for shard in shards {
            let index = read_index(shard)?;
            entries.extend(index.tensors);
            notes.extend(index.notes);
        }
        let mut all = Self::distinct(label, entries.into_iter(), notes)?;
        let declared = all.notes.get("_quantization_metadata");
        scales::attach(&all.label, &mut all.entries, declared.map(String::as_str))?;
        Ok(all)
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

    /// Gives `name` this shape, if it is there and has that many values.
    pub(crate) fn reshape(&mut self, name: &str, shape: &[usize]) {
        if let Some(entry) = self.entries.get_mut(name)
            && count(shape).is_some_and(|new| Some(new) == count(&entry.shape))
        {
            entry.shape = shape.to_vec();
        }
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
        match entry.stored.encoding {
            Encoding::Plain(Dtype::I32 | Dtype::I64) => Ok(entry.stored.read(0..1)?[0]),
            _ => Ok(entry.read_all()?[0]),
        }
    }

    /// The bytes of a tensor as they are stored.
    pub(crate) fn raw(&self, name: &str) -> Result<&Blob> {
        Ok(self.tensor(name)?.raw())
    }

    /// Everything stored that decides a tensor's values: its bytes, then any strides and scale.
    pub(crate) fn stored_parts(&self, name: &str) -> Result<Vec<Blob>> {
        let entry = self.tensor(name)?;
        let mut parts = Vec::new();
        for Stored { bytes, axes, .. } in [Some(entry), entry.scale.as_deref()]
            .into_iter()
            .flatten()
            .map(|tensor| &tensor.stored)
        {
            parts.push(bytes.clone());
            let strides = axes.iter().map(|axis| (axis.stride as u64).to_le_bytes());
            parts.extend(strides.map(|stride| Blob::in_memory(name, stride)));
        }
        Ok(parts)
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
    pub(super) fn new(name: &str, shape: Vec<usize>, stored: Stored) -> Self {
        Self {
            stored_name: excerpt(name, 120),
            shape,
            stored,
            scale: None,
            updates: Vec::new(),
        }
    }

    pub(super) fn raw(&self) -> &Blob {
        &self.stored.bytes
    }

    /// Whether it is a float of 16 bits or more.
    pub(super) fn is_wide(&self) -> bool {
        self.stored.encoding.is_wide()
    }

    /// From now on it reads times `scale`. False unless that is its first, and has one factor for
    /// all values or for each row.
    pub(super) fn take_scale(&mut self, scale: Self) -> bool {
        let rows = self.shape.first();
        let is_per_row = scale.shape.first() == rows && count(&scale.shape).as_ref() == rows;
        let fits = (count(&scale.shape) == Some(1) || is_per_row) && scale.is_wide();
        let is_plain = matches!(self.stored.encoding, Encoding::Plain(_));
        fits && is_plain && self.scale.replace(Arc::new(scale)).is_none()
    }

    fn describe(&self) -> String {
        format!("{}: {}", self.raw().label(), self.stored_name)
    }

    fn misshapen(&self, wanted: &str) -> Error {
        let (tensor, shape) = (self.describe(), excerpt(format!("{:?}", self.shape), 80));
        Error::invalid(format!(
            "{tensor} has shape {shape} where {wanted} is needed"
        ))
    }

    fn check_type(&self) -> Result<()> {
        let encoding = self.stored.encoding;
        if encoding.is_readable() || encoding == Encoding::Plain(Dtype::I8) && self.scale.is_some()
        {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "{} is of type {encoding}, which is not read; use F32, F16, BF16, FP8, or GGUF's Q8_0 \
             or K-quants",
            self.describe()
        )))
    }

    pub(crate) fn read_all(&self) -> Result<Vec<f32>> {
        self.read_rows(0..self.shape.first().copied().unwrap_or(1))
    }

    pub(crate) fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.check_type()?;
        if self.shape.contains(&0) || rows.is_empty() {
            return Ok(Vec::new());
        }
        let width: usize = self.shape.iter().skip(1).product();
        let range = rows.start * width..rows.end * width;
        let mut values = self.stored.read(range.clone())?;
        if let Some(scale) = &self.scale {
            self.apply_scale(scale, range, &mut values)?;
        }
        for update in &self.updates {
            update.apply(rows.clone(), &mut values)?;
        }
        check_finite(self.describe(), &values)?;
        Ok(values)
    }

    /// Multiplies `values`, which are this `range` of all. It goes by position and not by row,
    /// since the tensor may have been reshaped.
    fn apply_scale(&self, scale: &Self, range: Range<usize>, mut values: &mut [f32]) -> Result<()> {
        let [all, factors] = [self, scale].map(|tensor| tensor.shape.iter().product::<usize>());
        let run = all / factors;
        let mut len = run - range.start % run;
        for factor in (scale.stored).read(range.start / run..range.end.div_ceil(run))? {
            let (part, rest) = values.split_at_mut(len.min(values.len()));
            part.iter_mut().for_each(|value| *value *= factor);
            (values, len) = (rest, run);
        }
        Ok(())
    }
}

/// How many values `shape` has, unless that overflows.
fn count(shape: &[usize]) -> Option<usize> {
    shape.iter().copied().try_fold(1, usize::checked_mul)
}
