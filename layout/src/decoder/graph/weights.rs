//! The decoder's weight region, which the NPU and the GPU read in place.
//!
//! Each convolution in turn has its norm's gain, if it has a norm, then for each frame that it makes
//! an INT8 matrix, the matrix's scales and a bias. A refined one then has the same again for its
//! remainders.

use alloc::vec;
use alloc::vec::Vec;
use core::iter::{once, zip};

use crate::decoder::step::channel_floats;
use crate::decoder::{Activation, Conv, Op, Program};
use crate::matrix::{round_to_level, scale_of};
use crate::{LayoutError, QuantMatrix, REGION_ALIGN, tile};

/// One operation's weights in FP32. Those of an attention are empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConvWeights {
    /// `[part][output][time][y][x][input]`.
    pub matrix: Vec<f32>,
    /// `[part][output]`.
    pub bias: Vec<f32>,
    /// `[input]`, or empty without a norm.
    pub gain: Vec<f32>,
}

impl Conv {
    /// Values in the gain.
    #[must_use]
    pub fn gain_len(&self) -> usize {
        match self.activation {
            Activation::None => 0,
            Activation::Norm | Activation::NormSilu => self.kernel.inputs,
        }
    }

    /// Where the matrix of `part` lies, if the convolution's weights start at `start`.
    pub(in crate::decoder) fn part_offset(&self, start: usize, part: usize) -> usize {
        channel_floats(start, self.gain_len()).end + part * self.kernel.bias(0).end
    }

    /// Where the remainder of `part` lies, if the convolution is refined.
    pub(in crate::decoder) fn remainder_offset(&self, start: usize, part: usize) -> usize {
        self.part_offset(start, self.frames.parts() + part)
    }

    fn store(
        &self,
        region: &mut [u8],
        start: usize,
        weights: &ConvWeights,
        is_refined: bool,
    ) -> Result<(), LayoutError> {
        let kernel = self.kernel;
        let columns = self.frames.parts() * kernel.outputs;
        let depth = kernel.taps() * kernel.inputs;
        LayoutError::check_len("decoder matrix", columns * depth, weights.matrix.len())?;
        LayoutError::check_len("decoder bias", columns, weights.bias.len())?;
        LayoutError::check_len("decoder gain", self.gain_len(), weights.gain.len())?;
        store_floats(&mut region[start..], &weights.gain)?;

        let padded_inputs = tile::padded(kernel.inputs);
        let mut padded = vec![0.0; kernel.outputs * kernel.taps() * padded_inputs];
        let matrices = weights.matrix.chunks(kernel.outputs * depth);
        for (part, (matrix, bias)) in matrices
            .zip(weights.bias.chunks(kernel.outputs))
            .enumerate()
        {
            for (to, from) in padded
                .chunks_mut(padded_inputs)
                .zip(matrix.chunks(kernel.inputs))
            {
                to[..kernel.inputs].copy_from_slice(from);
            }
            let offset = self.part_offset(start, part);
            let layout = kernel.matrix(offset);
            layout.quantise(region, &padded, layout.inputs)?;
            store_floats(&mut region[kernel.bias(offset)], bias)?;
            if is_refined {
                padded.chunks_mut(layout.inputs).for_each(keep_remainder);
                let remainder = kernel.matrix(self.remainder_offset(start, part));
                remainder.quantise(region, &padded, layout.inputs)?;
            }
        }
        Ok(())
    }

