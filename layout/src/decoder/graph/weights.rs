//! The decoder's weight region, which the NPU and the GPU read in place.
//!
//! Each convolution in turn has its norm's gain, if it has a norm, then for each frame that it makes
//! an INT8 matrix, the matrix's scales and a bias.

use alloc::vec;
use alloc::vec::Vec;

use crate::decoder::step::channel_floats;
use crate::decoder::{Activation, Conv, Op, Program};
use crate::{LayoutError, REGION_ALIGN, tile};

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

    fn store(
        &self,
        region: &mut [u8],
        start: usize,
        weights: &ConvWeights,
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
        }
        Ok(())
    }

    fn load(&self, region: &[u8], start: usize) -> Result<ConvWeights, LayoutError> {
        let kernel = self.kernel;
        let mut weights = ConvWeights::default();
        weights
            .gain
            .extend(floats(&region[start..], self.gain_len()));
        for part in 0..self.frames.parts() {
            let offset = self.part_offset(start, part);
            let matrix = kernel.matrix(offset).view(region)?;
            for (output, scale) in matrix.scales[..kernel.outputs].iter().enumerate() {
                for tap in (0..matrix.inputs).step_by(tile::padded(kernel.inputs)) {
                    let quantised =
                        (tap..tap + kernel.inputs).map(|input| matrix.level(input, output));
                    (weights.matrix).extend(quantised.map(|value| f32::from(value) * scale));
                }
            }
            (weights.bias).extend(floats(&region[kernel.bias(offset)], kernel.outputs));
        }
        Ok(weights)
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
                conv.store(region, start, &weights_of(index)?)?;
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
        let load = |(op, start): (&Op, usize)| match op {
            Op::Conv(conv) => conv.load(region, start),
            Op::Attention(_) => Ok(ConvWeights::default()),
        };
        self.ops()
            .iter()
            .zip(self.weight_starts())
            .map(load)
            .collect()
    }

    fn check_region(&self, region: &[u8]) -> Result<(), LayoutError> {
        LayoutError::check_len("decoder weight region", self.weights_len(), region.len())
    }
}
