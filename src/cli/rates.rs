//! The rates of an NPU that the cost model turns counts into time with.

use serde::{Deserialize, Serialize};

/// `bench npu` measures these, and `cargo xtask cost` includes this file, so the two agree.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct NpuRates {
    /// Of the core, whose cycles the other rates count.
    pub core_hertz: f64,
    /// One product of two FP16 tiles.
    pub hmx_step_cycles: f64,
    /// One integer product of 64 rows, 32 inputs and 32 columns.
    #[serde(default = "narrow_step")]
    pub hmx_narrow_step_cycles: f64,
    /// The same with 64 columns.
    #[serde(default = "wide_step")]
    pub hmx_wide_step_cycles: f64,
    /// What converting and storing a tile adds to its steps.
    pub hmx_store_cycles: f64,
    pub hmx_bias_cycles: f64,
    /// One packet, or one stall, on one of the busy threads.
    pub hvx_packet_cycles: f64,
    /// The share of their throughput that HVX loads lose beside a busy HMX.
    pub hvx_load_loss: f64,
    /// A move from a vector to a scalar register.
    pub extract_cycles: f64,
    /// Taking a job from the pool and finding its buffers.
    pub job_cycles: f64,
    /// Starting a phase and joining its threads.
    pub barrier_seconds: f64,
    /// Before a descriptor's first byte moves.
    pub dma_descriptor_seconds: f64,
    pub dma_cached_bytes_per_second: f64,
    pub dma_bypass_bytes_per_second: f64,
    /// Loads and stores in ordinary memory.
    pub plain_bytes_per_second: f64,
}

/// The published central rate, which also stands in where a report is older than its probe.
pub const fn narrow_step() -> f64 {
    6.98
}

/// As [`narrow_step`].
pub const fn wide_step() -> f64 {
    8.76
}

/// One value for each case.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Cases<T> {
    pub best: T,
    pub central: T,
    pub worst: T,
}

impl<T> Cases<T> {
    pub const fn new(best: T, central: T, worst: T) -> Self {
        Self {
            best,
            central,
            worst,
        }
    }

    pub fn all(value: T) -> Self
    where
        T: Copy,
    {
        Self::new(value, value, value)
    }

    pub fn map<U>(&self, mut to: impl FnMut(&T) -> U) -> Cases<U> {
        Cases::new(to(&self.best), to(&self.central), to(&self.worst))
    }
}
