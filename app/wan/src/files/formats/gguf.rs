//! GGUF, as llama.cpp, ComfyUI-GGUF and stable-diffusion.cpp write it.

use std::collections::HashMap;

use anamnesis::{
    AnamnesisError, GgufMetadataValue as Value, GgufTensorInfo, GgufType, ParseLimits,
    parse_gguf_front_matter_from_reader_with_limits,
};
use safetensors::Dtype;

use super::{EMBEDDED_TOKENIZER, Index, vocabulary};
use crate::error::excerpt;
use crate::files::stored::{Encoding, Stored};
use crate::files::{Blob, Tensor};
use crate::{Error, Result};

pub(super) type Metadata = HashMap<String, Value>;

/// umT5's vocabulary takes about 15 MiB.
const LIMITS: ParseLimits = ParseLimits::unbounded()
    .with_max_single_alloc(32 << 20)
    .with_max_total_bytes(128 << 20);

pub(super) fn read_index(file: &Blob) -> Result<Index> {
    let label = file.label();
    let header = parse_gguf_front_matter_from_reader_with_limits(file.reader(), &LIMITS);
    let header = header.map_err(|why| match why {
        AnamnesisError::Unsupported { detail, .. } => {
            let detail = excerpt(detail, 160);
            Error::unsupported(format!("{label} is GGUF of a kind not read: {detail}"))
        }
        why => Error::damaged(label, format!("it is truncated or not valid GGUF: {why}")),
    })?;
    let mut index = Index::default();
    for info in &header.tensor_infos {
        let bytes = file.slice(info.data_offset, info.byte_len.unwrap_or(0))?;
        let shape = shape(info, &header.metadata).ok_or_else(|| {
            let reason = format!("the orig_shape of {} does not fit it", info.name);
            Error::damaged(label, reason)
        })?;
        let tensor = Tensor::new(&info.name, shape, Stored::new(encoding(info.dtype), bytes));
        index.tensors.push((info.name.clone(), tensor));
    }
    if let Some(model) = vocabulary::as_sentencepiece(label, &header.metadata)? {
        let shape = vec![model.len()];
        let stored = Stored::plain(Dtype::U8, Blob::in_memory(label, model));
        let tensor = Tensor::new(EMBEDDED_TOKENIZER, shape, stored);
        index.tensors.push((EMBEDDED_TOKENIZER.into(), tensor));
    }
    let note = |(key, value)| match value {
        Value::String(text) => Some((key, text)),
        Value::U32(number) => Some((key, number.to_string())),
        Value::F32(number) => Some((key, number.to_string())),
        _ => None,
    };
    index.notes = header.metadata.into_iter().filter_map(note).collect();
    Ok(index)
}

fn encoding(kind: GgufType) -> Encoding {
    Encoding::Plain(match kind {
        GgufType::F16 => Dtype::F16,
        GgufType::BF16 => Dtype::BF16,
        GgufType::F32 => Dtype::F32,
        GgufType::F64 => Dtype::F64,
        GgufType::I8 => Dtype::I8,
        GgufType::I16 => Dtype::I16,
        GgufType::I32 => Dtype::I32,
        GgufType::I64 => Dtype::I64,
        _ => return Encoding::Blocks(kind),
    })
}

/// GGUF lists the innermost axis first. ComfyUI-GGUF may reshape a tensor to suit the blocks, and
/// then notes its true shape, outermost axis first.
fn shape(info: &GgufTensorInfo, metadata: &Metadata) -> Option<Vec<usize>> {
    let Some(original) = metadata.get(&format!("comfy.gguf.orig_shape.{}", info.name)) else {
        return Some(info.shape.iter().rev().copied().collect());
    };
    let original = original.as_array()?.as_i32_slice()?.iter();
    let shape: Vec<usize> = original
        .map(|&len| len.try_into().ok())
        .collect::<Option<_>>()?;
    let count = shape.iter().copied().try_fold(1, usize::checked_mul)?;
    (count == info.shape.iter().product::<usize>()).then_some(shape)
}
