//! An operation as words: what the DSP is sent, and what C programs fill in.
//!
//! A record starts with its own size, which is its version: fields are only ever added at the end.
//! Zero is the default of every other field.

use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use super::{
    Activate, Activation, Attention, Cause, Element, Gemm, Groups, Matrix, Norm, Op, Operation,
    Pairing, Place, Pool, Rope, Select, Shape, Size, Tensor, Unpool,
};

/// The numbers in a [`Record`]. They never change.
pub mod code {
    /// Operands: input, weights, bias, and an adapter's down and up factors.
    pub const GEMM: u32 = 1;
    /// Operands: queries, keys, values, mask, lists.
    pub const ATTENTION: u32 = 2;
    /// Operand: the new keys or values.
    pub const APPEND: u32 = 3;
    /// Operands: input, gain, bias.
    pub const LAYER_NORM: u32 = 4;
    /// Operands: input, gain, bias.
    pub const RMS_NORM: u32 = 5;
    /// Operands: input, table.
    pub const ROPE: u32 = 6;
    /// Operands: input, and the factor of the gated form.
    pub const GELU: u32 = 7;
    /// As `GELU`.
    pub const GELU_TANH: u32 = 8;
    /// As `GELU`.
    pub const SILU: u32 = 9;
    /// As `GELU`.
    pub const RELU: u32 = 10;
    /// Two operands.
    pub const ADD: u32 = 11;
    /// Two operands.
    pub const MULTIPLY: u32 = 12;
    /// One operand.
    pub const EXP2: u32 = 13;
    /// One operand.
    pub const COPY: u32 = 14;
    /// One operand.
    pub const POOL: u32 = 15;
    /// Operands: input, gate, pooled rows.
    pub const UNPOOL: u32 = 16;
    /// Operands: queries, keys.
    pub const SELECT: u32 = 17;

    /// A flag of attention.
    pub const CAUSAL: u32 = 1;
    /// A flag of a norm: each head is normalised alone.
    pub const PER_HEAD: u32 = 2;
    /// A flag of a norm: the factor is one plus the gain.
    pub const MODULATED: u32 = 4;
    /// A flag of RoPE: pairs are split between the halves of a head, and not adjacent.
    pub const SPLIT_HALF: u32 = 8;

    /// A place: a buffer, with an offset and strides.
    pub const BUFFER: u32 = 1;
    /// A place: the result of an earlier operation.
    pub const LOCAL: u32 = 2;
    /// A place: the keys of a cache.
    pub const KEY_CACHE: u32 = 3;
    /// A place: the values of a cache.
    pub const VALUE_CACHE: u32 = 4;
    /// A place: INT8 weights in a buffer, with a token for each output and a channel for each input.
    pub const MATRIX: u32 = 5;

    /// An element type.
    pub const F16: u32 = 1;
    /// An element type.
    pub const F32: u32 = 2;
    /// An element type.
    pub const BF16: u32 = 3;
}

/// A [`Tensor`] or a [`Matrix`], or zeros for an operand that is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
#[non_exhaustive]
pub struct TensorRecord {
    /// One of the places in [`code`].
    pub place: u32,
    /// The slot, or for a local the number of the operation that makes it.
    pub index: u32,
    /// One of the element types in [`code`], or 0 for a matrix.
    pub element: u32,
    /// Bytes before the first value.
    pub offset: u32,
    /// The most batches, tokens, heads and channels.
    pub sizes: [u32; 4],
    /// In values, for the same four axes.
    pub strides: [u32; 4],
    /// For the same four axes: 0 if the size is fixed, or 1 plus the number of a run's length.
    pub lengths: [u32; 4],
}

/// An [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
#[non_exhaustive]
pub struct Record {
    /// Bytes of this record.
    pub size: u32,
    /// One of the operations in [`code`].
    pub kind: u32,
    /// Any of the flags in [`code`] that the operation has.
    pub flags: u32,
    /// A norm's `eps`, or attention's scale, of which 0 is the default.
    pub parameter: f32,
    /// The most of attention's `last_key_count`, of which 0 counts as 1. Or the keys to select.
    pub count: u32,
    /// 0 if that count is fixed, or 1 plus the number of a run's length.
    pub count_length: u32,
    /// In the order that [`code`] gives.
    pub operands: [TensorRecord; 5],
    /// The result.
    pub output: TensorRecord,
    /// Of a pool, an unpool or attention with lists: a count and a size for each run, then zeros.
    pub groups: Groups,
}

