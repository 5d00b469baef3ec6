//! The operands of programs, and helpers that fill them in.

use core::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use heterovdiff_layout::program::{self, Element, TensorRecord, code};
use static_assertions::assert_eq_size;

use crate::buffers::{Buffer, HVD_BF16, HVD_F16, HVD_F32, Loans};
use crate::status::{Failure, Message, Status, report};

/// A place: the buffer of slot `index`, as the offset and the strides say.
pub const HVD_PLACE_BUFFER: u32 = 1;
/// A place: inside the device, as the result of operation `index`. See `hvd_local`.
pub const HVD_PLACE_LOCAL: u32 = 2;
/// A place: cached keys in the buffer of slot `index`. See `hvd_key_cache`.
pub const HVD_PLACE_KEY_CACHE: u32 = 3;
/// A place: cached values in the buffer of slot `index`. See `hvd_value_cache`.
pub const HVD_PLACE_VALUE_CACHE: u32 = 4;
/// A place: INT8 weights in the buffer of slot `index`. See `hvd_int8_matrix`.
pub const HVD_PLACE_MATRIX: u32 = 5;

/// A number for each of a tensor's four axes. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Axes {
    /// Independent sequences.
    pub batches: u32,
    /// Tokens of each sequence.
    pub tokens: u32,
    /// Heads of each token.
    pub heads: u32,
    /// Values of each head. In a mask these are the keys.
    pub channels: u32,
}

/// An operand or a result, or all zero for an operand that is left out. This struct never grows.
///
/// Make one with a helper such as `hvd_dense`, and then change what differs. The helpers check
/// nothing: a program that holds a bad tensor is refused.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tensor {
    /// An `HVD_PLACE_` value.
    pub place: u32,
    /// The slot, or for a local the number of the operation that makes it.
    pub index: u32,
    /// `HVD_F32`, `HVD_F16` or `HVD_BF16`. Zero for a matrix.
    pub element: u32,
    /// Bytes before the first value: a multiple of the element's, of 128 for a matrix, and of 2,048
    /// for a cache.
    pub offset: u32,
    /// The largest sizes. A matrix has a token for each output and a channel for each input.
    pub sizes: Axes,
    /// In values, and only with `HVD_PLACE_BUFFER`. Zero broadcasts.
    pub strides: Axes,
    /// Zero for a fixed size, or `HVD_LENGTH(n)`. Only tokens, and a mask's channels, may vary.
    pub lengths: Axes,
}

// Tensors are read as the records of `heterovdiff_layout`, with no conversion.
assert_eq_size!(Tensor, TensorRecord);
const _: () = {
    assert!(offset_of!(Tensor, place) == offset_of!(TensorRecord, place));
    assert!(offset_of!(Tensor, index) == offset_of!(TensorRecord, index));
    assert!(offset_of!(Tensor, element) == offset_of!(TensorRecord, element));
    assert!(offset_of!(Tensor, offset) == offset_of!(TensorRecord, offset));
    assert!(offset_of!(Tensor, sizes) == offset_of!(TensorRecord, sizes));
    assert!(offset_of!(Tensor, strides) == offset_of!(TensorRecord, strides));
    assert!(offset_of!(Tensor, lengths) == offset_of!(TensorRecord, lengths));
    assert!(HVD_PLACE_BUFFER == code::BUFFER);
    assert!(HVD_PLACE_LOCAL == code::LOCAL);
    assert!(HVD_PLACE_KEY_CACHE == code::KEY_CACHE);
    assert!(HVD_PLACE_VALUE_CACHE == code::VALUE_CACHE);
    assert!(HVD_PLACE_MATRIX == code::MATRIX);
    assert!(HVD_F16 == code::F16 && HVD_F32 == code::F32 && HVD_BF16 == code::BF16);
};

/// The sizes of a tensor, as the helpers take them. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// Zero means one.
    pub batches: u32,
    /// The most tokens of each sequence.
    pub tokens: u32,
    /// Zero means one.
    pub heads: u32,
    /// Values of each head. In a mask, the most keys.
    pub channels: u32,
    /// Zero if the tokens are fixed, or `HVD_LENGTH(n)`.
    pub tokens_length: u32,
    /// The same for a mask's keys.
    pub channels_length: u32,
}

impl Tensor {
    /// With no strides. A null shape gives sizes of 0, which no program accepts.
    ///
    /// # Safety
    /// The crate's contract.
    unsafe fn new(place: u32, index: usize, element: u32, shape: *const Shape) -> Self {
        // SAFETY: the caller's promise.
        let shape = unsafe { Loans::new() }.fixed("shape", shape);
        let shape = shape.unwrap_or_default();
        let (batches, heads) = (shape.batches.max(1), shape.heads.max(1));
        Self {
            place,
            index: word(index),
            element,
            sizes: bytemuck::cast([batches, shape.tokens, heads, shape.channels]),
            lengths: bytemuck::cast([0, shape.tokens_length, 0, shape.channels_length]),
            ..Self::zeroed()
        }
    }

