//! What stands behind a ggml buffer.
//!
//! ggml's addresses in these buffers are only offsets, since the CPU may use the bytes only under a guard.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use heterovdiff_device::program::{Matrix, limits};
use heterovdiff_device::{Buffer, Device};

use crate::ffi::Node;
use crate::{Error, Result};

/// Weights are widened to FP32 this many rows at a time, which is one tile.
const BAND: usize = 32;

/// How a buffer keeps its tensors. Each has a buffer type of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// As ggml lays them out: activations, gains and the key-value cache.
    Plain,
    /// The weights of matrix products, in INT8 tiles.
    Tiles,
}

pub struct Storage {
    contents: Contents,
    /// Why a write failed. ggml's writes return nothing, so graphs that use the buffer fail instead.
    fault: OnceLock<String>,
}

enum Contents {
    Plain(Buffer),
    Tiles(Mutex<Tiles>),
}

/// ggml sets aside at least a tensor's own size, which is twice its tiles' in F16. So the matrices
/// are packed anew, and their memory is taken once all are known.
struct Tiles {
    device: Device,
    /// The size of ggml's buffer.
    bytes: usize,
    /// By their offsets in ggml's buffer.
    matrices: HashMap<usize, Matrix>,
    end: usize,
    buffer: Option<Buffer>,
}

impl Storage {
    pub fn new(device: &Device, format: Format, bytes: usize) -> Result<Self> {
        let contents = match format {
            Format::Plain if bytes > limits::END => {
                let rule =
                    format!("a buffer of {bytes} bytes passes the 2 GiB that a program reaches");
                return Err(Error::Invalid(rule));
            }
            Format::Plain => Contents::Plain(device.allocate(bytes)?),
            Format::Tiles => Contents::Tiles(Mutex::new(Tiles {
                device: device.clone(),
                bytes,
                matrices: HashMap::new(),
                end: 0,
                buffer: None,
            })),
        };
        let fault = OnceLock::new();
        Ok(Self { contents, fault })
    }

    /// Takes note of a tensor that ggml has placed here.
    pub fn add(&self, tensor: Node<'_>) -> Result<()> {
        match &self.contents {
            Contents::Tiles(tiles) if !tensor.is_view() => lock(tiles).add(tensor),
            _ => Ok(()),
        }
    }

    /// Makes all later graphs that use it fail.
    pub fn spoil(&self, cause: &Error) {
        self.fault.get_or_init(|| cause.to_string());
    }

    /// Its bytes, if they are plain.
    pub fn plain(&self) -> Result<&Buffer> {
        self.check()?;
        match &self.contents {
            Contents::Plain(buffer) => Ok(buffer),
            Contents::Tiles(_) => Err(Error::Invalid(
                "tiles serve only as a product's weights".into(),
            )),
        }
    }

    /// Where the tiles of `tensor` are.
    pub fn matrix(&self, tensor: Node<'_>) -> Result<(Buffer, Matrix)> {
        self.check()?;
        match &self.contents {
            Contents::Plain(_) => Err(Error::Unsupported),
            Contents::Tiles(tiles) => lock(tiles).find(tensor),
        }
    }

