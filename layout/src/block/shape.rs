//! The dimensions of a transformer block and the names of its matrices.

use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use crate::{LayoutError, tile};

/// One of a block's ten weight matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Projection {
    /// Self-attention queries.
    SelfQ,
    /// Self-attention keys.
    SelfK,
    /// Self-attention values.
    SelfV,
    /// Self-attention output.
    SelfOut,
    /// Cross-attention queries.
    CrossQ,
    /// Cross-attention keys, from the context.
    CrossK,
    /// Cross-attention values, from the context.
    CrossV,
    /// Cross-attention output.
    CrossOut,
    /// Feed-forward, before GELU.
    FfnUp,
    /// Feed-forward, after GELU.
    FfnDown,
}

impl Projection {
    /// Every projection, in storage order.
    pub const ALL: [Self; 10] = [
        Self::SelfQ,
        Self::SelfK,
        Self::SelfV,
        Self::SelfOut,
        Self::CrossQ,
        Self::CrossK,
        Self::CrossV,
        Self::CrossOut,
        Self::FfnUp,
        Self::FfnDown,
    ];
}

/// Which set of adapters a pass applies. A model with one expert uses only the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Expert {
    /// The early, noisy sampling steps.
    Semantic,
    /// The late sampling steps.
    Detail,
}

impl Expert {
    /// Both experts, in storage order.
    pub const ALL: [Self; 2] = [Self::Semantic, Self::Detail];
}

/// The dimensions that every block of a model shares.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct BlockShape {
    /// Attention heads.
    pub heads: u32,
    /// Channels of one head: 64, 128 or 256.
    pub head_dim: u32,
    /// Feed-forward width, a multiple of 32.
    pub ffn: u32,
    /// Added to the variance in every norm.
    pub eps: f32,
    /// Adapter rank by expert and projection: 0 for none, else a multiple of 32.
    pub ranks: [[u32; 10]; 2],
}

const_assert_eq!(size_of::<BlockShape>(), 96);

impl BlockShape {
    /// The widest hidden state.
    pub const MAX_DIM: u32 = 8192;
    /// The widest feed-forward layer.
    pub const MAX_FFN: u32 = 32768;
    /// The highest adapter rank.
    pub const MAX_RANK: u32 = 1024;

    /// Wan2.1 1.3B, with no adapters.
    #[doc(hidden)]
    pub const WAN: Self = Self::new(12, 128, 8960);

    /// A shape with no adapters and an `eps` of 1e-6.
    #[must_use]
    pub const fn new(heads: u32, head_dim: u32, ffn: u32) -> Self {
        Self {
            heads,
            head_dim,
            ffn,
            eps: 1e-6,
            ranks: [[0; 10]; 2],
        }
    }

    /// Gives the detail expert an adapter of `rank` on all eight attention projections, as DCM has.
    #[must_use]
    pub fn with_detail_rank(mut self, rank: u32) -> Self {
        self.ranks[Expert::Detail as usize][..Projection::FfnUp as usize].fill(rank);
        self
    }

    /// Width of the hidden state.
    #[must_use]
    pub const fn dim(&self) -> usize {
        self.heads as usize * self.head_dim as usize
    }

    /// The inputs and outputs of `projection`.
    #[must_use]
    pub const fn extent(&self, projection: Projection) -> (usize, usize) {
        match projection {
            Projection::FfnUp => (self.dim(), self.ffn as usize),
            Projection::FfnDown => (self.ffn as usize, self.dim()),
            _ => (self.dim(), self.dim()),
        }
    }

    /// The rank of `expert`'s adapter on `projection`; 0 if it has none.
    #[must_use]
    pub const fn rank(&self, expert: Expert, projection: Projection) -> usize {
        self.ranks[expert as usize][projection as usize] as usize
    }

    pub(crate) fn validate(&self) -> Result<(), LayoutError> {
        let whole_tiles = |len: u32| len.is_multiple_of(tile::SIDE as u32);
        let rule = if !matches!(self.head_dim, 64 | 128 | 256) {
            "a head must have 64, 128 or 256 channels"
        } else if !(1..=Self::MAX_DIM / self.head_dim).contains(&self.heads) {
            "the heads must come to between 64 and 8192 channels"
        } else if !(1..=Self::MAX_FFN).contains(&self.ffn) || !whole_tiles(self.ffn) {
            "the feed-forward width must be a multiple of 32, up to 32768"
        } else if self
            .ranks
            .as_flattened()
            .iter()
            .any(|&r| r > Self::MAX_RANK || !whole_tiles(r))
        {
            "an adapter's rank must be a multiple of 32, up to 1024"
        } else if !(self.eps > 0.0 && self.eps < 1.0) {
            "eps must lie between 0 and 1"
        } else {
            return Ok(());
        };
        Err(LayoutError::Shape(rule))
    }
}
