//! A program as C writes it, for a device and for the DSP: an array of operations.

use core::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use heterovdiff_layout::program::{Program, Record, code};
use static_assertions::assert_eq_size;

use crate::attention::HVD_CAUSAL;
use crate::buffers::Loans;
use crate::status::{Failure, Message, Status, report};
use crate::tensor::Tensor;

/// `input weights + bias + (input down) up`, for each row. Operands: the input, the weights, and
/// optionally an `HVD_F32` bias and an adapter's two matrices. The input passes through FP16.
pub const HVD_OP_GEMM: u32 = 1;
/// `softmax(scale * queries keys^T + mask) values`. Operands: queries, keys, values, and optionally
/// a mask, in which -8,192 or less hides a key. Keys may have fewer heads. Flag: `HVD_CAUSAL`.
///
/// A fifth operand, the lists, makes it block-sparse, with no mask, flag or `count`. `groups` cuts
/// the queries and the keys. The lists have a token for each group of queries and a channel for each
/// group of keys: 1 where the queries see those keys in that head, and 0 where they skip them.
pub const HVD_OP_ATTENTION: u32 = 2;
/// Makes its operand the last tokens of the output, at the run's lengths. In half of a cache the
/// earlier tokens stay, and any later ones are lost. In a plain buffer every other byte stays, heads
/// have any size, and values round as in `HVD_OP_COPY`.
pub const HVD_OP_APPEND: u32 = 3;
/// Layer norm. Operands: the input, and optionally a gain and a bias. `parameter` is `eps`. Flags:
/// `HVD_PER_HEAD`, `HVD_MODULATED`.
pub const HVD_OP_LAYER_NORM: u32 = 4;
/// RMS norm, otherwise as `HVD_OP_LAYER_NORM`.
pub const HVD_OP_RMS_NORM: u32 = 5;
/// Rotates pairs of channels. Operands: the input, and a table in which the same pairs are a cosine
/// and a sine. Flag: `HVD_SPLIT_HALF`.
pub const HVD_OP_ROPE: u32 = 6;
/// GELU by the error function. Operands: the input, and optionally a factor for the result, which
/// makes the gated form.
pub const HVD_OP_GELU: u32 = 7;
/// GELU in its tanh form, otherwise as `HVD_OP_GELU`.
pub const HVD_OP_GELU_TANH: u32 = 8;
/// SiLU, otherwise as `HVD_OP_GELU`.
pub const HVD_OP_SILU: u32 = 9;
/// ReLU, otherwise as `HVD_OP_GELU`.
pub const HVD_OP_RELU: u32 = 10;
/// The sum of two operands.
pub const HVD_OP_ADD: u32 = 11;
/// The product of two operands.
pub const HVD_OP_MULTIPLY: u32 = 12;
/// Two to the power of its operand, which must be under 16.
pub const HVD_OP_EXP2: u32 = 13;
/// Its operand, in the output's type and order.
pub const HVD_OP_COPY: u32 = 14;
/// The mean of each of the `groups` of its operand's tokens.
pub const HVD_OP_POOL: u32 = 15;
/// `input + gate * pooled`, where each token takes the row of its group. Operands: the input, the
/// gate, and the pooled rows, with a token for each of the `groups`.
pub const HVD_OP_UNPOOL: u32 = 16;
/// For each query and head, a channel for each key: 1 for the `count` keys with which it has the
/// largest dot products, and 0 for the others. Operands: queries, keys.
pub const HVD_OP_SELECT: u32 = 17;

/// In a norm's `flags`: each head is normalised alone, and not the whole row.
pub const HVD_PER_HEAD: u32 = 2;
/// In a norm's `flags`: the factor is one plus the gain.
pub const HVD_MODULATED: u32 = 4;
/// In RoPE's `flags`: a pair is channel `i` of each half of a head, and not `2i` and `2i + 1`.
pub const HVD_SPLIT_HALF: u32 = 8;

