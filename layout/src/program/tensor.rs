//! Tensors, their shapes, and INT8 matrices.

use core::ops::Range;

use crate::matrix::check_rows;
use crate::{LayoutError, MatrixLayout, tile};

/// The type of a tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
}

impl Element {
    /// Every type.
    pub const ALL: &[Self] = &[Self::F32, Self::F16, Self::BF16];

    /// Bytes of one value.
    #[must_use]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }
}

/// A count that is fixed, or that each run gives. A `usize` converts to a fixed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    most: usize,
    length: Option<usize>,
}

impl Size {
    /// One, which broadcasts.
    pub const ONE: Self = Self::fixed(1);

    /// The same in every run.
    #[must_use]
    pub const fn fixed(count: usize) -> Self {
        Self {
            most: count,
            length: None,
        }
    }

    /// Entry `length` of a run's lengths, which must be from 1 to `most`.
    #[must_use]
    pub const fn variable(length: usize, most: usize) -> Self {
        let length = Some(length);
        Self { most, length }
    }

    /// The largest count.
    #[must_use]
    pub const fn most(self) -> usize {
        self.most
    }

    /// Which of a run's lengths it is, unless it is fixed.
    #[must_use]
    pub const fn length(self) -> Option<usize> {
        self.length
    }

    /// The count in a run. A length that `lengths` lacks counts as the largest.
    #[must_use]
    pub fn at(self, lengths: &[usize]) -> usize {
        let given = self.length.and_then(|length| lengths.get(length));
        given.copied().unwrap_or(self.most)
    }
}

impl From<usize> for Size {
    fn from(count: usize) -> Self {
        Self::fixed(count)
    }
}

/// The four sizes of a tensor. A *row* is one token of one batch, with all its heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shape {
    /// Independent sequences.
    pub batches: usize,
    /// Tokens of each sequence.
    pub tokens: Size,
    /// Heads of each token.
    pub heads: usize,
    /// Values of each head. In a mask these are the keys, and only there may they vary.
    pub channels: Size,
}

impl Shape {
    /// One sequence, with one head.
    #[must_use]
    pub fn rows(tokens: impl Into<Size>, channels: impl Into<Size>) -> Self {
        Self {
            batches: 1,
            tokens: tokens.into(),
            heads: 1,
            channels: channels.into(),
        }
    }

    /// One row, which broadcasts over all rows.
    #[must_use]
    pub fn vector(channels: impl Into<Size>) -> Self {
        Self::rows(1, channels)
    }

    /// With so many heads, each of all the channels.
    #[must_use]
    pub const fn with_heads(mut self, heads: usize) -> Self {
        self.heads = heads;
        self
    }

    /// With so many sequences.
    #[must_use]
    pub const fn with_batches(mut self, batches: usize) -> Self {
        self.batches = batches;
        self
    }

    /// Batches, tokens, heads and channels in a run, as [`Size::at`] gives them.
    #[must_use]
    pub fn at(&self, lengths: &[usize]) -> [usize; 4] {
        self.sizes().map(|size| size.at(lengths))
    }

    /// The most values in a row.
    #[must_use]
    pub const fn width(&self) -> usize {
        self.heads.saturating_mul(self.channels.most)
    }

    /// The strides of a token-major tensor with no gaps at these lengths. Those of an axis of one
    /// are 0, so that it broadcasts.
    #[must_use]
    pub fn dense_strides(&self, lengths: &[usize]) -> [usize; 4] {
        let [_, tokens, heads, channels] = self.at(lengths);
        let row = heads.saturating_mul(channels);
        self.broadcasting([tokens.saturating_mul(row), row, channels, 1])
    }

    pub(super) const fn sizes(&self) -> [Size; 4] {
        let (batches, heads) = (Size::fixed(self.batches), Size::fixed(self.heads));
        [batches, self.tokens, heads, self.channels]
    }

    fn broadcasting(&self, strides: [usize; 4]) -> [usize; 4] {
        let sizes = self.sizes();
        core::array::from_fn(|axis| {
            if sizes[axis].most == 1 {
                0
            } else {
                strides[axis]
            }
        })
    }
}

/// Where a tensor lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// In the buffer of this slot, as its offset and strides say.
    Buffer(usize),
    /// Inside the device: it is the result of the operation of this number.
    Local(usize),
    /// In the buffer of this slot, as cached keys in the device's own order.
    KeyCache(usize),
    /// Likewise, as cached values.
    ValueCache(usize),
}