const_assert_eq!(size_of::<TensorRecord>(), 64);
const_assert_eq!(size_of::<Record>(), 472);

const ACTIVATIONS: [(u32, Activation); 4] = [
    (code::GELU, Activation::Gelu),
    (code::GELU_TANH, Activation::GeluTanh),
    (code::SILU, Activation::Silu),
    (code::RELU, Activation::Relu),
];

const ELEMENTS: [(u32, Element); 3] = [
    (code::F32, Element::F32),
    (code::F16, Element::F16),
    (code::BF16, Element::BF16),
];

fn code_of<T: PartialEq>(table: &[(u32, T)], value: &T) -> u32 {
    let found = table.iter().find(|(_, one)| one == value);
    found.map_or(0, |&(code, _)| code)
}

fn meaning<T: Copy>(table: &[(u32, T)], code: u32) -> Option<T> {
    let found = table.iter().find(|&&(one, _)| one == code);
    found.map(|&(_, value)| value)
}

/// A number that does not fit becomes one that every limit refuses.
pub(super) fn word(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn length_word(size: Size) -> u32 {
    size.length().map_or(0, |at| word(at.saturating_add(1)))
}

fn size_of_words(most: u32, length: u32) -> Size {
    match length.checked_sub(1) {
        Some(length) => Size::variable(length as usize, most as usize),
        None => Size::fixed(most as usize),
    }
}

impl TensorRecord {
    const NONE: Self = Self {
        place: 0,
        index: 0,
        element: 0,
        offset: 0,
        sizes: [0; 4],
        strides: [0; 4],
        lengths: [0; 4],
    };

    #[doc(hidden)]
    pub fn of_tensor(tensor: Tensor) -> Self {
        let (place, index) = match tensor.place {
            Place::Buffer(slot) => (code::BUFFER, slot),
            Place::Local(number) => (code::LOCAL, number),
            Place::KeyCache(slot) => (code::KEY_CACHE, slot),
            Place::ValueCache(slot) => (code::VALUE_CACHE, slot),
        };
        Self {
            place,
            index: word(index),
            element: code_of(&ELEMENTS, &tensor.element),
            offset: word(tensor.offset),
            sizes: tensor.shape.at(&[]).map(word),
            strides: tensor.strides.map(word),
            lengths: tensor.shape.sizes().map(length_word),
        }
    }

    #[doc(hidden)]
    pub fn of_matrix(matrix: Matrix) -> Self {
        Self {
            place: code::MATRIX,
            index: word(matrix.slot),
            offset: word(matrix.offset),
            sizes: [1, word(matrix.outputs), 1, word(matrix.inputs)],
            ..Self::NONE
        }
    }

    fn optional(&self, name: &'static str) -> Result<Option<Tensor>, Cause> {
        (*self != Self::NONE).then(|| self.tensor(name)).transpose()
    }

    #[doc(hidden)]
    pub fn tensor(&self, name: &'static str) -> Result<Tensor, Cause> {
        let index = self.index as usize;
        let place = match self.place {
            code::BUFFER => Place::Buffer(index),
            code::LOCAL => Place::Local(index),
            code::KEY_CACHE => Place::KeyCache(index),
            code::VALUE_CACHE => Place::ValueCache(index),
            _ => return Err(Cause::Invalid(name, "must be a tensor")),
        };
        let element = meaning(&ELEMENTS, self.element);
        let element = element.ok_or(Cause::Invalid(name, "must be F32, F16 or BF16"))?;
        let ([batches, tokens, heads, channels], lengths) = (self.sizes, self.lengths);
        let fixed = lengths[0] == 0 && lengths[2] == 0;
        Cause::unless(fixed, name, "must have fixed batches and heads")?;
        let shape = Shape {
            batches: batches as usize,
            tokens: size_of_words(tokens, lengths[1]),
            heads: heads as usize,
            channels: size_of_words(channels, lengths[3]),
        };
        let tensor = Tensor::placed(place, element, shape).at(self.offset as usize);
        Ok(tensor.with_strides(self.strides.map(|stride| stride as usize)))
    }

    #[doc(hidden)]
    pub fn matrix(&self, name: &'static str) -> Result<Matrix, Cause> {
        let [_, outputs, _, inputs] = self.sizes.map(|size| size as usize);
        let matrix = Matrix::new(self.index as usize, inputs, outputs).at(self.offset as usize);
        Cause::unless(*self == Self::of_matrix(matrix), name, "must be a matrix")?;
        Ok(matrix)
    }
}

impl Record {
    /// No operation yet.
    pub const EMPTY: Self = Self {
        size: size_of::<Self>() as u32,
        kind: 0,
        flags: 0,
        parameter: 0.0,
        count: 0,
        count_length: 0,
        operands: [TensorRecord::NONE; 5],
        output: TensorRecord::NONE,
        groups: Groups::NONE,
    };

    pub(super) fn read(bytes: &[u8]) -> Result<Self, Cause> {
        let record: Option<Self> = bytemuck::try_pod_read_unaligned(bytes).ok();
        let record = record.filter(|record| record.size == Self::EMPTY.size);
        record.ok_or(Cause::Invalid(
            "record",
            "is cut short, or has the size of another version",
        ))
    }

    pub(super) fn encode(operation: &Operation) -> Self {
        let mut record = Self::EMPTY;
        let tensor = |tensor: Option<_>| tensor.map_or(TensorRecord::NONE, TensorRecord::of_tensor);
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        record.output = TensorRecord::of_tensor(operation.output);
        for (operand, (_, input)) in record.operands.iter_mut().zip(operation.op.inputs()) {
            *operand = TensorRecord::of_tensor(input);
        }
        record.kind = match operation.op {
            Op::Gemm(op) => {
                record.operands[1] = TensorRecord::of_matrix(op.weights);
                record.operands[2] = tensor(op.bias);
                if let Some(factors) = op.adapter {
                    [record.operands[3], record.operands[4]] = factors.map(TensorRecord::of_matrix);
                }
                code::GEMM
            }
            Op::Attention(op) => {
                record.flags = flag(op.causal, code::CAUSAL);
                // A zero would ask for the default, so it becomes a number that is refused.
                let scale = |scale: f32| if scale == 0.0 { f32::NAN } else { scale };
                record.parameter = op.scale.map_or(0.0, scale);
                record.count = match op.last_key_count.most() {
                    0 => u32::MAX,
                    most => word(most),
                };
                record.count_length = length_word(op.last_key_count);
                record.operands[3] = tensor(op.mask);
                if let Some((groups, lists)) = op.lists {
                    (record.groups, record.operands[4]) = (groups, tensor(Some(lists)));
                }
                code::ATTENTION
            }
            Op::Pool(op) => {
                record.groups = op.groups;
                code::POOL
            }
            Op::Unpool(op) => {
                record.groups = op.groups;
                code::UNPOOL
            }
            Op::Select(op) => {
                record.count = word(op.count);
                code::SELECT
            }
            Op::Norm(op) => {
                [record.operands[1], record.operands[2]] = [op.gain, op.bias].map(tensor);
                record.flags =
                    flag(op.per_head, code::PER_HEAD) | flag(op.modulated, code::MODULATED);
                record.parameter = op.eps;
                match op.kind {
                    super::NormKind::Layer => code::LAYER_NORM,
                    super::NormKind::Rms => code::RMS_NORM,
                }
            }
            Op::Rope(op) => {
                record.flags = flag(op.pairing == Pairing::SplitHalf, code::SPLIT_HALF);
                code::ROPE
            }
            Op::Activate(op) => code_of(&ACTIVATIONS, &op.function),
            Op::Append(_) => code::APPEND,
            Op::Add(..) => code::ADD,
            Op::Multiply(..) => code::MULTIPLY,
            Op::Exp2(_) => code::EXP2,
            Op::Copy(_) => code::COPY,
        };
        record
    }

    pub(super) fn decode(&self) -> Result<Operation, Cause> {
        let [first, second, third, fourth, fifth] = &self.operands;
        let (input, output) = (|| first.tensor("input"), self.output.tensor("output")?);
        let is_set = |flag: u32| self.flags & flag != 0;
        let both = || Ok((first.tensor("first input")?, second.tensor("second input")?));
        // Each operation, with the operands and the flags that it may have.
        let (op, operands, flags) = match self.kind {
            code::GEMM => {
                let factors = || Ok([fourth.matrix("down factor")?, fifth.matrix("up factor")?]);
                let adapted = [*fourth, *fifth] != [TensorRecord::NONE; 2];
                let op = Gemm {
                    bias: third.optional("bias")?,
                    adapter: adapted.then(factors).transpose()?,
                    heads: output.shape.heads,
                    ..Gemm::new(input()?, second.matrix("weights")?)
                };
                (op.into(), 5, 0)
            }
            code::ATTENTION => {
                let op = Attention {
                    queries: first.tensor("queries")?,
                    keys: second.tensor("keys")?,
                    values: third.tensor("values")?,
                    mask: fourth.optional("mask")?,
                    scale: Some(self.parameter).filter(|&scale| scale != 0.0),
                    causal: is_set(code::CAUSAL),
                    last_key_count: size_of_words(self.count.max(1), self.count_length),
                    lists: fifth.optional("lists")?.map(|lists| (self.groups, lists)),
                };
                (op.into(), 5, code::CAUSAL)
            }
            code::POOL => (Pool::new(input()?, self.groups).into(), 1, 0),
            code::UNPOOL => {
                let (gate, pooled) = (second.tensor("gate")?, third.tensor("pooled rows")?);
                (
                    Unpool::new(input()?, gate, pooled, self.groups).into(),
                    3,
                    0,
                )
            }
            code::SELECT => {
                let (queries, keys) = (first.tensor("queries")?, second.tensor("keys")?);
                (Select::new(queries, keys, self.count as usize).into(), 2, 0)
            }
            code::LAYER_NORM | code::RMS_NORM => {
                let is_layer = self.kind == code::LAYER_NORM;
                let new = if is_layer { Norm::layer } else { Norm::rms };
                let op = Norm {
                    per_head: is_set(code::PER_HEAD),
                    gain: second.optional("gain")?,
                    bias: third.optional("bias")?,
                    modulated: is_set(code::MODULATED),
                    ..new(input()?, self.parameter)
                };
                (op.into(), 3, code::PER_HEAD | code::MODULATED)
            }
            code::ROPE => {
                let pairing = if is_set(code::SPLIT_HALF) {
                    Pairing::SplitHalf
                } else {
                    Pairing::Adjacent
                };
                let op = Rope::new(input()?, second.tensor("table")?, pairing);
                (op.into(), 2, code::SPLIT_HALF)
            }
            code::ADD => (both().map(|(a, b)| Op::Add(a, b))?, 2, 0),
            code::MULTIPLY => (both().map(|(a, b)| Op::Multiply(a, b))?, 2, 0),
            code::APPEND => (Op::Append(input()?), 1, 0),
            code::EXP2 => (Op::Exp2(input()?), 1, 0),
            code::COPY => (Op::Copy(input()?), 1, 0),
            other => {
                let function = meaning(&ACTIVATIONS, other);
                let op = Activate {
                    function: function.ok_or(Cause::Invalid("kind", "is unknown"))?,
                    input: input()?,
                    factor: second.optional("factor")?,
                };
                (op.into(), 2, 0)
            }
        };
        let has_parameter = matches!(op, Op::Attention(_) | Op::Norm(_));
        let has_count = matches!(op, Op::Attention(_) | Op::Select(_));
        let has_groups = match &op {
            Op::Attention(op) => op.lists.is_some(),
            other => matches!(other, Op::Pool(_) | Op::Unpool(_)),
        };
        Cause::unless(
            self.operands[operands..]
                .iter()
                .all(|one| *one == TensorRecord::NONE)
                && self.flags & !flags == 0
                && (has_parameter || self.parameter == 0.0)
                && (has_count || self.count == 0)
                && (matches!(op, Op::Attention(_)) || self.count_length == 0)
                && (has_groups || self.groups == Groups::NONE),
            "record",
            "has an operand, a flag or a number that its operation lacks",
        )?;
        Ok(Operation { op, output })
    }
}
