//! The convolution's variants.

use std::fmt;

use heterovdiff_layout::tile;

use crate::variant::Feed;
use crate::{GemmVariant, Kernels, Profile, Program, gemm};

const MOST_LANES: usize = 256;

/// A tiling of the convolution. It prints as a work-group's pixels and most channels, a lane's, and
/// whether operands are staged in local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling(GemmVariant);

impl Tiling {
    /// Every tiling, the likeliest to be fast first.
    pub const ALL: &[Self] = &[
        Self::new([128, 32], [8, 4], true),
        Self::new([32, 96], [4, 4], true),
        Self::new([64, 32], [4, 4], true),
        Self::new([32, 32], [4, 4], false),
    ];

    const fn new(tile: [usize; 2], lane: [usize; 2], staged: bool) -> Self {
        let feed = if staged { Feed::Staged } else { Feed::Direct };
        Self(GemmVariant::new(tile, lane, feed))
    }

    /// The tiling that goes with `kernels`.
    #[must_use]
    pub fn of(kernels: &Kernels) -> Self {
        let first = Self::candidates(kernels).next();
        first.expect("the direct tiling suits all kernels")
    }

    /// Those within the profile, and staged only if the GEMM is.
    pub(super) fn candidates(kernels: &Kernels) -> impl Iterator<Item = Self> + use<> {
        let (profile, staged) = (kernels.profile, kernels.gemm.is_staged());
        let suits = move |tiling: &Self| tiling.fits(profile) && (staged || !tiling.0.is_staged());
        Self::ALL.iter().copied().filter(suits)
    }

    /// Whether it keeps to `profile`. A lane has two accumulators for each output: an INT32 within a
    /// tap of the kernel, and an FP32 across the taps.
    #[must_use]
    pub const fn fits(self, profile: Profile) -> bool {
        2 * self.0.accumulators() <= profile.accumulators() && self.0.lanes() <= MOST_LANES
    }

    /// The widest form that wastes no column on `outputs` channels.
    pub(super) fn for_outputs(mut self, outputs: usize) -> Self {
        let tiles = outputs.div_ceil(tile::SIDE);
        let mut widths = (1..=self.0.tile[1] / tile::SIDE).rev();
        self.0.tile[1] = tile::SIDE
            * widths
                .find(|&width| tiles.is_multiple_of(width))
                .unwrap_or(1);
        self
    }

    /// Pixels and channels of a work-group.
    pub(super) const fn tile(self) -> [usize; 2] {
        self.0.tile
    }

    /// The convolution in its widest form.
    #[doc(hidden)]
    #[must_use]
    pub fn program(self, kernels: &Kernels) -> Program {
        let kernels = Kernels {
            gemm: self.0,
            ..*kernels
        };
        let mut program = gemm::core("convolve", &kernels).fragment(include_str!("convolve.cl"));
        // Two taps' scales and sums lie beside the GEMM's slabs.
        program.local_bytes += 16 * self.0.tile[0];
        program.unrolled(self.0.unroll)
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