    fn at(self, offset: usize) -> Self {
        let offset = word(offset);
        Self { offset, ..self }
    }

    fn decode(self) -> Option<program::Tensor> {
        bytemuck::cast::<_, TensorRecord>(self).tensor("").ok()
    }

    fn matrix(self) -> Option<program::Matrix> {
        bytemuck::cast::<_, TensorRecord>(self).matrix("").ok()
    }

    fn end(self) -> usize {
        let bytes = self.decode().map(|tensor| tensor.bytes(&[]));
        let bytes = bytes.or_else(|| self.matrix().map(|matrix| matrix.bytes()));
        bytes.map_or(0, |bytes| bytes.end)
    }
}

/// A number that does not fit becomes one that every limit refuses.
fn word(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// The C code of a type.
#[doc(hidden)]
pub fn element_code(element: Element) -> u32 {
    let any = program::Tensor::new(0, element, program::Shape::vector(1));
    TensorRecord::of_tensor(any).element
}

/// A tensor from byte `offset` of a slot's buffer, as `[batches][tokens][heads][channels]`, with no
/// gaps at its largest lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_dense(
    slot: usize,
    offset: usize,
    element: u32,
    shape: *const Shape,
) -> Tensor {
    // SAFETY: the crate's contract.
    let mut dense = unsafe { Tensor::new(HVD_PLACE_BUFFER, slot, element, shape) }.at(offset);
    if let Some(tensor) = dense.decode() {
        dense.strides = bytemuck::cast(tensor.shape.dense_strides(&[]).map(word));
    }
    dense
}

/// The result of operation number `operation`, kept inside the device for later operations. The
/// device lays it out as it likes, with at least the precision and range of `element`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_local(operation: usize, element: u32, shape: *const Shape) -> Tensor {
    // SAFETY: the crate's contract.
    unsafe { Tensor::new(HVD_PLACE_LOCAL, operation, element, shape) }
}

/// The keys of a cache, from byte `offset` of a slot's buffer, in the device's own order.
///
/// `shape->tokens` is the capacity, and the tokens' length counts the keys that it holds in a run.
/// `element` is `HVD_F16` or `HVD_F32`. Only `HVD_OP_APPEND` writes a cache, and only attention reads
/// it. The offset, and the buffer's address, are multiples of 2,048.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_key_cache(
    slot: usize,
    offset: usize,
    element: u32,
    shape: *const Shape,
) -> Tensor {
    // SAFETY: the crate's contract.
    unsafe { Tensor::new(HVD_PLACE_KEY_CACHE, slot, element, shape) }.at(offset)
}

/// The values of the cache that has these `keys`. They follow the keys in the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_value_cache(keys: *const Tensor) -> Tensor {
    // SAFETY: the crate's contract.
    let keys = unsafe { Loans::new() }.fixed("keys", keys);
    let keys = keys.unwrap_or(Tensor::zeroed());
    Tensor {
        place: HVD_PLACE_VALUE_CACHE,
        ..keys.at(keys.end())
    }
}

/// INT8 weights of any size, from byte `offset` of a slot's buffer. That is a multiple of 128.
#[unsafe(no_mangle)]
pub extern "C" fn hvd_int8_matrix(
    slot: usize,
    offset: usize,
    inputs: usize,
    outputs: usize,
) -> Tensor {
    let matrix = program::Matrix::new(slot, inputs, outputs).at(offset);
    bytemuck::cast(TensorRecord::of_matrix(matrix))
}

/// The byte of its buffer at which a tensor, half of a cache or a matrix ends, at its largest
/// lengths. Another of its kind and type can start there. Zero for a local, null or a bad tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_tensor_end(tensor: *const Tensor) -> usize {
    // SAFETY: the crate's contract.
    let tensor = unsafe { Loans::new() }.fixed("tensor", tensor).ok();
    let stored = tensor.filter(|tensor| tensor.place != HVD_PLACE_LOCAL);
    stored.map_or(0, Tensor::end)
}

/// Quantises `count` values, `[outputs][inputs]` as PyTorch keeps them, into the bytes that `matrix`
/// has in `buffer`. That is the whole buffer of its slot. It runs on the calling thread with no HVX.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_quantise_matrix(
    matrix: *const Tensor,
    values: *const f32,
    count: usize,
    buffer: *const Buffer,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let matrix = loans.fixed("matrix", matrix)?.matrix();
        let matrix = matrix.ok_or(Failure::Invalid(
            "matrix",
            "must come from `hvd_int8_matrix`",
        ))?;
        let (values, buffer) = (
            loans.array("values", values, count)?,
            loans.fixed("buffer", buffer)?,
        );
        let bytes = loans.write("buffer", buffer, matrix.bytes().end)?;
        Ok(matrix.quantise(bytes, values)?)
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}
