//! Attention in INT8, with FP32 for the queries that need it.

pub(crate) mod few;
pub(crate) mod float;
mod form;
mod integer;
pub(crate) mod operands;
mod problem;
mod sparse;
mod variant;

pub(crate) use form::Form;
pub(crate) use problem::{Mask, Problem};
pub(crate) use sparse::Lists;
pub use variant::AttentionVariant;

use crate::plan::{Builder, Slot, require};
use crate::strided::Strided;
use crate::{Element, Kernels, Plan, PlanError, Tensor};

/// What a head's channels must be a multiple of.
pub(crate) const HEAD_UNIT: usize = 64;
/// For copies of tensors whose heads are not.
pub(crate) const PADDED: [Slot; 4] = [
    Slot::scratch("padded queries"),
    Slot::scratch("padded keys"),
    Slot::scratch("padded values"),
    Slot::scratch("padded output"),
];
/// Keys that share a scale of their weights.
const BLOCK: usize = 64;

/// The output channels that one work-group makes.
const fn part_channels(head_dim: usize) -> usize {
    if head_dim.is_multiple_of(128) {
        128
    } else {
        HEAD_UNIT
    }
}

/// Whether the output may replace the queries. A query is read again after another part of its head is stored.
pub(crate) const fn works_in_place(channels: usize) -> bool {
    channels <= 128
}

/// Attention's arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mixing {
    /// Both products in INT8. The kernel estimates each query's error, and those that INT8 serves badly
    /// are redone as in [`Float`](Self::Float).
    #[default]
    Int8,
    /// FP32 throughout, on the operands as given. On an H100 it takes three times as long.
    Float,
}

/// `output = softmax(scale · q kᵀ + mask) v` for each head.
///
/// | Buffer | Holds |
/// |---|---|
/// | `q`, `output` | `[queries][heads · head_dim]` |
/// | `k`, `v` | `[keys][kv_heads · head_dim]` |
/// | `mask`, if there is one | `[queries][keys]` |
///
/// The inputs may lie in one buffer. Relative L1 against FP64 is at most 0.03 over a call, though a single
/// query can be worse. A key and value that a query does not see change no bit of its output, but must be
/// finite. A query that sees no key gives zeros. Scratch is at most about a byte for each value of `q`,
/// `k` and `v`; the split variant adds 3 KiB a key. Up to 16 queries take a few MiB instead, whatever the keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Query rows.
    pub queries: usize,
    /// Key and value rows.
    pub keys: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. Query head `h` reads head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Channels of a head: a multiple of 64, up to 512.
    pub head_dim: usize,
    /// Multiplies the dot products.
    pub scale: f32,
    /// Whether the last query sees every key, and each earlier one a key fewer.
    pub causal: bool,
    /// Added to the scores of every head. A value below -1e29, or a NaN, hides its key.
    pub mask: Option<Tensor>,
    /// How many equal keys the last one stands for. If that is many, [`Mixing::Float`] is quicker.
    pub last_key_count: u32,
    /// The arithmetic. Up to 16 queries always take FP32, which is quicker for so few.
    pub mixing: Mixing,
    /// The queries' place.
    pub q: Tensor,
    /// The keys' place.
    pub k: Tensor,
    /// The values' place.
    pub v: Tensor,
    /// The output's place.
    pub output: Tensor,
}

impl Attention {
    /// Unmasked attention on dense tensors, scaled by `1 / sqrt(head_dim)`.
    ///
    /// The rows come first here, and last in the NPU's `Heads::new`. A
    /// [program](heterovdiff_layout::program) names each size, and runs on both engines.
    #[must_use]
    pub fn new(
        queries: usize,
        keys: usize,
        heads: usize,
        head_dim: usize,
        element: Element,
    ) -> Self {
        let dense = Tensor::dense(element, heads.saturating_mul(head_dim));
        Self {
            queries,
            keys,
            heads,
            kv_heads: heads,
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            causal: false,
            mask: None,
            last_key_count: 1,
            mixing: Mixing::Int8,
            q: dense,
            k: dense,
            v: dense,
            output: dense,
        }
    }

    /// Shares `kv_heads` heads of dense keys and values among the query heads.
    #[must_use]
    pub const fn grouped(mut self, kv_heads: usize) -> Self {
        self.kv_heads = kv_heads;
        self.k.stride = kv_heads.saturating_mul(self.head_dim);
        self.v.stride = self.k.stride;
        self
    }

    /// The dispatches that quantise the inputs and attend.
    ///
    /// # Errors
    /// Names the first size or offset that is not allowed.
    pub fn plan(&self, kernels: &Kernels) -> Result<Plan, PlanError> {
        self.validate()?;
        let (width, kv_width) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let q = self
            .q
            .view(Slot::input("q"), self.queries, width)
            .checked(4)?;
        let k = self
            .k
            .view(Slot::input("k"), self.keys, kv_width)
            .checked(4)?;
        let v = self
            .v
            .view(Slot::input("v"), self.keys, kv_width)
            .checked(4)?;
        let output = self
            .output
            .view(Slot::output("output"), self.queries, width)
            .checked(4)?;
        let mask = self
            .mask
            .map(|mask| {
                mask.view(Slot::input("mask"), self.queries, self.keys)
                    .checked(1)
            })
            .transpose()?;

        let mut builder = Builder::new(kernels, "attention");
        let mask = mask.map(Mask::of_rows);
        if self.queries <= few::MOST_QUERIES {
            builder.attend_few(&few::Problem {
                q: Strided::of_rows(q, self.heads),
                k: Strided::of_rows(k, self.kv_heads),
                v: Strided::of_rows(v, self.kv_heads),
                mask,
                sparse: None,
                output: Strided::of_rows(output, self.heads),
                scale: self.scale,
                causal: self.causal,
                last_key_count: self.last_key_count as usize,
            });
            return builder.finish();
        }
        builder.attend(&Problem {
            attention: *self,
            channels: self.head_dim,
            q,
            k,
            v,
            mask,
            sparse: None,
            output,
        });
        builder.finish()
    }

    fn validate(&self) -> Result<(), PlanError> {
        let counts = 1..=1 << 24;
        require(
            counts.contains(&self.queries) && counts.contains(&self.keys),
            "attention needs 1 to 2^24 queries and keys",
        )?;
        require(
            (64..=512).contains(&self.head_dim) && self.head_dim.is_multiple_of(64),
            "a head must have a multiple of 64 channels, up to 512",
        )?;
        require(
            (1..=1024).contains(&self.heads) && self.heads.is_multiple_of(self.kv_heads),
            "there must be 1 to 1024 heads, a multiple of the key heads",
        )?;
        require(self.scale.is_finite(), "the scale must be finite")?;
        require(
            self.last_key_count > 0,
            "the last key must count at least once",
        )
    }
}
