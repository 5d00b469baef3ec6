//! What `torch.save` writes: a ZIP archive of one pickle, and of the storages that its tensors view.
//!
//! A tensor's name is the keys that lead to it, joined by dots.

use std::collections::HashMap;

use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ZipLocator};
use safetensors::Dtype;

use super::Index;
use super::pickle::{self, Id, Object, View};
use crate::files::stored::{Axis, Stored};
use crate::files::{Blob, Tensor};
use crate::{Error, Result};

const MAX_PICKLE: u64 = 16 << 20;
const MAX_ENTRIES: usize = 1 << 17;
const MAX_DEPTH: usize = 32;
/// Shared containers can make a short pickle list its tensors endlessly. So each visit to an object
/// costs its name's length, and a little more, out of this.
const NAME_BUDGET: usize = 16 << 20;
const VISIT_COST: usize = 32;
/// A view may repeat its storage's elements, as `expand` does, until it has this many.
const MAX_EXPANDED: usize = 1 << 16;
/// Where training frameworks put the weights.
const STATE_DICT: &str = "state_dict.";
/// A number under one of these, at the top or in a config there, is the alpha of a whole LoRA. It
/// becomes metadata, as in safetensors.
const ALPHA_KEYS: [&str; 3] = ["alpha", "lora_alpha", "network_alpha"];

pub(super) fn read_index(file: &Blob) -> Result<Index> {
    let label = file.label();
    let entries = read_entries(file)?;
    let Some(pickle) = entries.get("data.pkl") else {
        let message = format!("{label} is a ZIP archive, but no PyTorch file: unpack it");
        return Err(Error::unsupported(message));
    };
    if let Some(order) = entries.get("byteorder")
        && order.prefix(8)? != b"little"
    {
        let message = format!("{label} is big-endian, which is not read; save it as safetensors");
        return Err(Error::unsupported(message));
    }
    let pickle = pickle.to_vec_within(MAX_PICKLE)?;
    let (objects, root) = pickle::parse(label, &pickle)?;
    let mut walk = Walk {
        label,
        entries: &entries,
        objects: &objects,
        budget: NAME_BUDGET,
        tensors: Vec::new(),
        notes: HashMap::new(),
    };
    walk.visit(root, "", 0)?;
    let mut tensors = walk.tensors;
    if tensors.iter().all(|(name, _)| name.starts_with(STATE_DICT)) {
        for (name, _) in &mut tensors {
            name.drain(..STATE_DICT.len());
        }
    }
    Ok(Index {
        tensors,
        notes: walk.notes,
    })
}

/// The archive's files, by their names within its one folder.
fn read_entries(file: &Blob) -> Result<HashMap<String, Blob>> {
    let label = file.label();
    let damaged = |why| Error::damaged(label, format!("it is truncated or not valid ZIP: {why}"));
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let archive = ZipLocator::new().locate_in_reader(file.reader(), &mut buffer, file.len());
    let archive = archive.map_err(|(_, why)| damaged(why))?;
    let (mut records, mut entries) = (archive.entries(&mut buffer), HashMap::new());
    while let Some(record) = records.next_entry().map_err(damaged)? {
        if record.compression_method() != CompressionMethod::STORE {
            return Err(Error::unsupported(format!(
                "{label} is a compressed archive, which torch.save does not write: unpack it, or \
                 save the weights again"
            )));
        }
        let entry = archive.get_entry(record.wayfinder()).map_err(damaged)?;
        let (start, end) = entry.compressed_data_range();
        let path = String::from_utf8_lossy(record.file_path().as_bytes());
        if let Some((_, name)) = path.split_once('/') {
            entries.insert(name.to_owned(), file.slice(start, end.wrapping_sub(start))?);
        }
        if entries.len() > MAX_ENTRIES {
            return Err(Error::damaged(label, "it has too many entries"));
        }
    }
    Ok(entries)
}

struct Walk<'a> {
    label: &'a str,
    entries: &'a HashMap<String, Blob>,
    objects: &'a [Object<'a>],
    budget: usize,
    tensors: Vec<(String, Tensor)>,
    notes: HashMap<String, String>,
}

