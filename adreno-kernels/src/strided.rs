//! Tensors with any strides and element type, and the plans of `cl/row_operations.cl`.

use std::ops::Range;

use heterovdiff_layout::program::{self, Activation, Attention, Element, Norm, NormKind, Pairing};

use crate::plan::{Builder, Call, Slot};
use crate::source::Source;
use crate::tensor::View;
use crate::{Program, Tensor, Traffic};

const LANES: usize = 64;

/// A program with the definitions of `cl/strided.cl`, for kernels to follow.
pub(crate) fn base(name: &str, lanes: usize, local_bytes: usize) -> Program {
    Program::new(name, lanes, local_bytes)
        .define("LANES", lanes)
        .define("MASK_HIDES", format_args!("{:?}f", Attention::HIDDEN))
        .fragment(include_str!("cl/strided.cl"))
}

pub(crate) fn program() -> Program {
    base("row-operations", LANES, 2 * LANES * size_of::<f32>())
        .fragment(include_str!("cl/row_operations.cl"))
}

/// Batches, tokens, heads and channels in a buffer. The offset and the strides count values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided {
    pub slot: Slot,
    pub element: Element,
    pub offset: usize,
    pub sizes: [usize; 4],
    pub strides: [usize; 4],
}

impl Strided {
    /// A program's tensor at these lengths.
    pub fn of_tensor(slot: Slot, tensor: &program::Tensor, lengths: &[usize]) -> Self {
        Self {
            slot,
            element: tensor.element,
            offset: tensor.offset / tensor.element.bytes(),
            sizes: tensor.shape.at(lengths),
            strides: tensor.strides,
        }
    }

    /// The rows of `view`, each cut into `heads`.
    pub fn of_rows(view: View, heads: usize) -> Self {
        let channels = view.width / heads;
        Self {
            slot: view.slot,
            element: match view.tensor.element {
                crate::Element::F16 => Element::F16,
                crate::Element::F32 => Element::F32,
            },
            offset: view.tensor.offset,
            sizes: [1, view.rows, heads, channels],
            strides: [0, view.tensor.stride, channels, 1],
        }
    }

    /// The first `width` values of each row. The rows must be evenly spaced, with no gaps inside.
    pub fn rows(&self, width: usize) -> View {
        let ([batches, tokens, ..], [batch, token, ..]) = (self.sizes, self.strides);
        let tensor = Tensor {
            element: match self.element {
                Element::F16 => crate::Element::F16,
                _ => crate::Element::F32,
            },
            offset: self.offset,
            stride: if tokens == 1 { batch } else { token },
        };
        tensor.view(self.slot, batches * tokens, width)
    }

    /// Whether each row is adjacent values from the start of a quad, as the tuned kernels read them.
    pub fn has_plain_rows(&self) -> bool {
        let ([.., heads, channels], [batch, token, head, channel]) =
            (self.sizes, self.broadcasting());
        self.element != Element::BF16
            && (channels == 1 || channel == 1)
            && (heads == 1 || head == channels)
            && [self.offset, batch, token]
                .iter()
                .all(|values| values.is_multiple_of(4))
    }

    /// Values in a row.
    pub const fn width(&self) -> usize {
        self.sizes[2] * self.sizes[3]
    }

    /// A part of one axis. An axis of one broadcasts, and stays as it is.
    pub fn part(mut self, axis: usize, part: Range<usize>) -> Self {
        if self.sizes[axis] > 1 {
            self.offset += part.start * self.strides[axis];
            self.sizes[axis] = part.len();
        }
        self
    }

    /// The strides, with 0 for each axis of one.
    pub fn broadcasting(&self) -> [usize; 4] {
        std::array::from_fn(|axis| self.strides[axis] * usize::from(self.sizes[axis] > 1))
    }

    /// Bytes of the values alone.
    pub fn bytes(&self) -> usize {
        self.sizes.iter().product::<usize>() * self.element.bytes()
    }

    /// Bytes of the buffer up to the last value.
    pub fn end(&self) -> usize {
        let axes = self.sizes.into_iter().zip(self.strides);
        let last: usize = axes.map(|(size, stride)| (size - 1) * stride).sum();
        (self.offset + last + 1) * self.element.bytes()
    }

    /// The constant of `common.cl`.
    pub fn element_code(&self) -> usize {
        match self.element {
            Element::F16 => 0,
            Element::F32 => 1,
            Element::BF16 => 2,
            other => unreachable!("{other:?} has no constant"),
        }
    }
}

