//! Row-major tensors in the caller's buffers.

use crate::plan::{PlanError, Slot, require};

/// The type of a tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Element {
    /// Bytes of one value.
    #[must_use]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// Where a row-major tensor lies in its buffer. Except in a mask, the offset and the stride must be
/// multiples of 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The type of the values.
    pub element: Element,
    /// Values before the first.
    pub offset: usize,
    /// Values from one row to the next.
    pub stride: usize,
}

impl Tensor {
    /// Rows of `width` values with nothing before or between them.
    #[must_use]
    pub const fn dense(element: Element, width: usize) -> Self {
        Self {
            element,
            offset: 0,
            stride: width,
        }
    }

    /// The tensor's first `rows` by `width` values, in the buffer `slot`.
    pub(crate) const fn view(self, slot: Slot, rows: usize, width: usize) -> View {
        View {
            slot,
            tensor: self,
            rows,
            width,
        }
    }
}

/// A tensor with its buffer and its extent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    pub slot: Slot,
    pub tensor: Tensor,
    pub rows: usize,
    pub width: usize,
}

impl View {
    pub const fn dense(slot: Slot, element: Element, rows: usize, width: usize) -> Self {
        Tensor::dense(element, width).view(slot, rows, width)
    }

    /// Bytes of the values alone.
    pub const fn bytes(&self) -> usize {
        self.rows * self.width * self.tensor.element.bytes()
    }

    /// Bytes of the buffer up to the last value.
    pub const fn end(&self) -> usize {
        let Tensor {
            element,
            offset,
            stride,
        } = self.tensor;
        (self.rows - 1)
            .saturating_mul(stride)
            .saturating_add(offset)
            .saturating_add(self.width)
            .saturating_mul(element.bytes())
    }

    /// Checks a caller's tensor, whose rows must start on multiples of `alignment` values.
    pub fn checked(self, alignment: usize) -> Result<Self, PlanError> {
        let (Tensor { offset, stride, .. }, name) = (self.tensor, self.slot.name);
        require(
            stride >= self.width,
            format_args!(
                "the rows of `{name}` overlap: its stride is under {}",
                self.width
            ),
        )?;
        require(
            offset.is_multiple_of(alignment) && stride.is_multiple_of(alignment),
            format_args!("the offset and stride of `{name}` must be multiples of {alignment}"),
        )?;
        require(
            self.end().max(stride) <= i32::MAX as usize,
            format_args!("`{name}` must end within 2 GiB"),
        )?;
        Ok(self)
    }
}
