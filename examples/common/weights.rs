//! Moves a model's weights into a device's buffers.

use std::ops::Range;

use anyhow::{Context, Result};
use heterovdiff_device::program::{Element, Gemm, Matrix, Program, Shape, Tensor};
use heterovdiff_device::{Buffer, Device};

use crate::Folder;

/// A buffer is closed once it has this much. None may pass 2 GiB.
const BUFFER_BYTES: usize = 128 << 20;

/// Loads tensors as a program names them, one after another, and says where each lies.
pub struct Weights<'a> {
    folder: &'a Folder,
    device: &'a Device,
    first_slot: usize,
    buffers: Vec<Buffer>,
    /// The contents of the next buffer.
    pending: Vec<u8>,
}

impl<'a> Weights<'a> {
    /// The weights will take the slots from `first_slot` on.
    pub fn new(folder: &'a Folder, device: &'a Device, first_slot: usize) -> Self {
        Self {
            folder,
            device,
            first_slot,
            buffers: Vec::new(),
            pending: Vec::new(),
        }
    }

    /// The linear layer `name` applied to `input`, with INT8 weights and any bias that it has.
    pub fn linear(&mut self, name: &str, input: Tensor, outputs: usize) -> Result<Gemm> {
        let (weight, bias) = (format!("{name}.weight"), format!("{name}.bias"));
        let inputs = input.shape.width();
        let values = self.folder.tensor(&weight, &[outputs, inputs])?;
        let (slot, bytes) = self.reserve(Matrix::new(0, inputs, outputs).bytes().len())?;
        let matrix = Matrix::new(slot, inputs, outputs).at(bytes.start);
        let quantised = matrix.quantise(&mut self.pending, &values);
        quantised.with_context(|| format!("cannot quantise {weight}"))?;

        let gemm = Gemm::new(input, matrix);
        Ok(match self.folder.contains(&bias) {
            true => gemm.with_bias(self.vector(&bias, outputs)?),
            false => gemm,
        })
    }

    /// The vector `name`, in F32.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Tensor> {
        let values = self.folder.tensor(name, &[len])?;
        let (slot, bytes) = self.reserve(size_of_val(&values[..]))?;
        self.pending[bytes.clone()].copy_from_slice(bytemuck::cast_slice(&values));
        Ok(Tensor::new(slot, Element::F32, Shape::vector(len)).at(bytes.start))
    }

    /// A buffer for each slot: new ones of the sizes that `program` needs, then the weights.
    pub fn into_buffers(mut self, program: Program<'_>) -> Result<Vec<Buffer>> {
        self.upload()?;
        let allocate = |slot| Ok(self.device.allocate(program.buffer_bytes(slot))?);
        let weights = self.buffers.into_iter().map(Ok);
        (0..self.first_slot).map(allocate).chain(weights).collect()
    }

    /// A slot, and free bytes of its buffer.
    fn reserve(&mut self, bytes: usize) -> Result<(usize, Range<usize>)> {
        if self.pending.len() >= BUFFER_BYTES {
            self.upload()?;
        }
        let start = self.pending.len().next_multiple_of(Matrix::ALIGN);
        self.pending.resize(start + bytes, 0);
        Ok((self.first_slot + self.buffers.len(), start..start + bytes))
    }

    fn upload(&mut self) -> Result<()> {
        let buffer = self.device.allocate(self.pending.len())?;
        buffer.write()?.copy_from_slice(&self.pending);
        self.buffers.push(buffer);
        self.pending.clear();
        Ok(())
    }
}
