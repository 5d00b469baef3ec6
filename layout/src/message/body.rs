//! The fixed parts of requests.

use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use super::Run;
use crate::{BlockShape, Expert};

/// Bytes of a mapped region. A span of no bytes needs no region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// The [`Map::region`].
    pub region: i32,
    /// The first byte.
    pub offset: u32,
    /// The length.
    pub bytes: u32,
}

impl Span {
    /// Whether the DSP could map all of it for a [`Run`].
    #[doc(hidden)]
    #[must_use]
    pub fn is_mappable(&self) -> bool {
        self.region >= 0 && self.offset.saturating_add(self.bytes) as usize <= Run::MAX_END
    }
}

/// Powers the DSP, and takes VTCM, HMX and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Start {
    /// The most threads to use, or 0 for one per HVX context.
    pub most_threads: u32,
}

/// Makes a region usable in spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Map {
    /// The descriptor that the host gave to `fastrpc_mmap`.
    pub region: i32,
    /// The region's length.
    pub bytes: u32,
}

/// Runs consecutive blocks in place on a hidden state. One [`BlockBuffers`] per block follows.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Blocks {
    /// The shape of every block.
    pub shape: BlockShape,
    /// The first block's place in the stack, for reports.
    pub first: u32,
    /// An index into [`Expert::ALL`].
    pub expert: u32,
    /// See [`PassInputs::tokens`](crate::PassInputs::tokens).
    pub tokens: u32,
    /// See [`Context::last_row_count`](crate::Context::last_row_count).
    pub last_row_count: u32,
    /// See [`PassInputs::modulation`](crate::PassInputs::modulation).
    pub modulation: Span,
    /// See [`PassInputs::rope`](crate::PassInputs::rope).
    pub rope: Span,
    /// See [`Context::rows`](crate::Context::rows).
    pub context: Span,
    /// FP32 `[tokens][dim]`, read and written.
    pub hidden: Span,
    /// Working memory.
    pub scratch: Span,
}

impl Blocks {
    /// The most blocks in one request.
    pub const MAX_COUNT: usize = 128;

    /// The expert, if the index names one.
    #[must_use]
    pub fn expert(&self) -> Option<Expert> {
        Expert::ALL.get(self.expert as usize).copied()
    }
}

/// What belongs to one block of [`Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BlockBuffers {
    /// The block's region.
    pub weights: Span,
    /// Where its cross-attention keys and values are kept.
    pub keys_values: Span,
    /// 1 if an earlier request left them there for this context and expert, else 0.
    pub reuse_keys_values: u32,
}

/// Runs steps of a decoder's plan. The steps' records follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Decode {
    /// The decoder's weights.
    pub weights: Span,
    /// The plan's banks, read and written. Unused ones are empty.
    pub banks: [Span; Decode::MAX_BANKS],
}

impl Decode {
    /// The most banks of a plan.
    pub const MAX_BANKS: usize = 6;
}

/// A kernel that can be run alone. Tensors are row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// FP16 input, FP16 output.
    Exp2,
    /// FP32 input, FP16 output.
    Cast,
    /// Sizes: inputs, outputs. Inputs: INT8 tiles, FP32 scales. Output: FP16 weight tiles.
    Dequant,
    /// Sizes: inputs, outputs, rows. Inputs: INT8 tiles, FP32 scales, FP16 activations. FP16 output.
    Gemm,
    /// Sizes: queries, keys, heads, head size. Inputs: FP16 Q, K and V. FP16 output.
    Attention,
}

impl Kernel {
    /// Every kernel, in the order of their numbers.
    pub const ALL: [Self; 5] = [
        Self::Exp2,
        Self::Cast,
        Self::Dequant,
        Self::Gemm,
        Self::Attention,
    ];
}

/// Runs one [`Kernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct KernelCall {
    /// An index into [`Kernel::ALL`].
    pub kernel: u32,
    /// As the kernel lists them, each at most [`KernelCall::MAX_SIZE`].
    pub sizes: [u32; 4],
    /// As the kernel lists them.
    pub inputs: [Span; 3],
    /// The result.
    pub output: Span,
    /// Working memory.
    pub scratch: Span,
}

impl KernelCall {
    /// The largest of any one size.
    pub const MAX_SIZE: u32 = 1 << 18;

    /// The kernel, if the index names one.
    #[must_use]
    pub fn kernel(&self) -> Option<Kernel> {
        Kernel::ALL.get(self.kernel as usize).copied()
    }
}

/// Runs one instruction beside its model, on seeded operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Probe {
    /// The instruction's place in the instruction layer's table.
    pub index: u32,
    /// How many sets of operands, at most [`Probe::MAX_ROUNDS`].
    pub rounds: u32,
}

impl Probe {
    /// Keeps a call short.
    pub const MAX_ROUNDS: u32 = 4096;
}

const_assert_eq!(size_of::<Span>(), 12);
const_assert_eq!(size_of::<Start>(), 4);
const_assert_eq!(size_of::<Map>(), 8);
const_assert_eq!(size_of::<Blocks>(), 172);
const_assert_eq!(size_of::<BlockBuffers>(), 28);
const_assert_eq!(size_of::<Decode>(), 84);
const_assert_eq!(size_of::<KernelCall>(), 80);
const_assert_eq!(size_of::<Probe>(), 8);
