//! The variants of attention's INT8 kernel.

use std::fmt;

/// How lanes read the keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reading {
    /// From local memory, at an address for each lane.
    Staged,
    /// From local memory, at an address for each wave. A lane has one query, in its registers.
    Broadcast,
    /// Through the cache.
    Direct,
    /// Through images.
    Image,
}

/// A form of attention. It prints as fused or split, the work-group's queries and channels, the
/// lane's, how keys and values are read, and after `m` the channels of one pass of a lane's PV product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionVariant {
    /// Queries of a work-group.
    pub(super) queries: usize,
    /// A lane's outputs, over four.
    pub(super) lane_channels: usize,
    /// How many of those one pass of its PV product makes.
    pub(super) pv_channels: usize,
    pub(super) reading: Reading,
    /// Whether scores, softmax and the PV product are three kernels.
    pub(super) split: bool,
    pub(super) unroll: usize,
}

impl AttentionVariant {
    /// Every variant.
    pub const ALL: &[Self] = &[
        Self {
            pv_channels: 8,
            // Any further is slower on an H100.
            unroll: 16,
            ..Self::fused(32, Reading::Staged)
        },
        Self::fused(64, Reading::Staged),
        Self::fused(32, Reading::Staged),
        Self::fused(64, Reading::Broadcast),
        // Unrolled further, it fetches so far ahead that registers spill.
        Self {
            unroll: 8,
            ..Self::fused(64, Reading::Image)
        },
        Self::DIRECT,
        Self {
            split: true,
            ..Self::fused(32, Reading::Staged)
        },
    ];

    pub(crate) const DIRECT: Self = Self {
        unroll: 4,
        ..Self::fused(32, Reading::Direct)
    };

    const fn fused(queries: usize, reading: Reading) -> Self {
        Self {
            queries,
            lane_channels: 8,
            pv_channels: 4,
            reading,
            split: false,
            // All of a head of 128.
            unroll: 32,
        }
    }

    /// Lanes of a work-group.
    #[must_use]
    pub const fn lanes(self) -> usize {
        4 * self.queries
    }

    /// FP32 accumulators of the output, which a lane keeps from one block of keys to the next.
    #[must_use]
    pub const fn accumulators(self) -> usize {
        4 * self.lane_channels
    }

    /// INT32 accumulators that a lane has beside those, for the PV product of one block of keys.
    #[must_use]
    pub const fn passing_sums(self) -> usize {
        4 * self.pv_channels
    }

    /// Output channels of a work-group. Wider heads are shared among several.
    pub(super) const fn channels(self) -> usize {
        16 * self.lane_channels
    }
}

impl fmt::Display for AttentionVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = if self.split { "split" } else { "fused" };
        let (lane_queries, reading) = match self.reading {
            Reading::Staged => (4, "staged"),
            Reading::Broadcast => (1, "broadcast"),
            Reading::Direct => (4, "direct"),
            Reading::Image => (4, "image"),
        };
        let [lane_channels, pass] =
            [self.accumulators(), self.passing_sums()].map(|sums| sums / lane_queries);
        let (queries, channels) = (self.queries, self.channels());
        f.pad(&format!(
            "{form}-{queries}x{channels}-{lane_queries}x{lane_channels}-{reading}-m{pass}"
        ))
    }
}