    fn load(
        &self,
        region: &[u8],
        start: usize,
        is_refined: bool,
    ) -> Result<ConvWeights, LayoutError> {
        let kernel = self.kernel;
        let part_len = kernel.outputs * kernel.taps() * kernel.inputs;
        let mut weights = ConvWeights {
            matrix: vec![0.0; self.frames.parts() * part_len],
            bias: vec![0.0; self.frames.parts() * kernel.outputs],
            gain: floats(&region[start..], self.gain_len()).collect(),
        };
        let biases = weights.bias.chunks_mut(kernel.outputs);
        for (part, (sums, bias)) in weights.matrix.chunks_mut(part_len).zip(biases).enumerate() {
            let remainder = is_refined.then(|| self.remainder_offset(start, part));
            for offset in once(self.part_offset(start, part)).chain(remainder) {
                self.add_matrix(kernel.matrix(offset).view(region)?, sums);
                let stored = floats(&region[kernel.bias(offset)], kernel.outputs);
                zip(&mut *bias, stored).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(weights)
    }

    /// Adds the values of `matrix`, without its padding, to `sums`.
    fn add_matrix(&self, matrix: QuantMatrix<'_>, sums: &mut [f32]) {
        let (inputs, taps) = (self.kernel.inputs, self.kernel.taps());
        for (index, sums) in sums.chunks_mut(inputs).enumerate() {
            let (output, first) = (index / taps, index % taps * tile::padded(inputs));
            for (sum, input) in zip(sums, first..) {
                *sum += f32::from(matrix.level(input, output)) * matrix.scales[output];
            }
        }
    }
}

/// Leaves of one output's weights what INT8 loses.
fn keep_remainder(row: &mut [f32]) {
    let scale = scale_of(row);
    if scale.is_normal() {
        for weight in row {
            *weight -= f32::from(round_to_level(*weight / scale)) * scale;
        }
    }
}

fn floats(bytes: &[u8], count: usize) -> impl Iterator<Item = f32> {
    let words = bytes.as_chunks().0.iter().take(count);
    words.map(|&word| f32::from_le_bytes(word))
}

fn store_floats(bytes: &mut [u8], values: &[f32]) -> Result<(), LayoutError> {
    for (slot, value) in bytes.chunks_exact_mut(size_of::<f32>()).zip(values) {
        if !value.is_finite() {
            return Err(LayoutError::NotFinite("decoder weights"));
        }
        slot.copy_from_slice(&value.to_le_bytes());
    }
    Ok(())
}

impl Program {
    /// Where each operation's weights start, and lastly where they all end.
    pub(in crate::decoder) fn weight_starts(&self) -> Vec<usize> {
        let mut starts = vec![0];
        for (index, op) in self.ops().iter().enumerate() {
            starts.push(match op {
                Op::Conv(conv) if self.refined.contains(&index) => {
                    conv.remainder_offset(starts[index], conv.frames.parts())
                }
                Op::Conv(conv) => conv.part_offset(starts[index], conv.frames.parts()),
                Op::Attention(_) => starts[index],
            });
        }
        starts
    }

    /// Bytes in the weight region, a multiple of [`REGION_ALIGN`].
    #[must_use]
    pub fn weights_len(&self) -> usize {
        self.weight_starts()[self.ops().len()].next_multiple_of(REGION_ALIGN)
    }

    /// At least the bytes of the weights in FP32, in which a refined convolution is one matrix.
    #[doc(hidden)]
    #[must_use]
    pub fn fp32_bytes(&self) -> u64 {
        let plain = self.clone().with_refined(|_| false);
        size_of::<f32>() as u64 * plain.weights_len() as u64
    }

    /// Fills the weight region, asking `weights_of` for one convolution at a time, by its index.
    ///
    /// # Errors
    /// If `weights_of` fails, a length is wrong or a value is not finite.
    pub fn store_weights<E: From<LayoutError>>(
        &self,
        region: &mut [u8],
        mut weights_of: impl FnMut(usize) -> Result<ConvWeights, E>,
    ) -> Result<(), E> {
        self.check_region(region)?;
        region.fill(0);
        for (index, (op, start)) in self.ops().iter().zip(self.weight_starts()).enumerate() {
            if let Op::Conv(conv) = op {
                let is_refined = self.refined.contains(&index);
                conv.store(region, start, &weights_of(index)?, is_refined)?;
            }
        }
        Ok(())
    }

    /// Dequantises the weight region, with one entry for each operation.
    ///
    /// # Errors
    /// If the region has another length or is not aligned to 4 bytes.
    pub fn load_weights(&self, region: &[u8]) -> Result<Vec<ConvWeights>, LayoutError> {
        self.check_region(region)?;
        let load = |(index, (op, start)): (usize, (&Op, usize))| match op {
            Op::Conv(conv) => conv.load(region, start, self.refined.contains(&index)),
            Op::Attention(_) => Ok(ConvWeights::default()),
        };
        self.ops()
            .iter()
            .zip(self.weight_starts())
            .enumerate()
            .map(load)
            .collect()
    }

    fn check_region(&self, region: &[u8]) -> Result<(), LayoutError> {
        LayoutError::check_len("decoder weight region", self.weights_len(), region.len())
    }
}