impl Place {
    /// The slot, unless it is a local.
    #[must_use]
    pub const fn slot(self) -> Option<usize> {
        match self {
            Self::Buffer(slot) | Self::KeyCache(slot) | Self::ValueCache(slot) => Some(slot),
            Self::Local(_) => None,
        }
    }

    /// Whether it is either half of a key-value cache.
    #[must_use]
    pub const fn is_cache(self) -> bool {
        matches!(self, Self::KeyCache(_) | Self::ValueCache(_))
    }
}

/// An operand or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tensor {
    /// Where it lives.
    pub place: Place,
    /// Bytes before its first value: a multiple of the element's, or of 2,048 for a cache.
    pub offset: usize,
    /// Its type. A device may keep a local with more precision and range than this.
    pub element: Element,
    /// Its sizes.
    pub shape: Shape,
    /// Values from one batch, token, head and channel to the next. 0 broadcasts, and is the stride
    /// of every axis of one. Only [`Place::Buffer`] has strides.
    pub strides: [usize; 4],
}

impl Tensor {
    /// The alignment of a cache, in bytes.
    pub const CACHE_ALIGN: usize = 2048;

    /// A token-major tensor at the start of a buffer, with no gaps at the largest lengths.
    #[must_use]
    pub fn new(slot: usize, element: Element, shape: Shape) -> Self {
        Self::placed(Place::Buffer(slot), element, shape).with_strides(shape.dense_strides(&[]))
    }

    /// The keys and the values of a cache, one after the other from byte `offset` of a buffer.
    ///
    /// `shape.tokens` counts the keys that it holds in a run, and its largest value is the capacity.
    /// Only [`Op::Append`](super::Op::Append) writes a cache and only attention reads it. The order
    /// of its bytes is the device's own. `element` is `F16` or `F32`, and sets its size; only the
    /// CPU keeps more than FP16 in it.
    #[must_use]
    pub fn cache(slot: usize, offset: usize, element: Element, shape: Shape) -> [Self; 2] {
        let keys = Self::placed(Place::KeyCache(slot), element, shape).at(offset);
        let values = Self::placed(Place::ValueCache(slot), element, shape);
        [keys, values.at(keys.bytes(&[]).end)]
    }

    pub(super) const fn placed(place: Place, element: Element, shape: Shape) -> Self {
        Self {
            place,
            offset: 0,
            element,
            shape,
            strides: [0; 4],
        }
    }

    /// From byte `offset` of its buffer.
    #[must_use]
    pub const fn at(mut self, offset: usize) -> Self {
        self.offset = offset;
        self
    }

    /// With these [`strides`](Self::strides).
    #[must_use]
    pub fn with_strides(mut self, strides: [usize; 4]) -> Self {
        self.strides = self.shape.broadcasting(strides);
        self
    }

    /// With all tokens of one head together, as PyTorch's attention takes them.
    #[must_use]
    pub fn head_major(self) -> Self {
        let [_, tokens, heads, channels] = self.shape.at(&[]);
        let head = tokens.saturating_mul(channels);
        self.with_strides([heads.saturating_mul(head), channels, head, 1])
    }

    /// The bytes of its buffer from its first value to the end of its last, as [`Size::at`] gives
    /// the sizes. A cache always has all its bytes.
    #[must_use]
    pub fn bytes(&self, lengths: &[usize]) -> Range<usize> {
        let values = if self.place.is_cache() {
            let [batches, capacity, heads, channels] = self.shape.at(&[]);
            let sizes = [batches, padded(capacity), heads, padded(channels)];
            sizes.into_iter().fold(1, usize::saturating_mul)
        } else {
            let axes = self.shape.at(lengths).into_iter().zip(self.strides);
            axes.map(|(size, stride)| size.saturating_sub(1).saturating_mul(stride))
                .fold(1, usize::saturating_add)
        };
        let bytes = values.saturating_mul(self.element.bytes());
        self.offset..self.offset.saturating_add(bytes)
    }

    /// The number of the operation that makes it, if it is a local.
    #[doc(hidden)]
    #[must_use]
    pub const fn maker(&self) -> Option<usize> {
        match self.place {
            Place::Local(maker) => Some(maker),
            _ => None,
        }
    }

    /// Whether the two can share a byte of one of the caller's buffers. A local shares none.
    #[doc(hidden)]
    #[must_use]
    pub fn overlaps(&self, other: &Self) -> bool {
        let slot = other.place.slot();
        slot.is_some_and(|slot| self.reaches(slot, &other.bytes(&[])))
    }