impl Call<'_> {
    /// An operand's buffer and its `STRIDES`.
    pub fn operand(self, operand: Option<Strided>) -> Self {
        match operand {
            Some(operand) => self.strided(operand, operand.end(), operand.broadcasting()),
            None => self.optional(None).words([0; 6]),
        }
    }

    fn strided(self, tensor: Strided, end: usize, strides: [usize; 4]) -> Self {
        self.buffer(tensor.slot, end)
            .words([tensor.element_code(), tensor.offset])
            .words(strides)
    }
}

/// What `combine` does, as `cl/row_operations.cl` numbers it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Combine {
    Copy,
    Add,
    Multiply,
    Exp2,
    Gelu,
    GeluTanh,
    Silu,
    Relu,
    CheckMask,
    Check,
}

impl From<Activation> for Combine {
    fn from(function: Activation) -> Self {
        match function {
            Activation::Gelu => Self::Gelu,
            Activation::GeluTanh => Self::GeluTanh,
            Activation::Silu => Self::Silu,
            Activation::Relu => Self::Relu,
            other => unreachable!("{other:?} has no kernel"),
        }
    }
}

fn traffic<const N: usize>(tensors: [Option<Strided>; N]) -> Traffic {
    Traffic::streamed(tensors.iter().flatten().map(Strided::bytes).sum())
}

impl Builder {
    /// `op` of `a`, plus or times `b`.
    pub fn combine(&mut self, op: Combine, a: Strided, b: Option<Strided>, output: Strided) {
        let channels = output.sizes[3];
        self.each_piece("combine", output.sizes, channels.div_ceil(4))
            .words([op as usize, b.is_some().into(), channels, 0])
            .operand(Some(a))
            .operand(b)
            .operand(Some(output))
            .done(0, traffic([Some(a), b, Some(output)]));
    }

    /// Copies `source` to the first `channels` of each head of `target`. The heads' other channels
    /// become zeros, and so do `tail` values after each row.
    pub fn pad(&mut self, source: Strided, channels: usize, tail: usize, target: Strided) {
        let [batches, tokens, heads, stored] = target.sizes;
        let end = target.end() + tail * target.element.bytes();
        self.each_piece(
            "combine",
            [batches, tokens, heads, channels],
            (stored + tail).div_ceil(4),
        )
        .words([Combine::Copy as usize, 0, stored, tail])
        .operand(Some(source))
        .operand(None)
        .strided(target, end, target.strides)
        .done(0, traffic([Some(source), Some(target)]));
    }

    /// Is a fault if FP16 cannot hold a value. For `CheckMask`, those that hide a key do not count.
    pub fn check(&mut self, check: Combine, tensor: Strided) {
        self.each_piece("combine", tensor.sizes, tensor.sizes[3].div_ceil(4))
            .words([check as usize, 0, 0, 0])
            .operand(Some(tensor))
            .operand(None)
            .operand(None)
            .done(0, traffic([Some(tensor)]));
    }

    pub fn rope(&mut self, input: Strided, table: Strided, pairing: Pairing, output: Strided) {
        self.each_piece("rope", output.sizes, output.sizes[3].div_ceil(8))
            .words([(pairing == Pairing::Adjacent).into()])
            .operand(Some(input))
            .operand(Some(table))
            .operand(Some(output))
            .done(0, traffic([input, table, output].map(Some)));
    }

    /// `norm`, whose tensors are `input`, `gain` and `bias`.
    pub fn norm(
        &mut self,
        norm: &Norm,
        input: Strided,
        [gain, bias]: [Option<Strided>; 2],
        output: Strided,
    ) {
        let [batches, tokens, heads, channels] = output.sizes;
        let together = if norm.per_head { 1 } else { heads };
        self.call_in(Source::Strided, "norm", batches * tokens * heads / together)
            .words([tokens, heads, together, channels])
            .words([norm.kind == NormKind::Layer, gain.is_some(), bias.is_some()].map(usize::from))
            .float(norm.modulated.into())
            .float(norm.eps)
            .operand(Some(input))
            .operand(gain)
            .operand(bias)
            .operand(Some(output))
            .done(0, traffic([Some(input), gain, bias, Some(output)]));
    }

    /// A dispatch with its `PLACE_PARAMETERS`.
    fn each_piece(&mut self, kernel: &'static str, sizes: [usize; 4], pieces: usize) -> Call<'_> {
        let [batches, tokens, heads, channels] = sizes;
        let count = batches * tokens * heads * pieces;
        self.call_in(Source::Strided, kernel, count.div_ceil(LANES))
            .words([count, tokens, heads, pieces, channels])
    }
}
