//! The DSP's answer, which has one form for every request.

use core::fmt::{self, Write};
use core::ops::{AddAssign, Sub};

use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use super::PROTOCOL;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It was carried out.
    Done,
    /// It belongs to another protocol.
    Protocol,
    /// It is malformed or out of turn, or a span or shape does not fit. Nothing ran past the check.
    Refused,
    /// The DSP withheld power, VTCM, HMX, a thread, a mapping or a function.
    Resource,
    /// A value overflowed FP16 or is not finite.
    NotFinite,
    /// The library panicked. The session is over.
    Panic,
    /// The host asked a program to stop.
    Cancelled,
    /// Another client kept VTCM and HMX for too long. The session goes on.
    Busy,
}

impl Status {
    const ALL: [Self; 8] = [
        Self::Done,
        Self::Protocol,
        Self::Refused,
        Self::Resource,
        Self::NotFinite,
        Self::Panic,
        Self::Cancelled,
        Self::Busy,
    ];
}

/// What a started DSP has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    /// The library's version, then `+` and a digest of its sources if that is known.
    pub build: Text<52>,
    /// Threads that run HVX work. The first also drives HMX and DMA.
    pub threads: u32,
    /// The VTCM that was granted.
    pub vtcm_bytes: u32,
    /// Bit `n` is set if the optional power vote of type `n` was refused.
    pub refused_votes: u32,
}

/// Readings of the DSP's own counters, or a difference of two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    /// Core cycles; 0 where there is no such counter.
    pub cycles: u64,
    /// Time.
    pub microseconds: u64,
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            cycles: self.cycles.wrapping_sub(earlier.cycles),
            microseconds: self.microseconds.wrapping_sub(earlier.microseconds),
        }
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        self.cycles = self.cycles.wrapping_add(more.cycles);
        self.microseconds = self.microseconds.wrapping_add(more.microseconds);
    }
}

/// The answer to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Reply {
    /// The DSP library's [`PROTOCOL`]. If it is another, nothing else here has a meaning.
    pub protocol: u32,
    status: u32,
    /// The block of a range that ran last.
    pub block: u32,
    /// The operation that failed and why, or the name of a probed instruction.
    pub text: Text<236>,
    /// In a probe: 1 if the DSP ran the instruction itself, and 0 if it called the model twice.
    pub is_real: u32,
    /// In a probe: the rounds in which the instruction and its model differed.
    pub mismatches: u32,
    /// Filled by a start.
    pub device: Device,
    /// What the whole request took, with its cache upkeep.
    pub total: Counters,
    /// What each operation of the kernels took, by its number.
    pub operations: [Counters; Reply::MAX_OPERATIONS],
}

const_assert_eq!(size_of::<Device>(), 64);
const_assert_eq!(size_of::<Reply>(), 848);

impl Reply {
    /// The most operations that are timed apart.
    pub const MAX_OPERATIONS: usize = 32;

    /// A reply of [`Status::Done`].
    #[must_use]
    pub fn done() -> Self {
        Self {
            protocol: PROTOCOL,
            ..Self::zeroed()
        }
    }

    /// Records a failure.
    pub fn fail(&mut self, status: Status, why: impl fmt::Display) {
        self.status = status as u32;
        self.text = Text::new(why);
    }

    /// How the request ended, if the code is known.
    #[must_use]
    pub fn status(&self) -> Option<Status> {
        Status::ALL.get(self.status as usize).copied()
    }
}

/// UTF-8 in `N` bytes, padded with zeros.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// As much of `text` as fits.
    pub fn new(text: impl fmt::Display) -> Self {
        let mut bytes = [0; N];
        // The only error is the one that cuts the text short.
        let _ = write!(Room(&mut bytes), "{text}");
        Self(bytes)
    }

    /// The text up to the padding, or up to the first byte that is not UTF-8.
    #[must_use]
    pub fn as_str(&self) -> &str {
        let valid = self.0.utf8_chunks().next().map_or("", |run| run.valid());
        valid.trim_end_matches('\0')
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

struct Room<'a>(&'a mut [u8]);

impl Write for Room<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let len = text.len().min(self.0.len());
        let (filled, rest) = core::mem::take(&mut self.0).split_at_mut(len);
        filled.copy_from_slice(&text.as_bytes()[..len]);
        self.0 = rest;
        (len == text.len()).then_some(()).ok_or(fmt::Error)
    }
}