    /// Whether it can share a byte with `matrix`.
    #[doc(hidden)]
    #[must_use]
    pub fn overlaps_matrix(&self, matrix: &Matrix) -> bool {
        self.reaches(matrix.slot, &matrix.bytes())
    }

    fn reaches(&self, slot: usize, bytes: &Range<usize>) -> bool {
        let own = self.bytes(&[]);
        self.place.slot() == Some(slot) && own.start < bytes.end && bytes.start < own.end
    }
}

/// INT8 weights in a buffer: the tiles and scales of a [`MatrixLayout`], padded to 32 both ways.
/// The padding must be zeros, as [`Matrix::quantise`] leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Matrix {
    /// The buffer's slot.
    pub slot: usize,
    /// Bytes before the first tile, a multiple of 128.
    pub offset: usize,
    /// Values in a row of the input.
    pub inputs: usize,
    /// Values in a row of the result.
    pub outputs: usize,
}

impl Matrix {
    /// The alignment of a matrix, in bytes.
    pub const ALIGN: usize = 128;

    /// A matrix at the start of a buffer.
    #[must_use]
    pub const fn new(slot: usize, inputs: usize, outputs: usize) -> Self {
        Self {
            slot,
            offset: 0,
            inputs,
            outputs,
        }
    }

    /// From byte `offset` of its buffer.
    #[must_use]
    pub const fn at(mut self, offset: usize) -> Self {
        self.offset = offset;
        self
    }

    /// Its bytes. Another matrix can start where they end.
    #[must_use]
    pub fn bytes(&self) -> Range<usize> {
        let column = padded(self.inputs).saturating_add(size_of::<f32>());
        let bytes = column.saturating_mul(padded(self.outputs));
        self.offset..self.offset.saturating_add(bytes)
    }

    /// Where its tiles and scales lie.
    #[must_use]
    pub const fn layout(&self) -> MatrixLayout {
        MatrixLayout {
            offset: self.offset,
            inputs: padded(self.inputs),
            outputs: padded(self.outputs),
        }
    }

    /// Quantises `weights`, `[outputs][inputs]` as PyTorch keeps them, into its bytes of `buffer`.
    ///
    /// # Errors
    /// If either length is wrong, or a weight is not finite.
    pub fn quantise(&self, buffer: &mut [u8], weights: &[f32]) -> Result<(), LayoutError> {
        let count = self.inputs.saturating_mul(self.outputs);
        LayoutError::check_len("weights", count, weights.len())?;
        self.check_fits(buffer)?;
        self.layout().quantise(buffer, weights, self.inputs)
    }

    /// Quantises whole rows, `[n][inputs]`, as outputs `first..first + n`, so that a loader never
    /// holds a whole matrix in FP32. They get the bytes that [`quantise`](Self::quantise) gives
    /// them. No other byte changes, so the padding must be zeros already.
    ///
    /// # Errors
    /// If `buffer` is short, or the weights are not whole rows within the matrix. Or if a weight is
    /// not finite, and then the rows before its own have been written.
    pub fn quantise_outputs(
        &self,
        buffer: &mut [u8],
        first: usize,
        weights: &[f32],
    ) -> Result<(), LayoutError> {
        self.check_fits(buffer)?;
        check_rows(weights, self.inputs, first, self.outputs)?;
        self.layout().store(buffer, first, weights, self.inputs)
    }

    /// Gives the `inputs` weights of one output, as devices use them.
    ///
    /// # Errors
    /// If either length is wrong, or there is no such output.
    pub fn dequantise_output(
        &self,
        buffer: &[u8],
        output: usize,
        weights: &mut [f32],
    ) -> Result<(), LayoutError> {
        LayoutError::check_len("weights", self.inputs, weights.len())?;
        self.check_fits(buffer)?;
        check_rows(weights, self.inputs, output, self.outputs)?;
        self.layout().load(buffer, output, weights);
        Ok(())
    }

    fn check_fits(&self, buffer: &[u8]) -> Result<(), LayoutError> {
        let end = self.bytes().end;
        LayoutError::check_len("weight buffer", end, buffer.len().min(end))
    }
}

/// [`tile::padded`] for sizes that are not checked yet.
const fn padded(len: usize) -> usize {
    len.div_ceil(tile::SIDE).saturating_mul(tile::SIDE)
}
