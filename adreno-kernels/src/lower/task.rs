//! Tasks: what operations become once they are fused. Each is one kernel's work, or attention's.
//!
//! A task's tensors are the program's, with two changes. A cache is a plain FP16 tensor. A local is
//! FP16 or FP32, and is numbered by the task that makes it. Its rows are `strides[1]` values apart,
//! with no gap between batches at any length.

use std::ops::RangeInclusive;

use heterovdiff_layout::program::{Attention, Matrix, Norm, Op, Tensor};

use crate::rows::NARROW_ROW_BYTES;

#[derive(Clone, Copy, Debug)]
pub(super) struct Task {
    /// The operation that is blamed for its faults.
    pub operation: usize,
    pub work: Work,
    pub output: Tensor,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    /// A row operation, on the strided kernels.
    Rows(Op),
    /// A copy to a local, with zeros up to the start of the next row.
    Pad(Tensor),
    Append(Tensor),
    /// RMS norm and then RoPE, on the tuned kernel.
    Normalise {
        input: Tensor,
        gain: Tensor,
        eps: f32,
        table: Option<Tensor>,
    },
    /// The input of one or more GEMMs, after its norm. The output stands for INT8 panels.
    Quantise {
        input: Tensor,
        norm: Option<Norm>,
    },
    Gemm(Linear),
    Attention(Attention),
    /// A pool, an unpool or a select.
    Groups(Op),
}

/// `residual + gate * gelu(panels x weights + bias + adapter)`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Linear {
    pub panels: Tensor,
    pub weights: Matrix,
    pub bias: Option<Tensor>,
    pub adapter: Option<[Matrix; 2]>,
    pub gelu: bool,
    pub gate: Option<Tensor>,
    pub residual: Option<Tensor>,
}

impl Work {
    pub fn inputs(&self) -> Vec<Tensor> {
        let some = |tensors: [Option<Tensor>; 4]| tensors.into_iter().flatten().collect();
        match *self {
            Self::Rows(op) | Self::Groups(op) => op.inputs().map(|(_, input)| input).collect(),
            Self::Pad(input) | Self::Append(input) => vec![input],
            Self::Normalise {
                input, gain, table, ..
            } => some([Some(input), Some(gain), table, None]),
            Self::Quantise { input, norm } => {
                let [gain, bias] = norm.map_or([None; 2], |norm| [norm.gain, norm.bias]);
                some([Some(input), gain, bias, None])
            }
            Self::Gemm(it) => some([Some(it.panels), it.bias, it.gate, it.residual]),
            Self::Attention(it) => Self::Rows(it.into()).inputs(),
        }
    }

    pub fn matrices(&self) -> Vec<Matrix> {
        match *self {
            Self::Gemm(it) => it
                .adapter
                .into_iter()
                .flatten()
                .chain([it.weights])
                .collect(),
            _ => Vec::new(),
        }
    }
}

impl Task {
    pub const fn makes_panels(&self) -> bool {
        matches!(self.work, Work::Quantise { .. })
    }

    /// Bytes of a row of its output, if that is a local.
    pub const fn row_bytes(&self) -> usize {
        let value_bytes = if self.makes_panels() {
            1
        } else {
            self.output.element.bytes()
        };
        let bytes = self.output.strides[1] * value_bytes;
        // A narrow row's list of outliers is the larger of its two buffers.
        if self.makes_panels() && bytes < NARROW_ROW_BYTES {
            NARROW_ROW_BYTES
        } else {
            bytes
        }
    }

    /// The most rows of its output.
    pub const fn rows(&self) -> usize {
        self.output.shape.batches * self.output.shape.tokens.most()
    }
}

/// The last task that reads each task's output, if that is a local.
#[derive(Clone, Debug)]
pub(super) struct Lives(Vec<usize>);

impl Lives {
    pub fn of(tasks: &[Task]) -> Self {
        let mut last: Vec<usize> = (0..tasks.len()).collect();
        for (reader, task) in tasks.iter().enumerate() {
            for maker in task.work.inputs().iter().filter_map(Tensor::maker) {
                last[maker] = reader;
            }
        }
        Self(last)
    }

    /// The tasks from a local's maker to its last reader.
    pub fn span(&self, local: usize) -> RangeInclusive<usize> {
        local..=self.0[local]
    }
}
