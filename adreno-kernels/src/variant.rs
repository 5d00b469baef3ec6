//! The family of kernel variants, as data. Whatever is listed here is tested and offered to the tuner.

use std::fmt;

use crate::{AttentionVariant, DotProduct};

/// The limits that a set of kernels keeps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// At most 256 lanes a work-group, 32 accumulators a lane (64 in the GEMM), 32 KiB of local memory
    /// and 256 MiB a scratch buffer.
    Adreno,
    /// At most 256 lanes, 64 accumulators, 48 KiB of local memory and 2 GiB a scratch buffer.
    Desktop,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[Self::Adreno, Self::Desktop];

    /// The most accumulators that a lane may keep through a kernel's main loop. Attention may have as many
    /// again for the PV product of one block of keys. The GEMM, whose lanes keep little else, may have 64 in
    /// any profile.
    #[must_use]
    pub const fn accumulators(self) -> usize {
        self.pick(32, 64)
    }

    /// The most local memory that a work-group may use.
    #[must_use]
    pub const fn local_bytes(self) -> usize {
        self.pick(32 << 10, 48 << 10)
    }

    /// The largest scratch buffer.
    #[must_use]
    pub const fn buffer_bytes(self) -> usize {
        self.pick(256 << 20, i32::MAX as usize)
    }

    /// A GEMM that widens its rows, as a feed-forward layer does, takes as many at a time as fit this.
    pub(crate) const fn strip_bytes(self) -> usize {
        self.pick(62 << 20, 320 << 20)
    }

    /// Attention takes as many heads at a time as have INT8 operands that fit this.
    pub(crate) const fn attention_bytes(self) -> usize {
        self.pick(32 << 20, 160 << 20)
    }

    const fn pick(self, adreno: usize, desktop: usize) -> usize {
        match self {
            Self::Adreno => adreno,
            Self::Desktop => desktop,
        }
    }

    /// The GEMM variants within the limits, the likeliest first.
    pub fn gemm_variants(self) -> impl Iterator<Item = GemmVariant> {
        self.in_order(GemmVariant::ALL)
    }

    /// The attention variants within the limits, the likeliest first.
    pub fn attention_variants(self) -> impl Iterator<Item = AttentionVariant> {
        self.in_order(AttentionVariant::ALL)
    }

    /// Only the first of `all` is likelier on a desktop than on an Adreno.
    fn in_order<T: Copy>(self, all: &'static [T]) -> impl Iterator<Item = T> {
        let (last, first) = all.split_at(self.pick(1, 0));
        first.iter().chain(last).copied()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Adreno => "adreno",
            Self::Desktop => "desktop",
        })
    }
}

/// A tiling of the GEMM. It prints as the work-group's tile, the lane's tile, and how operands
/// reach a lane: `staged`, `direct`, `broadcast` or `image`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmVariant {
    /// Rows and columns of a work-group.
    pub(crate) tile: [usize; 2],
    /// Rows and columns of a lane.
    pub(crate) lane: [usize; 2],
    pub(crate) feed: Feed,
    pub(crate) unroll: usize,
}

/// How a GEMM's operands reach a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Feed {
    /// Both through the cache.
    Direct,
    /// Both through local memory.
    Staged,
    /// The columns from local memory, at an address that 64 lanes share. Their four rows each come
    /// through the cache.
    Broadcast,
    /// The same, with the rows through an image.
    Image,
}

impl GemmVariant {
    /// Every variant.
    pub const ALL: &[Self] = &[
        Self::new([64, 128], [8, 8], Feed::Staged),
        Self::new([256, 32], [4, 16], Feed::Image),
        Self::new([256, 16], [4, 16], Feed::Broadcast),
        Self::new([256, 64], [4, 16], Feed::Broadcast),
        Self::new([256, 32], [4, 8], Feed::Image),
        Self::new([128, 64], [8, 4], Feed::Staged),
        Self::new([64, 64], [8, 4], Feed::Staged),
        Self::new([64, 32], [8, 4], Feed::Staged),
        Self::new([64, 64], [4, 4], Feed::Staged),
        Self::DIRECT,
    ];

    /// Has no barrier, so a CPU compiles and runs it soonest.
    pub(crate) const DIRECT: Self = Self {
        unroll: 4,
        ..Self::new([64, 64], [8, 4], Feed::Direct)
    };

    pub(crate) const fn new(tile: [usize; 2], lane: [usize; 2], feed: Feed) -> Self {
        Self {
            tile,
            lane,
            feed,
            unroll: 8,
        }
    }

    /// Whether any operand passes through local memory.
    pub(crate) const fn is_staged(self) -> bool {
        !matches!(self.feed, Feed::Direct)
    }

    /// Lanes of a work-group.
    #[must_use]
    pub const fn lanes(self) -> usize {
        self.tile[0] * self.tile[1] / self.accumulators()
    }

    /// Accumulators that a lane keeps through the main loop.
    #[must_use]
    pub const fn accumulators(self) -> usize {
        self.lane[0] * self.lane[1]
    }

    pub(crate) const fn local_bytes(self) -> usize {
        match self.feed {
            Feed::Direct => 16,
            Feed::Staged => 2 * 32 * (self.tile[0] + self.tile[1]),
            Feed::Broadcast | Feed::Image => 2 * 32 * self.tile[1],
        }
    }
}

impl fmt::Display for GemmVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([rows, columns], [lane_rows, lane_columns]) = (self.tile, self.lane);
        let feed = match self.feed {
            Feed::Direct => "direct",
            Feed::Staged => "staged",
            Feed::Broadcast => "broadcast",
            Feed::Image => "image",
        };
        f.pad(&format!(
            "{rows}x{columns}-{lane_rows}x{lane_columns}-{feed}"
        ))
    }
}

/// The choices that turn a description of work into source and dispatches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Kernels {
    /// The limits that plans are held to.
    pub profile: Profile,
    /// The dot product.
    pub dot: DotProduct,
    /// The GEMM's tiling.
    pub gemm: GemmVariant,
    /// The form of attention.
    pub attention: AttentionVariant,
}

impl Kernels {
    /// The variants that are likeliest to be fast in `profile`.
    #[must_use]
    pub fn new(profile: Profile, dot: DotProduct) -> Self {
        Self {
            profile,
            dot,
            gemm: profile
                .gemm_variants()
                .next()
                .unwrap_or(GemmVariant::DIRECT),
            attention: profile
                .attention_variants()
                .next()
                .unwrap_or(AttentionVariant::DIRECT),
        }
    }

    /// The variants that suit an OpenCL implementation on a CPU.
    #[must_use]
    pub const fn for_cpu() -> Self {
        Self {
            profile: Profile::Desktop,
            dot: DotProduct::Plain,
            gemm: GemmVariant::DIRECT,
            attention: AttentionVariant::DIRECT,
        }
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            profile,
            dot,
            gemm,
            attention,
        } = self;
        write!(
            f,
            "{profile} profile, {dot} dot product, GEMM {gemm}, attention {attention}"
        )
    }
}
