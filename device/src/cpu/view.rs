//! Reads and writes strided tensors of any element type as FP32.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::zeros;
use crate::program::{Cause, Element, Tensor};

/// Where each value of a tensor lies in one run.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    /// Batches, tokens, heads and channels.
    pub sizes: [usize; 4],
    strides: [usize; 4],
    first: usize,
}

impl Grid {
    /// Locals are token-major with no gaps. So is a cache, at its capacity.
    pub fn new(tensor: &Tensor, lengths: &[usize]) -> Self {
        let strides = match tensor.place.slot() {
            None => tensor.shape.dense_strides(lengths),
            Some(_) if tensor.place.is_cache() => tensor.shape.dense_strides(&[]),
            Some(_) => tensor.strides,
        };
        Self {
            sizes: tensor.shape.at(lengths),
            strides,
            first: 0,
        }
    }

    pub fn rows(&self) -> usize {
        self.sizes[0] * self.sizes[1]
    }

    pub fn width(&self) -> usize {
        self.sizes[2] * self.sizes[3]
    }

    /// Only this part of an axis.
    pub fn narrow(mut self, axis: usize, part: Range<usize>) -> Self {
        self.first += part.start * self.strides[axis];
        self.sizes[axis] = part.len();
        self
    }

    /// Where a head's first channel lies. Any index serves on an axis of one.
    fn start(&self, [batch, token, head]: [usize; 3]) -> usize {
        self.first + batch * self.strides[0] + token * self.strides[1] + head * self.strides[2]
    }

    /// The batch, token and head of each head, in token-major order.
    fn heads(self) -> impl Iterator<Item = [usize; 3]> {
        let [_, tokens, heads, _] = self.sizes;
        let index = move |at| [at / heads / tokens, at / heads % tokens, at % heads];
        (0..self.rows() * heads).map(index)
    }

    fn is_dense(&self) -> bool {
        let dense = |axis: usize| self.sizes[axis + 1..].iter().product();
        (0..4).all(|axis| self.sizes[axis] == 1 || self.strides[axis] == dense(axis))
    }

    /// Stores token-major `values`, which [`check_range`] has passed, and changes no other byte.
    pub fn store(self, element: Element, values: &[f32], bytes: &mut [u8]) {
        match element {
            Element::F16 => self.scatter(values, cast_slice_mut(bytes), f16::from_f32),
            Element::BF16 => self.scatter(values, cast_slice_mut(bytes), bf16::from_f32),
            _ => self.scatter(values, cast_slice_mut(bytes), |value| value),
        }
    }

    fn scatter<T>(self, values: &[f32], stored: &mut [T], round: impl Fn(f32) -> T) {
        for (index, head) in self.heads().zip(values.chunks(self.sizes[3])) {
            let stored = &mut stored[self.start(index)..];
            for (channel, &value) in head.iter().enumerate() {
                stored[channel * self.strides[3]] = round(value);
            }
        }
    }
}

/// Refuses a result that `element` cannot hold.
pub(super) fn check_range(element: Element, values: &[f32]) -> Result<(), Cause> {
    let peak = peak(values);
    match element {
        _ if !peak.is_finite() => Err(Cause::NotFinite),
        Element::F16 if f16::from_f32(peak) >= f16::MAX => Err(Cause::Overflow),
        Element::BF16 if bf16::from_f32(peak).is_infinite() => Err(Cause::NotFinite),
        _ => Ok(()),
    }
}

/// The largest magnitude, or NaN if there is one: magnitudes order as their bits do.
fn peak(values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| value.abs().to_bits());
    f32::from_bits(bits.fold(0, u32::max))
}

/// An operand in one run.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub grid: Grid,
    pub element: Element,
    /// From its first value on.
    pub bytes: &'a [u8],
}

impl<'a> View<'a> {
    /// Fills `head` with the first channels at this batch, token and head. Axes of one broadcast.
    pub fn read_head(&self, index: [usize; 3], head: &mut [f32]) {
        fn gather<T: Copy + Into<f32>>(stored: &[T], stride: usize, head: &mut [f32]) {
            for (channel, value) in head.iter_mut().enumerate() {
                *value = stored[channel * stride].into();
            }
        }
        let bytes = &self.bytes[self.grid.start(index) * self.element.bytes()..];
        match (self.element, self.grid.strides[3]) {
            (Element::F16, stride) => gather::<f16>(cast_slice(bytes), stride, head),
            (Element::BF16, stride) => gather::<bf16>(cast_slice(bytes), stride, head),
            (_, 1) => head.copy_from_slice(&cast_slice(bytes)[..head.len()]),
            (_, stride) => gather::<f32>(cast_slice(bytes), stride, head),
        }
    }

    /// All values, token-major. They are borrowed if they already lie so.
    pub fn dense(&self) -> Result<Cow<'a, [f32]>, Cause> {
        let (grid, count) = (self.grid, self.grid.rows() * self.grid.width());
        if self.element == Element::F32 && grid.is_dense() {
            return Ok(cast_slice(self.bytes)[grid.first..][..count].into());
        }
        let mut values = zeros(count)?;
        for (index, head) in grid.heads().zip(values.chunks_mut(grid.sizes[3])) {
            self.read_head(index, head);
        }
        Ok(values.into())
    }

    /// Refuses NaN and infinity, except minus infinity in a mask.
    pub fn check_finite(&self, is_mask: bool) -> Result<(), Cause> {
        let mut head = zeros(self.grid.sizes[3])?;
        let all = self.grid.heads().all(|index| {
            self.read_head(index, &mut head);
            peak(&head).is_finite() || is_mask && head.iter().all(|&value| value < f32::INFINITY)
        });
        all.then_some(()).ok_or(Cause::NotFinite)
    }
}
