//! Tensors as FP64 values, and their bytes in a buffer.

use alloc::vec::Vec;

use half::{bf16, f16};
use heterovdiff_layout::program::{Element, Tensor};

/// A batch, a token, a head and a channel.
pub type Index = [usize; 4];

/// A token-major tensor with no gaps.
#[derive(Clone, Debug)]
pub struct Values {
    pub sizes: Index,
    pub data: Vec<f64>,
}

impl Values {
    pub fn from_fn(sizes: Index, value: impl FnMut(Index) -> f64) -> Self {
        let data = indices(sizes).map(value).collect();
        Self { sizes, data }
    }

    /// The values of `tensor` in `buffer`.
    pub fn load(tensor: &Tensor, buffer: &[u8], lengths: &[usize]) -> Self {
        Self::from_fn(tensor.shape.at(lengths), |index| {
            load(tensor.element, &buffer[address(tensor, index)..])
        })
    }

    /// Rounds them into `tensor`, from its token `first` on.
    pub fn store(&self, tensor: &Tensor, buffer: &mut [u8], first: usize) {
        for ([batch, token, head, channel], &value) in indices(self.sizes).zip(&self.data) {
            let at = address(tensor, [batch, first + token, head, channel]);
            store(tensor.element, &mut buffer[at..], value);
        }
    }

    /// An axis of one broadcasts.
    pub fn at(&self, index: Index) -> f64 {
        let axes = self.sizes.into_iter().zip(index);
        self.data[axes.fold(0, |at, (size, one)| at * size + one.min(size - 1))]
    }

    /// Values in a row.
    pub const fn width(&self) -> usize {
        self.sizes[2] * self.sizes[3]
    }

    /// All tokens of one head of one batch.
    pub fn head(&self, batch: usize, head: usize) -> Vec<f64> {
        let all = indices([1, self.sizes[1], 1, self.sizes[3]]);
        all.map(|[_, token, _, channel]| self.at([batch, token, head, channel]))
            .collect()
    }
}

/// Every index, in token-major order.
pub fn indices([batches, tokens, heads, channels]: Index) -> impl Iterator<Item = Index> {
    (0..batches * tokens * heads).flat_map(move |at| {
        (0..channels).map(move |c| [at / heads / tokens, at / heads % tokens, at % heads, c])
    })
}

/// A value's first byte. The reference keeps its caches token-major.
pub fn address(tensor: &Tensor, index: Index) -> usize {
    let strides = if tensor.place.is_cache() {
        tensor.shape.dense_strides(&[])
    } else {
        tensor.strides
    };
    let offsets = index.into_iter().zip(strides).map(|(at, by)| at * by);
    tensor.offset + offsets.sum::<usize>() * tensor.element.bytes()
}

/// The value at the start of `bytes`.
pub fn load(element: Element, bytes: &[u8]) -> f64 {
    match element {
        Element::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).into(),
        Element::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).into(),
        _ => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]).into(),
    }
}

/// Rounds `value` into the start of `bytes`.
pub fn store(element: Element, bytes: &mut [u8], value: f64) {
    let value = value as f32;
    match element {
        Element::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Element::BF16 => bytes[..2].copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        _ => bytes[..4].copy_from_slice(&value.to_le_bytes()),
    }
}

/// The nearest value of this type.
pub fn round(element: Element, value: f64) -> f64 {
    let mut bytes = [0; 4];
    store(element, &mut bytes, value);
    load(element, &bytes)
}