    /// Sets the bytes of `tensor` from `offset` on.
    pub fn write(&self, tensor: Node<'_>, offset: usize, bytes: &[u8]) -> Result<()> {
        let start = tensor.offset() + offset;
        if let Contents::Plain(buffer) = &self.contents {
            buffer.write()?[start..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        let root = tensor.root();
        let (start, row) = (start - root.offset(), root.row_bytes());
        if !start.is_multiple_of(row) || !bytes.len().is_multiple_of(row) {
            return Err(Error::of(&root.name(), "weights must be set in whole rows"));
        }
        let (buffer, matrix) = self.matrix(root)?;
        quantise(root, &matrix, &mut buffer.write()?, start / row, bytes)
    }

    /// Gets the bytes of `tensor` from `offset` on. Tiles give their rounded weights, in its type.
    pub fn read(&self, tensor: Node<'_>, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let start = tensor.offset() + offset;
        if let Contents::Plain(buffer) = &self.contents {
            bytes.copy_from_slice(&buffer.read()?[start..][..bytes.len()]);
            return Ok(());
        }
        let root = tensor.root();
        let (start, row) = (start - root.offset(), root.row_bytes());
        let (buffer, matrix) = self.matrix(root)?;
        let (tiles, mut weights) = (buffer.read()?, vec![0.0; matrix.inputs]);
        let mut rows = Vec::new();
        for output in start / row..(start + bytes.len()).div_ceil(row) {
            let found = matrix.dequantise_output(&tiles, output, &mut weights);
            found.map_err(|cause| Error::of(&root.name(), cause))?;
            rows.extend(root.kind().encode(&weights)?);
        }
        bytes.copy_from_slice(&rows[start % row..][..bytes.len()]);
        Ok(())
    }

    /// Sets every byte.
    pub fn clear(&self, byte: u8) -> Result<()> {
        match &self.contents {
            Contents::Tiles(tiles) if byte == 0 => {
                if let Some(buffer) = &lock(tiles).buffer {
                    buffer.write()?.fill(0);
                }
            }
            _ => self.plain()?.write()?.fill(byte),
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let fault = self.fault.get();
        fault.map_or(Ok(()), |cause| {
            Err(Error::of("its buffer could not be filled", cause))
        })
    }
}

impl Tiles {
    fn add(&mut self, tensor: Node<'_>) -> Result<()> {
        let refuse = |rule| Error::of(&tensor.name(), rule);
        let matrix = matrix_of(tensor).ok_or_else(|| refuse("it is no matrix of a known type"))?;
        if self.buffer.is_some() {
            return Err(refuse(
                "all weights of a buffer must be placed before any is set",
            ));
        }
        let matrix = matrix.at(self.end);
        self.matrices.insert(tensor.offset(), matrix);
        self.end = matrix.bytes().end;
        // Taking the memory with the last tensor lets a lack of it fail the allocation.
        if tensor.offset() + tiled_size(tensor) + Matrix::ALIGN > self.bytes {
            self.find(tensor)?;
        }
        Ok(())
    }

    fn find(&mut self, tensor: Node<'_>) -> Result<(Buffer, Matrix)> {
        let matrix = *self
            .matrices
            .get(&tensor.offset())
            .ok_or(Error::Unsupported)?;
        let buffer = self
            .buffer
            .take()
            .map_or_else(|| self.device.allocate(self.end), Ok)?;
        Ok((self.buffer.insert(buffer).clone(), matrix))
    }
}

fn lock(tiles: &Mutex<Tiles>) -> MutexGuard<'_, Tiles> {
    tiles.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `tensor` as a matrix at the start of slot 0, if it can become one.
pub fn matrix_of(tensor: Node<'_>) -> Option<Matrix> {
    let [inputs, outputs, 1, 1] = tensor.sizes() else {
        return None;
    };
    let suits = !tensor.is_view() && tensor.is_contiguous() && tensor.kind().is_convertible();
    suits.then(|| Matrix::new(0, inputs, outputs))
}

/// What ggml must set aside for `tensor` in a buffer of tiles.
pub fn tiled_size(tensor: Node<'_>) -> usize {
    let tiles = matrix_of(tensor).map_or(0, |matrix| matrix.bytes().len());
    tiles.max(tensor.bytes())
}

/// Makes `rows` of `tensor` the outputs of `matrix` from `first` on.
pub fn quantise(
    tensor: Node<'_>,
    matrix: &Matrix,
    tiles: &mut [u8],
    first: usize,
    rows: &[u8],
) -> Result<()> {
    for (band, rows) in rows.chunks(BAND * tensor.row_bytes()).enumerate() {
        let weights = tensor.kind().decode(rows)?;
        let stored = matrix.quantise_outputs(tiles, first + band * BAND, &weights);
        stored.map_err(|cause| Error::of(&tensor.name(), cause))?;
    }
    Ok(())
}
