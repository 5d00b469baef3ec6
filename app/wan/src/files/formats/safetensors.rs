//! Safetensors: a JSON header, then the tensors.

use safetensors::tensor::Metadata;

use super::Index;
use crate::files::stored::Stored;
use crate::files::{Blob, Tensor};
use crate::{Error, Result};

const MAX_HEADER: u64 = 16 << 20;

pub(super) fn read_index(file: &Blob) -> Result<Index> {
    let (data_start, header) = read_header(file)?;
    let data = file.slice(data_start, file.len() - data_start)?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let bytes = data.slice(start as u64, (end - start) as u64)?;
        let tensor = Tensor::new(&name, info.shape.clone(), Stored::plain(info.dtype, bytes));
        Ok((name, tensor))
    });
    Ok(Index {
        tensors: tensors.collect::<Result<_>>()?,
        notes: header.metadata().clone().unwrap_or_default(),
    })
}

/// Where the data starts, and the header, whose offsets and shapes agree and fill the file.
fn read_header(file: &Blob) -> Result<(u64, Metadata)> {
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