/// One operation. A program is an array of them, which every device accepts or refuses alike.
///
/// From `HVD_OP_LAYER_NORM` to `HVD_OP_COPY`, an operand's axes of size 1 broadcast, and the output
/// may be the very tensor that an operand is. Otherwise an output shares no byte with an operand.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Operation {
    /// `sizeof(hvd_operation)`, as `HVD_OPERATION` sets it.
    pub size: u32,
    /// An `HVD_OP_` value.
    pub kind: u32,
    /// Any of the flags that the kind has.
    pub flags: u32,
    /// A norm's `eps`, from 1e-30 to 1. Or attention's scale, from 2^-12 to 2^8, where zero means
    /// `1 / sqrt(channels)`.
    pub parameter: f32,
    /// In attention, the most equal keys that the last one stands for. Zero means one. Or the keys
    /// to select.
    pub count: u32,
    /// Zero if `count` is fixed, or `HVD_LENGTH(n)`.
    pub count_length: u32,
    /// In the order that the kind gives. The rest are all zero.
    pub operands: [Tensor; 5],
    /// The result.
    pub output: Tensor,
    /// Where the kind has groups of adjacent tokens: up to eight runs, each a count of groups and
    /// their size from 1 to 256, then zeros. The last run goes on for as long as the tokens do, and
    /// the last group has those that are left. So `{{1, 64}}` is any number of groups of 64.
    pub groups: [[u32; 2]; 8],
}

// Operations are read as the records of `heterovdiff_layout`, with no conversion.
assert_eq_size!(Operation, Record);
const _: () = {
    assert!(offset_of!(Operation, size) == offset_of!(Record, size));
    assert!(offset_of!(Operation, kind) == offset_of!(Record, kind));
    assert!(offset_of!(Operation, flags) == offset_of!(Record, flags));
    assert!(offset_of!(Operation, parameter) == offset_of!(Record, parameter));
    assert!(offset_of!(Operation, count) == offset_of!(Record, count));
    assert!(offset_of!(Operation, count_length) == offset_of!(Record, count_length));
    assert!(offset_of!(Operation, operands) == offset_of!(Record, operands));
    assert!(offset_of!(Operation, output) == offset_of!(Record, output));
    assert!(offset_of!(Operation, groups) == offset_of!(Record, groups));
    assert!(HVD_OP_GEMM == code::GEMM);
    assert!(HVD_OP_ATTENTION == code::ATTENTION);
    assert!(HVD_OP_APPEND == code::APPEND);
    assert!(HVD_OP_LAYER_NORM == code::LAYER_NORM);
    assert!(HVD_OP_RMS_NORM == code::RMS_NORM);
    assert!(HVD_OP_ROPE == code::ROPE);
    assert!(HVD_OP_GELU == code::GELU);
    assert!(HVD_OP_GELU_TANH == code::GELU_TANH);
    assert!(HVD_OP_SILU == code::SILU);
    assert!(HVD_OP_RELU == code::RELU);
    assert!(HVD_OP_ADD == code::ADD);
    assert!(HVD_OP_MULTIPLY == code::MULTIPLY);
    assert!(HVD_OP_EXP2 == code::EXP2);
    assert!(HVD_OP_COPY == code::COPY);
    assert!(HVD_OP_POOL == code::POOL);
    assert!(HVD_OP_UNPOOL == code::UNPOOL);
    assert!(HVD_OP_SELECT == code::SELECT);
    assert!(HVD_CAUSAL == code::CAUSAL);
    assert!(HVD_PER_HEAD == code::PER_HEAD);
    assert!(HVD_MODULATED == code::MODULATED);
    assert!(HVD_SPLIT_HALF == code::SPLIT_HALF);
};

impl Loans {
    /// The caller's operations, checked.
    pub fn program<'a>(
        &mut self,
        operations: *const Operation,
        count: usize,
    ) -> Result<Program<'a>, Failure> {
        let operations = self.array("operations", operations, count)?;
        Program::parse(bytemuck::cast_slice(operations)).map_err(Failure::Program)
    }
}

/// Checks a program, and gives the `bytes` of a buffer that serves `slot` at any lengths: zero if the
/// slot is unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_program_slot_bytes(
    operations: *const Operation,
    count: usize,
    slot: usize,
    bytes: *mut usize,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let needed = loans.program(operations, count)?.buffer_bytes(slot);
        loans.answer("bytes", bytes, needed)
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}
