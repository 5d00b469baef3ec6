//! Where a convolution's weights lie in a checkpoint, and how they are reordered.

use std::ops::Range;

use heterovdiff_layout::decoder::{Conv, ConvWeights, Kernel, needs_remainder};

use crate::files::Tensors;
use crate::{Error, Result};

/// How PyTorch holds the weight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Axes {
    /// `[output][input][time][y][x]`, the oldest frame first.
    Volume,
    /// `[output][time][input][y][x]`: a 2-D convolution of joined frames, the newest first.
    Plane,
}

/// The tensors of one convolution.
pub(super) struct Layer {
    /// Without `.weight` or `.bias`.
    pub(super) name: String,
    axes: Axes,
    kernel: Kernel,
    /// The stored outputs that it uses.
    outputs: usize,
    /// The stored outputs before and after those.
    pub(super) unused: [usize; 2],
    /// The name of the norm before it.
    pub(super) norm: Option<String>,
    pub(super) has_bias: bool,
    /// Whether results from 0 to 1 are stretched to the program's range, from -1 to 1.
    pub(super) stretched: bool,
}

impl Layer {
    pub(super) fn new(name: String, axes: Axes, conv: &Conv) -> Self {
        Self {
            name,
            axes,
            kernel: conv.kernel,
            outputs: conv.frames.parts() * conv.kernel.outputs,
            unused: [0; 2],
            norm: None,
            has_bias: true,
            stretched: false,
        }
    }

    fn tensor(&self, ending: &str) -> String {
        format!("{}.{ending}", self.name)
    }

    /// Checks the shapes without reading a value.
    pub(super) fn check(&self, tensors: &Tensors) -> Result<()> {
        let Kernel {
            time, side, inputs, ..
        } = self.kernel;
        let stored = self.unused[0] + self.outputs + self.unused[1];
        let (weight, gain): (_, &[usize]) = match self.axes {
            Axes::Volume => (vec![stored, inputs, time, side, side], &[inputs, 1, 1, 1]),
            Axes::Plane => (vec![stored, time * inputs, side, side], &[inputs, 1, 1]),
        };
        tensors.check(&self.tensor("weight"), &weight)?;
        if self.has_bias {
            tensors.check(&self.tensor("bias"), &[stored])?;
        }
        (self.gain()).map_or(Ok(()), |name| tensors.check(&name, gain))
    }

    fn gain(&self) -> Option<String> {
        self.norm.as_ref().map(|norm| format!("{norm}.gamma"))
    }

    fn rows(&self) -> Range<usize> {
        self.unused[0]..self.unused[0] + self.outputs
    }

    /// Whether INT8 serves it badly. The order of its weights and their stretching make no difference.
    pub(super) fn needs_remainder(&self, tensors: &Tensors) -> Result<bool> {
        let matrix = tensors.read_rows(&self.tensor("weight"), self.rows())?;
        let depth = self.kernel.taps() * self.kernel.inputs;
        Ok(needs_remainder(&matrix, depth))
    }

    pub(super) fn read(&self, tensors: &Tensors) -> Result<ConvWeights> {
        let rows = self.rows();
        let mut weights = ConvWeights {
            matrix: self.reordered(&tensors.read_rows(&self.tensor("weight"), rows.clone())?),
            bias: vec![0.0; self.outputs],
            gain: Vec::new(),
        };
        if self.has_bias {
            weights.bias = tensors.read_rows(&self.tensor("bias"), rows)?;
        }
        if let Some(gain) = self.gain() {
            weights.gain = tensors.read_rows(&gain, 0..self.kernel.inputs)?;
        }
        if self.stretched {
            weights.matrix.iter_mut().for_each(|weight| *weight *= 2.0);
            weights.bias.iter_mut().for_each(|b| *b = 2.0 * *b - 1.0);
        }
        Ok(weights)
    }

    fn reordered(&self, stored: &[f32]) -> Vec<f32> {
        let Kernel {
            time, side, inputs, ..
        } = self.kernel;
        let (area, taps) = (side * side, self.kernel.taps());
        let mut matrix = Vec::with_capacity(stored.len());
        for output in stored.chunks(taps * inputs) {
            for tap in 0..taps {
                let (first, stride) = match self.axes {
                    Axes::Volume => (tap, taps),
                    Axes::Plane => ((time - 1 - tap / area) * inputs * area + tap % area, area),
                };
                matrix.extend(output[first..].iter().step_by(stride).take(inputs));
            }
        }
        matrix
    }
}

/// The outputs of the convolution `name`.
pub(super) fn outputs_of(tensors: &Tensors, name: &str) -> Result<usize> {
    let name = format!("{name}.weight");
    let outputs = tensors.shape(&name)?.first().copied();
    outputs.ok_or_else(|| Error::invalid(format!("{}: {name} is a scalar", tensors.label())))
}
