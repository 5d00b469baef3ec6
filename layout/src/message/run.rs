//! Running a program: its request, and the mailbox that both sides use while it runs.
//!
//! These spans name regions that the host has only offered. The DSP maps pieces of them as kernels
//! need them, so together they may exceed its address space.

use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

use super::{Span, Text};
use crate::program::{Cause, limits};

/// Runs a program. The run's lengths follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// Three parts, each from a multiple of [`REGION_ALIGN`](crate::REGION_ALIGN): the program's
    /// records, followed at once by a label for each; room for its plan; and its scratch.
    ///
    /// A label is one byte: the entry of [`Reply::operations`](super::Reply::operations) that times
    /// the operation. With 0, the kind of its kernel chooses the entry.
    pub work: Span,
    /// The length of the records.
    pub program_bytes: u32,
    /// A [`Mailbox`].
    pub mailbox: Span,
    /// How many of the mailbox's slots are filled in.
    pub slots: u32,
    /// The most that may be mapped at once.
    pub window_bytes: u32,
    /// Buffers up to this long are mapped whole, and longer ones in pieces of this length. It is a
    /// multiple of [`Run::GRAIN`].
    pub piece_bytes: u32,
}

impl Run {
    /// Every piece starts on a multiple of this, which suits any page size of the DSP.
    pub const GRAIN: usize = 64 << 10;
    /// Every piece ends on a multiple of this, as the shortest of imported regions does.
    pub const PAGE: usize = 4096;
    /// Where a span may end, since `HAP_mmap` takes signed words.
    pub const MAX_END: usize = i32::MAX as usize;
}

/// What the host and the DSP share during a run. No cache line is written by both.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Mailbox {
    /// The host sets this to 1 to stop the run before its next kernel.
    pub cancel: u32,
    _rest_of_line: [u32; 31],
    /// Written by the DSP. The host zeroes it before each run.
    pub report: Report,
    /// Each slot's buffer. An unused slot has no bytes.
    pub slots: [Span; limits::SLOTS],
}

/// How a run is going, and how it ended.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    /// Rises as long as the run makes progress.
    pub heartbeat: u32,
    /// Pieces that the run had to map.
    pub mappings: u32,
    /// The run's [`ScoreBlocks`](crate::program::ScoreBlocks): those made, retried, and made in integers.
    pub score_blocks: [u64; 3],
    cause: u32,
    operation: u32,
    needed: u32,
    found: u32,
    what: Text<208>,
}

impl Report {
    /// Records why the run stopped, if it is for a cause that checking cannot foresee.
    pub fn set_stop(&mut self, operation: usize, cause: Cause) {
        let word = |number: usize| number.try_into().unwrap_or(u32::MAX);
        self.operation = word(operation);
        self.cause = match cause {
            Cause::Cancelled => 1,
            Cause::Overflow => 2,
            Cause::NotFinite => 3,
            Cause::Short {
                what,
                needed,
                found,
            } => {
                (self.what, self.needed, self.found) = (Text::new(what), word(needed), word(found));
                4
            }
            _ => 0,
        };
    }

    /// The operation's number and the cause that were recorded. `keep` makes a text last.
    pub fn stop(&self, keep: impl FnOnce(&str) -> &'static str) -> Option<(usize, Cause)> {
        let cause = match self.cause {
            1 => Cause::Cancelled,
            2 => Cause::Overflow,
            3 => Cause::NotFinite,
            4 => Cause::Short {
                what: keep(self.what.as_str()),
                needed: self.needed as usize,
                found: self.found as usize,
            },
            _ => return None,
        };
        Some((self.operation as usize, cause))
    }
}

const_assert_eq!(size_of::<Run>(), 40);
const_assert_eq!(core::mem::offset_of!(Mailbox, report), 128);
const_assert_eq!(core::mem::offset_of!(Mailbox, slots), 384);
