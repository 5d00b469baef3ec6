//! What the stand-in and the guest send each other, over a packet socket on the guest's input.

use bytemuck::{Pod, Zeroable};

/// The longest payload after a [`Command`] or an [`Answer`].
pub const MAX_PAYLOAD: usize = 8192;

/// Sets up the DSP from the [`Settings`] that follow, and loads the attached library.
pub const BOOT: u32 = 0;
/// Calls the library. The one input buffer, or for an open the URI, follows.
pub const INVOKE: u32 = 1;
/// Maps the attached descriptor.
pub const MAP: u32 = 2;
/// Removes a mapping that the library no longer holds.
pub const UNMAP: u32 = 3;
/// Keeps the attached descriptor, for the library to map parts of it.
pub const OFFER: u32 = 4;

/// The head of a packet to the guest.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    /// The library's handle.
    pub handle: u64,
    /// [`BOOT`], [`INVOKE`], [`MAP`], [`UNMAP`] or [`OFFER`].
    pub kind: u32,
    /// FastRPC's word for the call.
    pub scalars: u32,
    /// The host's number for a mapped descriptor.
    pub region: i32,
    /// The length of a mapping, of the library's file, or of the output buffer.
    pub bytes: u32,
    /// A set of [`fault`]s to show from now on.
    pub faults: u64,
}

/// The head of a packet from the guest. The output buffer follows.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Answer {
    /// The handle that an open made.
    pub handle: u64,
    /// FastRPC's status.
    pub status: i64,
}

/// What the DSP has.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// HVX contexts.
    pub threads: u32,
    /// VTCM.
    pub vtcm_bytes: u32,
    /// The most bytes of shared regions that can be mapped at once.
    pub map_bytes: u32,
    /// The chip's version, such as 79.
    pub version: u32,
    /// How many attempts to take VTCM and HMX back the rival outlasts in its first turn.
    pub first_stay: u32,
    /// Parts of the names of functions that the image lacks, each ended by a zero.
    pub lacking: [u8; 256],
}

impl Settings {
    /// Whether the image lacks the function.
    #[must_use]
    pub fn lacks(&self, name: &[u8]) -> bool {
        let is_in_name = |part: &[u8]| name.windows(part.len()).any(|found| found == part);
        let parts = self.lacking.split(|&byte| byte == 0);
        parts.filter(|part| !part.is_empty()).any(is_in_name)
    }
}

/// Ways for the DSP to misbehave.
pub mod fault {
    /// The resource manager grants nothing.
    pub const NO_VTCM: u64 = 1;
    /// The vote that powers HMX is refused.
    pub const NO_HMX_POWER: u64 = 1 << 1;
    /// Every optional power vote is refused.
    pub const NO_CLOCK_VOTES: u64 = 1 << 2;
    /// HMX stores only zeros, as on chips whose HMX lacks FP16.
    pub const ZERO_HMX: u64 = 1 << 3;
    /// HMX rounds a sum to FP16 before it scales it.
    pub const ROUND_BEFORE_SCALE: u64 = 1 << 20;
    /// HMX rounds the scaled sum to FP16 before it adds the output bias.
    pub const ROUND_BEFORE_BIAS: u64 = 1 << 21;
    /// Integer HMX has one bias set, as a V73's does.
    pub const ONE_BIAS_SET: u64 = 1 << 22;
    /// The third thread cannot be made.
    pub const NO_THREAD: u64 = 1 << 4;
    /// The DSP's process ends inside a call.
    pub const DIE: u64 = 1 << 5;
    /// A call never ends.
    pub const HANG: u64 = 1 << 6;
    /// A worker thread panics inside a kernel.
    pub const PANIC_WORKER: u64 = 1 << 7;
    /// The lead thread panics inside a kernel.
    pub const PANIC_LEAD: u64 = 1 << 8;
    /// Another process holds half of VTCM.
    pub const BUSY_VTCM: u64 = 1 << 9;
    /// `HAP_mmap` answers for a descriptor that is mapped already with that mapping.
    pub const ONE_MAPPING: u64 = 1 << 10;
    /// Another client asks for VTCM and HMX whenever HMX is locked.
    pub const RIVAL: u64 = 1 << 11;
    /// Another client asks for them before the call, which waits until it has had them.
    pub const IDLE_RIVAL: u64 = 1 << 12;
    /// Calls have attribute bits in their scalars, and cleaning the whole cache answers 1.
    pub const ODD_CODES: u64 = 1 << 13;
    /// Closing the library prints how often HMX was powered and the rival had its turn.
    pub const TALLY: u64 = 1 << 14;
}
