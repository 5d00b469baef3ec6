//! A model of the bytes that a dispatch moves through DRAM on an Adreno 830.

use std::{iter::Sum, ops::Add};

/// Work-groups taken to run at once: one on each compute unit.
pub(crate) const WAVE: usize = 12;

/// Modelled DRAM bytes, read and written. Nothing is taken to stay in the cache from one wave of
/// work-groups to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// If the twelve work-groups of a wave fetch what they have in common once.
    pub shared: u64,
    /// If every work-group fetches all that it reads.
    pub unshared: u64,
}

impl Traffic {
    /// An Adreno 830's read rate by a third party's probe, in bytes a second.
    pub const ADRENO_BYTES_PER_SECOND: f64 = 66e9;
    /// Its INT8 ceiling by the same probe, in operations a second.
    pub const ADRENO_OPERATIONS_PER_SECOND: f64 = 8.78e12;

    /// Bytes that only one work-group touches.
    pub(crate) const fn streamed(bytes: usize) -> Self {
        Self {
            shared: bytes as u64,
            unshared: bytes as u64,
        }
    }

    /// `bytes` that each of `groups` work-groups reads, and that runs of `sharing` have in common.
    pub(crate) const fn common(bytes: usize, groups: usize, sharing: usize) -> Self {
        Self {
            shared: bytes as u64 * groups.div_ceil(sharing) as u64,
            unshared: bytes as u64 * groups as u64,
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            shared: self.shared + other.shared,
            unshared: self.unshared + other.unshared,
        }
    }
}

impl Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
