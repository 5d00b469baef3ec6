//! A V79's rates in the three cases, each with its basis, and the counts that a dry run cannot see.

use hexagon_ops::hvx_hmx_sys::count::Retries;

use super::rates::{Cases, NpuRates, narrow_step, wide_step};

pub const VTCM_BYTES: usize = 8 << 20;
/// Operations in one product of two tiles.
pub const STEP_OPERATIONS: f64 = 2.0 * 32.0 * 32.0 * 32.0;

/// Packets for an HVX instruction outside a hot loop: each is taken to wait for the one before.
pub const LOOSE_PACKETS: u64 = 2;
/// Packets that a caller spends on reaching a hot loop's function.
pub const CALL_PACKETS: u64 = 10;
/// Scalar packets to cut one product at the page lines, to issue it, and to see if a poll is due.
pub const SPLIT_PACKETS: u64 = 23;
/// Scalar packets for each tile that HMX stores.
pub const STORE_PACKETS: u64 = 8;
/// Scalar packets to find one of sparse attention's products in the bits of a word, and to issue it.
pub const CHOICE_PACKETS: u64 = 8;
/// Scalar packets to poll DMA once.
pub const POLL_PACKETS: u64 = 4;

/// A row of the evidence page's table of rates. That page defines the links of `basis`.
pub struct Rate {
    pub name: &'static str,
    /// The unit that `name` gives, in that of [`NpuRates`].
    pub unit: f64,
    pub of: fn(&NpuRates) -> f64,
    pub basis: &'static str,
}

macro_rules! rates {
    ($($field:ident: $name:literal in $unit:literal = $best:literal, $central:expr, $worst:literal, $basis:literal;)*) => {
        pub const RATES: Cases<NpuRates> = Cases::new(
            NpuRates { $($field: $best * $unit,)* },
            NpuRates { $($field: $central * $unit,)* },
            NpuRates { $($field: $worst * $unit,)* },
        );
        pub const ROWS: &[Rate] = &[$(Rate {
            name: $name,
            unit: $unit,
            of: |rates| rates.$field,
            basis: $basis,
        }),*];
    };
}

rates! {
    core_hertz: "Core clock, GHz" in 1e9 = 2.112, 2.1, 2.1,
        "2.112 in [EXP-0310] and 2.11 in [cdsp_peak], rounded down";
    hmx_step_cycles: "HMX step of 32x32x32, cycles" in 1.0 = 7.79, 8.16, 8.35,
        "[TileLang]'s bare loop; [EXP-0310]'s stream; TileLang's slowest GEMM";
    hmx_narrow_step_cycles: "HMX narrow integer step of 64x32x32, cycles" in 1.0 = 6.68, narrow_step(), 7.52,
        "[TileLang]'s bare loop; [cdsp_peak]'s 39.6 TOP/s; TileLang's slowest GEMM";
    hmx_wide_step_cycles: "HMX wide integer step of 64x32x64, cycles" in 1.0 = 8.28, wide_step(), 9.32,
        "[TileLang]'s bare loop; [cdsp_peak]'s 63.2 TOP/s, which it prints as half that; \
         the best, slowed as the worst narrow step is";
    hmx_store_cycles: "HMX convert and store, cycles" in 1.0 = 13.4, 24.5, 75.0,
        "What output adds in [TileLang]; what a 16-bit store adds in [cdsp_peak]; \
         all that its FP16 row takes beyond its steps";
    hmx_bias_cycles: "HMX bias load, cycles" in 1.0 = 20.0, 60.0, 85.0,
        "Assumed; then inferred from [cdsp_peak]'s two rows with a bias load, less the best store";
    hvx_packet_cycles: "HVX packet or stall, cycles" in 1.0 = 2.0, 2.0, 2.25,
        "[EXP-0310]'s loads; at worst [cdsp_peak]'s qf16 loop";
    hvx_load_loss: "Loss of HVX loads beside HMX, %" in 0.01 = 38.0, 39.0, 45.0,
        "[EXP-0311]: six threads beside integer HMX; six beside FP16; one beside FP16";
    dma_cached_bytes_per_second: "DMA through the cache, GB/s" in 1e9 = 37.6, 32.0, 12.0,
        "[EXP-0310]; [nntrainer] in its application; the lowest that it reports beside HMX";
    dma_bypass_bytes_per_second: "DMA past the cache, GB/s" in 1e9 = 69.3, 57.0, 25.9,
        "[nntrainer]: its probe; its application; its lower bound beside HMX";
    plain_bytes_per_second: "Reads without DMA, GB/s" in 1e9 = 27.0, 20.0, 19.7,
        "[nntrainer]'s highest; then [cdsp_peak]'s 19.7";
    barrier_seconds: "Barrier, µs" in 1e-6 = 1.0, 2.5, 4.0, "Assumed";
    dma_descriptor_seconds: "DMA descriptor, µs" in 1e-6 = 0.1, 0.2, 0.4, "Assumed";
    job_cycles: "Taking a job, cycles" in 1.0 = 150.0, 300.0, 600.0, "Assumed";
    extract_cycles: "Reading a vector's lane, cycles" in 1.0 = 20.0, 40.0, 80.0, "Assumed";
}

/// The score blocks that attention makes twice.
pub const RETRIES: Cases<Retries> = Cases::new(
    Retries { share: 0.0, run: 1 },
    Retries {
        share: 0.006,
        run: 18,
    },
    Retries {
        share: 0.02,
        run: 1,
    },
);
/// If no list has its queries' own cube and scores are large, all of a band's first span is retried.
pub const UNSEEDED_RETRIES: Retries = Retries {
    share: 0.1,
    run: 106,
};
pub const RETRY_BASIS: &str = "[Seen](#retries) in SmolLM2; seen in dinov2, in runs of 18 as there; \
                               the tests' bound, each retry stopping the pipeline by itself";

/// Operations a second.
pub fn hmx_peak(rates: &NpuRates) -> f64 {
    STEP_OPERATIONS * rates.core_hertz / rates.hmx_step_cycles
}
