//! FlashAttention.

use hexagon_ops::attention::{self, Heads, Inputs};
use static_assertions::const_assert_eq;

use crate::buffers::{Buffer, Growing, Loans, Matrix, Needs};
use crate::npu::Npu;
use crate::status::{Failure, Message, Status, report};

/// In `flags`: the last query sees every key, and each earlier one a key fewer.
pub const HVD_CAUSAL: u32 = 1;

/// `output = softmax(scale * queries keys^T + mask) values`, for each head.
///
/// All matrices are `HVD_F16`. A row is a token, with its heads side by side. There may be more
/// query heads than key heads: query head `h` then reads key head `h / (heads / kv_heads)`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Attention {
    /// `sizeof(hvd_attention_args)`.
    pub size: usize,
    /// `[queries][heads * head_dim]`.
    pub queries: Matrix,
    /// `[keys][kv_heads * head_dim]`.
    pub keys: Matrix,
    /// As `keys`.
    pub values: Matrix,
    /// `[queries][keys]`, or all zero for none. Minus infinity hides a key.
    pub mask: Matrix,
    /// As `queries`.
    pub output: Matrix,
    /// See `hvd_attention_needs`.
    pub scratch: Buffer,
    /// A multiple of 32, up to 512.
    pub head_dim: u32,
    /// Zero or `HVD_CAUSAL`.
    pub flags: u32,
    /// How many equal keys the last one stands for. Zero means one.
    pub last_key_count: u32,
    /// From 2^-12 to 2^8. Zero means `1 / sqrt(head_dim)`.
    pub scale: f32,
}

const_assert_eq!(size_of::<Attention>(), 33 * size_of::<usize>() + 16);

impl Growing for Attention {}

impl Attention {
    fn heads(&self) -> Result<Heads, Failure> {
        let size = self.head_dim as usize;
        let count = |matrix: &Matrix| {
            matrix
                .columns
                .checked_div(size)
                .filter(|count| count * size == matrix.columns)
        };
        let (Some(heads), Some(kv_heads)) = (count(&self.queries), count(&self.keys)) else {
            return Err(Failure::Invalid(
                "head_dim",
                "must divide the columns of queries and keys",
            ));
        };
        if self.flags & !HVD_CAUSAL != 0 {
            return Err(Failure::Invalid("flags", "has an unknown bit"));
        }
        let heads = Heads::new(heads, size, self.queries.rows, self.keys.rows)
            .with_kv_heads(kv_heads)
            .with_causal(self.flags == HVD_CAUSAL)
            .with_last_key_count(self.last_key_count.max(1));
        Ok(if self.scale == 0.0 {
            heads
        } else {
            heads.with_scale(self.scale)
        })
    }

    fn masked(&self) -> bool {
        self.mask.rows != 0 || !self.mask.data.is_null()
    }
}

/// Says how much memory `hvd_attention` needs. It reads only sizes and options, so the buffers may
/// still be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_attention_needs(
    args: *const Attention,
    needs: *mut Needs,
    message: *mut Message,
) -> Status {
    let work = |loans: Loans| {
        let args = loans.growing("args", args)?;
        let heads = args.heads()?;
        let scratch_bytes = attention::scratch_bytes(&heads, args.masked())?;
        let vtcm_bytes = attention::vtcm_bytes(&heads, args.masked())?;
        loans.answer("needs", needs, Needs::new(scratch_bytes, vtcm_bytes))
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}

/// FlashAttention, within 0.01 (relative L1) of FP64. A query that sees no key gives zeros.
///
/// Gives `HVD_OVERFLOW` if a query, key or value is not below 65,504 in size, or a query's largest
/// score is beyond 11,090 either way; and `HVD_NOT_FINITE` for NaN or plus infinity in the mask.
///
/// A host emulates this, even on a phone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_attention(
    npu: *const Npu,
    args: *const Attention,
    message: *mut Message,
) -> Status {
    let work = |mut loans: Loans| {
        let args = loans.growing("args", args)?;
        let heads = args.heads()?;
        let mut inputs = Inputs::new(
            loans.input("queries", args.queries)?,
            loans.input("keys", args.keys)?,
            loans.input("values", args.values)?,
        );
        if args.masked() {
            inputs = inputs.with_mask(loans.input("mask", args.mask)?);
        }
        let output = loans.output("output", args.output)?;
        let needed = attention::scratch_bytes(&heads, args.masked())?;
        let scratch = loans.write("scratch", args.scratch, needed)?;
        loans.launch(npu, |npu| {
            attention::forward(npu, &heads, inputs, output, scratch)
        })
    };
    // SAFETY: the crate's contract.
    unsafe { report(message, || work(Loans::new())) }
}
