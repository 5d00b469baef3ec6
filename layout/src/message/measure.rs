//! The request that times one of the probes of the NPU's rates.

use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use super::Span;

/// Work whose time grows with its size. Each line says what one more unit of size adds to a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RateProbe {
    /// A deep product, with no store.
    Steps,
    /// A run of attention's short products, each with its store.
    Stores,
    /// That run, after a bias load.
    Biases,
    /// A long row of exp2 on every thread.
    LongRows,
    /// A short one.
    ShortRows,
    /// A short one, as a job of its own.
    Jobs,
    /// A chain of extracts on every thread.
    Extracts,
    /// Vector loads on every worker thread.
    Loads,
    /// Those loads, and deep products.
    LoadsBesideHmx,
    /// A phase, with runs of short products, and a short row on every worker thread.
    Phases,
    /// A descriptor, with no more bytes in all.
    Descriptors,
    /// Bytes that DMA brings in through the cache, and a deep product.
    CachedReads,
    /// Bytes that DMA takes out through the cache, and a deep product.
    CachedWrites,
    /// As `CachedReads`, bypassing the cache.
    BypassingReads,
    /// As `CachedWrites`, bypassing the cache.
    BypassingWrites,
    /// Bytes of ordinary memory that one thread prefetches and loads.
    PlainLoads,
    /// A deep integer product of 32 columns, with no store.
    NarrowSteps,
    /// The same with 64 columns.
    WideSteps,
}

impl RateProbe {
    /// Every probe, in the order of their numbers.
    pub const ALL: [Self; 18] = [
        Self::Steps,
        Self::Stores,
        Self::Biases,
        Self::LongRows,
        Self::ShortRows,
        Self::Jobs,
        Self::Extracts,
        Self::Loads,
        Self::LoadsBesideHmx,
        Self::Phases,
        Self::Descriptors,
        Self::CachedReads,
        Self::CachedWrites,
        Self::BypassingReads,
        Self::BypassingWrites,
        Self::PlainLoads,
        Self::NarrowSteps,
        Self::WideSteps,
    ];
}

/// Runs a [`RateProbe`] and checks its results. The reply's first operation is the time of its
/// rounds alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Measure {
    /// An index into [`RateProbe::ALL`].
    pub probe: u32,
    /// How often the work is done.
    pub rounds: u32,
    /// Units of work in a round.
    pub size: u32,
    /// The threads that the session has.
    pub threads: u32,
    /// Ordinary memory, which is overwritten. Each round takes a new part of it.
    pub memory: Span,
}

const_assert_eq!(size_of::<Measure>(), 28);

impl Measure {
    /// The most rounds, and the largest size. FP16 counts exactly up to here.
    pub const MAX_COUNT: u32 = 2048;
    /// The most units in all rounds. A call is then too short to need a heartbeat.
    pub const MAX_UNITS: u32 = 1 << 16;
    /// More than any DSP has.
    pub const MAX_THREADS: u32 = 64;

    /// The probe, if the index names one.
    #[must_use]
    pub fn probe(&self) -> Option<RateProbe> {
        RateProbe::ALL.get(self.probe as usize).copied()
    }
}
