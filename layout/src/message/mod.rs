//! What the host and the DSP say to each other.
//!
//! One FastRPC method carries everything: a [`Request`] goes in and a [`Reply`] comes back. A
//! request is three little-endian words (the [`PROTOCOL`], its kind and its whole length), a fixed
//! body, and for some kinds a tail. It holds no address: buffers are [`Span`]s of mapped regions.

mod body;
mod measure;
mod reply;
mod request;
mod run;
#[cfg(test)]
mod tests;

pub use body::{BlockBuffers, Blocks, Decode, Kernel, KernelCall, Map, Probe, Span, Start};
#[doc(hidden)]
pub use measure::{Measure, RateProbe};
pub use reply::{Counters, Device, Reply, Status, Text};
pub use request::{MessageError, Request, RequestBuffer};
#[doc(hidden)]
pub use run::{Mailbox, Report, Run};

/// The version of these messages. It is the first word of each, in every version.
pub const PROTOCOL: u32 = u32::from_le_bytes(*b"HVD1");

/// The FastRPC method that takes a request. FastRPC keeps 0 and 1 for opening and closing.
pub const METHOD: u32 = 2;

/// The stack that the host asks FastRPC to give the thread that serves its calls.
pub const RPC_STACK_BYTES: usize = 256 << 10;
/// The stack of each of the DSP library's own threads.
pub const WORKER_STACK_BYTES: usize = 256 << 10;