impl Walk<'_> {
    fn visit(&mut self, id: Id, name: &str, depth: usize) -> Result<()> {
        let budget = self.budget.checked_sub(name.len() + VISIT_COST);
        self.budget = (budget.filter(|_| depth <= MAX_DEPTH))
            .ok_or_else(|| Error::damaged(self.label, "its containers nest without end"))?;
        let child = |key: &str| match name {
            "" => key.to_owned(),
            _ => format!("{name}.{key}"),
        };
        match &self.objects[id] {
            Object::Dictionary(items) => {
                for &[key, value] in items.as_chunks().0 {
                    let name = match self.objects[key] {
                        Object::Text(key) => child(key),
                        Object::Integer(key) => child(&key.to_string()),
                        _ => child("?"),
                    };
                    self.visit(value, &name, depth + 1)?;
                    match self.objects[key] {
                        Object::Text(key) if depth <= 1 && ALPHA_KEYS.contains(&key) => {
                            self.note_alpha(key, value);
                        }
                        _ => self.keep_if_factor(value, name),
                    }
                }
            }
            Object::Sequence(items) => {
                for (index, &item) in items.iter().enumerate() {
                    self.visit(item, &child(&index.to_string()), depth + 1)?;
                }
            }
            Object::Tensor(view) => {
                let storage = self.entries.get(&format!("data/{}", view.storage));
                let stored = storage.and_then(|storage| locate(view, storage));
                let stored = stored.ok_or_else(|| {
                    Error::damaged(self.label, format!("{name} does not fit its storage"))
                })?;
                self.budget = self
                    .budget
                    .saturating_sub(view.storage.len() + size_of::<Tensor>());
                let tensor = Tensor::new(name, view.shape.clone(), stored);
                self.tensors.push((name.to_owned(), tensor));
            }
            _ => {}
        }
        Ok(())
    }

    fn number(&self, id: Id) -> Option<f64> {
        match self.objects[id] {
            Object::Integer(value) => Some(value as f64),
            Object::Float(value) => Some(value),
            _ => None,
        }
    }

    /// Values that differ under one key make a note that is no number, which its reader reports.
    fn note_alpha(&mut self, key: &str, id: Id) {
        if let Some(value) = self.number(id).map(|value| value.to_string()) {
            let note = self.notes.entry(key.into()).or_insert(value.clone());
            if *note != value {
                *note = "several numbers".into();
            }
        }
    }

    /// Plain numbers are passed over, except a layer's scale or a LoRA's alpha, which become tensors.
    fn keep_if_factor(&mut self, id: Id, name: String) {
        let Some(value) = self.number(id) else { return };
        let endings = [".alpha", ".lora_alpha", ".weight_scale", ".scale_weight"];
        if endings.iter().any(|ending| name.ends_with(ending)) {
            let bytes = Blob::in_memory(self.label, value.to_le_bytes());
            let tensor = Tensor::new(&name, Vec::new(), Stored::plain(Dtype::F64, bytes));
            self.tensors.push((name, tensor));
        }
    }
}

/// The part of `storage` that `view` shows. `None` if it reaches outside.
fn locate(view: &View<'_>, storage: &Blob) -> Option<Stored> {
    if view.shape.contains(&0) {
        return Some(Stored::plain(view.dtype, storage.slice(0, 0).ok()?));
    }
    let axes = view.shape.iter().zip(&view.strides);
    let axes = axes.map(|(&len, &stride)| Axis { len, stride });
    let mut axes = Vec::from_iter(axes.filter(|axis| axis.len > 1));
    let (mut count, mut span, mut is_row_major) = (1, 1_usize, true);
    for axis in axes.iter().rev() {
        is_row_major &= axis.stride == count;
        count = count.checked_mul(axis.len)?;
        span = span.checked_add((axis.len - 1).checked_mul(axis.stride)?)?;
    }
    if is_row_major {
        axes.clear();
    }
    let in_bytes = |elements: usize| (elements as u64).checked_mul(view.dtype.bitsize() as u64 / 8);
    let bytes = storage
        .slice(in_bytes(view.offset)?, in_bytes(span)?)
        .ok()?;
    (count <= span.max(MAX_EXPANDED)).then(|| Stored {
        axes,
        ..Stored::plain(view.dtype, bytes)
    })
}
