//! The rates of a V79. `docs/evidence.md` says which are published and which are assumed.

/// Seconds of one core cycle.
pub const CYCLE: f64 = 1.0 / 2.1e9;
/// Threads with an HVX context. One of them also issues HMX and DMA.
pub const THREADS: usize = 6;
pub const VTCM_BYTES: usize = 8 << 20;

/// Seconds of one packet, or one stall, on one thread.
pub const PACKET: f64 = 2.25 * CYCLE;
/// Packets for an HVX instruction outside a hot loop: each is taken to wait for the one before.
pub const LOOSE_PACKETS: u64 = 2;
/// Packets for a move from a vector to a scalar register.
pub const EXTRACT_PACKETS: u64 = 20;
/// Packets that a caller spends on reaching a hot loop's function.
pub const CALL_PACKETS: u64 = 10;
/// Packets for taking a job from the pool and finding its buffers.
pub const JOB_PACKETS: u64 = 150;
/// Scalar packets to cut one product at the page lines and to issue it.
pub const SPLIT_PACKETS: u64 = 20;
/// Scalar packets for each tile that HMX stores.
pub const STORE_PACKETS: u64 = 8;
/// Seconds to start a phase and to join its threads.
pub const BARRIER: f64 = 1e-6;

/// Operations a second.
pub const HMX_PEAK: f64 = 14.8e12;
pub const HMX_STEP: f64 = 2.0 * 32.0 * 32.0 * 32.0 / HMX_PEAK;
/// One HMX step and a store take 27 cycles.
pub const HMX_STORE: f64 = 27.0 * CYCLE - HMX_STEP;
pub const HMX_BIAS: f64 = HMX_STEP;

/// Bytes a second.
pub const DMA_BANDWIDTH: f64 = 60e9;
/// Seconds before a descriptor's first byte moves.
pub const DMA_DESCRIPTOR: f64 = 0.2e-6;
/// Bytes a second, for loads and stores in ordinary memory.
pub const PLAIN_BANDWIDTH: f64 = 20e9;
