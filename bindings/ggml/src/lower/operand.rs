//! Part of a ggml tensor's memory, with its axes in the order that a program gives them.

use std::ops::Range;

use heterovdiff_device::program::{Element, Shape, Tensor};

use crate::ffi::Node;
use crate::{Error, Result, require};

// The axes, the innermost first as in ggml.
pub const CHANNELS: usize = 0;
pub const HEADS: usize = 1;
pub const TOKENS: usize = 2;
pub const BATCHES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Operand<'g> {
    /// The tensor that owns the memory.
    pub root: Node<'g>,
    pub element: Element,
    /// Bytes from the start of the root.
    offset: usize,
    pub sizes: [usize; 4],
    /// In values. That of an axis of one is 0, so that equal operands compare equal.
    strides: [usize; 4],
}

impl<'g> Operand<'g> {
    /// All of `node`, with its second axis as heads and its third as tokens.
    pub fn of(node: Node<'g>) -> Result<Self> {
        let element = node.kind().element().ok_or(Error::Unsupported)?;
        let (steps, offset) = (node.steps(), node.offset_in_root());
        require(
            steps
                .iter()
                .chain([&offset])
                .all(|bytes| bytes.is_multiple_of(element.bytes())),
        )?;
        let whole = Self {
            root: node.root(),
            element,
            offset,
            sizes: [1; 4],
            strides: [0; 4],
        };
        Ok(whole.with_axes(node.sizes(), steps.map(|bytes| bytes / element.bytes())))
    }

    /// All of `node`, with its second axis as tokens and its third as heads.
    pub fn head_major(node: Node<'g>) -> Result<Self> {
        Self::of(node).map(Self::transposed)
    }

    pub const fn heads(&self) -> usize {
        self.sizes[HEADS]
    }

    /// With heads and tokens exchanged.
    pub const fn transposed(self) -> Self {
        self.swapped(HEADS, TOKENS)
    }

    pub const fn swapped(mut self, axis: usize, other: usize) -> Self {
        self.sizes.swap(axis, other);
        self.strides.swap(axis, other);
        self
    }

    /// A part of one axis.
    pub fn slice(mut self, axis: usize, part: Range<usize>) -> Self {
        self.offset += part.start * self.strides[axis] * self.element.bytes();
        self.sizes[axis] = part.len();
        self.with_axes(self.sizes, self.strides)
    }

    /// The same values with no gaps in other sizes. It must have no gaps itself.
    pub fn reshaped(self, sizes: [usize; 4]) -> Self {
        let strides = std::array::from_fn(|axis| sizes[..axis].iter().product());
        self.with_axes(sizes, strides)
    }

    /// With the axis `outer` made part of `inner`, if one stride serves for both.
    pub fn merged(mut self, inner: usize, outer: usize) -> Option<Self> {
        if self.sizes[inner] == 1 {
            self.strides[inner] = self.strides[outer];
        } else if self.sizes[outer] > 1
            && self.strides[outer] != self.strides[inner] * self.sizes[inner]
        {
            return None;
        }
        self.sizes[inner] *= std::mem::replace(&mut self.sizes[outer], 1);
        Some(self.with_axes(self.sizes, self.strides))
    }

    /// Rows of one head, cut into so many.
    pub fn with_heads(mut self, heads: usize) -> Self {
        self.sizes[CHANNELS] /= heads;
        self.sizes[HEADS] = heads;
        self.strides[HEADS] = self.strides[CHANNELS] * self.sizes[CHANNELS];
        self.with_axes(self.sizes, self.strides)
    }

    /// As a tensor in the buffer of `slot`, where the root starts at byte `start`.
    pub fn tensor(&self, slot: usize, start: usize) -> Tensor {
        let [channels, heads, tokens, batches] = self.sizes;
        let shape = Shape::rows(tokens, channels)
            .with_heads(heads)
            .with_batches(batches);
        let strides = [BATCHES, TOKENS, HEADS, CHANNELS].map(|axis| self.strides[axis]);
        Tensor::new(slot, self.element, shape)
            .with_strides(strides)
            .at(start + self.offset)
    }

    fn with_axes(self, sizes: [usize; 4], strides: [usize; 4]) -> Self {
        let strides = std::array::from_fn(|axis| if sizes[axis] == 1 { 0 } else { strides[axis] });
        Self {
            sizes,
            strides,
            ..self
        }
    }
}
