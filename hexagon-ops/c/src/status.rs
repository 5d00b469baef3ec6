//! Error codes, their messages, and the edge that nothing unwinds across.

use core::ffi::c_char;
use core::fmt;

use heterovdiff_layout::LayoutError;
use heterovdiff_layout::message::Text;
use heterovdiff_layout::program::{self, Cause};
use hexagon_ops::Error;

/// How a call ended. Later versions may add codes. After a failure, outputs are unspecified.
pub type Status = i32;

/// Success.
pub const HVD_OK: Status = 0;
/// A pointer is null.
pub const HVD_NULL: Status = 1;
/// A pointer is not aligned for its type.
pub const HVD_MISALIGNED: Status = 2;
/// A buffer is too short. That may be the scratch, or VTCM.
pub const HVD_TOO_SHORT: Status = 3;
/// A buffer that the call writes overlaps another of its buffers.
pub const HVD_OVERLAP: Status = 4;
/// A struct's `size` is too small, or it sets fields that this version does not know.
pub const HVD_STRUCT_SIZE: Status = 5;
/// A size, a type or an option is not supported, or two of them disagree.
pub const HVD_INVALID: Status = 6;
/// A value reached the limit of FP16.
pub const HVD_OVERFLOW: Status = 7;
/// A value is NaN or infinite.
pub const HVD_NOT_FINITE: Status = 8;
/// The caller's `hvd_run_phase` did not do all that it must.
pub const HVD_POOL: Status = 9;
/// A bug in this library.
pub const HVD_INTERNAL: Status = 10;
/// The machine has no such engine, or the chip no such precision.
pub const HVD_UNAVAILABLE: Status = 11;
/// An engine or its driver failed.
pub const HVD_ENGINE: Status = 12;
/// The caller asked to stop.
pub const HVD_CANCELLED: Status = 13;
/// A file is missing, damaged or of a kind that is not read.
pub const HVD_FILE: Status = 14;
/// The system refused memory or a descriptor.
pub const HVD_SYSTEM: Status = 15;
/// A program is malformed, aliased or too large, or does not fit a run's buffers and lengths.
/// Nothing has been written. The message starts with the operation's number, counted from 0.
pub const HVD_REFUSED: Status = 16;

/// The bytes of a message, with its final zero.
pub const HVD_MESSAGE_BYTES: usize = 256;

/// Why a call failed, naming the argument. Every call takes one last, or null.
#[repr(C)]
pub struct Message {
    /// Ends with a zero. Empty after a success.
    pub text: [c_char; HVD_MESSAGE_BYTES],
}

/// A few words for a code. Never null, and never to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn hvd_status_text(status: Status) -> *const c_char {
    let text = match status {
        HVD_OK => c"success",
        HVD_NULL => c"null pointer",
        HVD_MISALIGNED => c"misaligned pointer",
        HVD_TOO_SHORT => c"buffer too short",
        HVD_OVERLAP => c"overlapping buffers",
        HVD_STRUCT_SIZE => c"unknown struct size",
        HVD_INVALID => c"invalid argument",
        HVD_OVERFLOW => c"FP16 overflow",
        HVD_NOT_FINITE => c"value not finite",
        HVD_POOL => c"thread pool failed",
        HVD_INTERNAL => c"internal error",
        HVD_UNAVAILABLE => c"no such engine",
        HVD_ENGINE => c"engine failed",
        HVD_CANCELLED => c"cancelled",
        HVD_FILE => c"unusable file",
        HVD_SYSTEM => c"system call failed",
        HVD_REFUSED => c"program refused",
        _ => c"unknown status",
    };
    text.as_ptr()
}

/// A failure on its way to C. Names are those of arguments.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub enum Failure {
    Null(&'static str),
    Misaligned(&'static str, usize),
    TooShort {
        name: &'static str,
        needed: usize,
        found: usize,
    },
    Overlap(&'static str, &'static str),
    StructSize(&'static str),
    Invalid(&'static str, &'static str),
    Kernel(Error),
    Program(program::Error),
    NoIntegers,
    Pool,
    Panic,
}

impl Failure {
    pub fn status(self) -> Status {
        match self {
            Self::Null(_) => HVD_NULL,
            Self::Misaligned(..) => HVD_MISALIGNED,
            Self::TooShort { .. } | Self::Kernel(Error::Vtcm { .. } | Error::Scratch { .. }) => {
                HVD_TOO_SHORT
            }
            Self::Overlap(..) => HVD_OVERLAP,
            Self::StructSize(_) => HVD_STRUCT_SIZE,
            Self::Kernel(Error::Overflow(_)) => HVD_OVERFLOW,
            Self::Kernel(Error::NotFinite(_) | Error::Layout(LayoutError::NotFinite(_))) => {
                HVD_NOT_FINITE
            }
            Self::Invalid(..) | Self::Kernel(Error::Layout(_)) => HVD_INVALID,
            Self::Program(error) => match error.cause {
                Cause::Short { .. } => HVD_TOO_SHORT,
                Cause::Overflow => HVD_OVERFLOW,
                Cause::NotFinite => HVD_NOT_FINITE,
                Cause::Cancelled => HVD_CANCELLED,
                _ => HVD_REFUSED,
            },
            Self::NoIntegers => HVD_UNAVAILABLE,
            Self::Pool => HVD_POOL,
            Self::Panic | Self::Kernel(_) => HVD_INTERNAL,
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Kernel(error.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null(name) => write!(f, "{name} is null"),
            Self::Misaligned(name, bytes) => write!(f, "{name} is not aligned to {bytes} bytes"),
            Self::TooShort {
                name,
                needed,
                found,
            } => write!(f, "{name} has {found} bytes where {needed} are needed"),
            Self::Overlap(one, other) => write!(f, "{one} overlaps {other}"),
            Self::StructSize(name) => write!(f, "{name}.size must be the size of the struct"),
            Self::Invalid(name, rule) => write!(f, "{name} {rule}"),
            Self::Kernel(error) => error.fmt(f),
            Self::Program(error) => error.fmt(f),
            Self::NoIntegers => {
                f.write_str("this chip fails the integer known answer; it runs in FP16")
            }
            Self::Pool => {
                f.write_str("run_phase must call each job and the lead once before it returns")
            }
            Self::Panic => f.write_str("the library panicked"),
        }
    }
}

/// Runs `work`. Where a panic can be caught, it becomes a failure.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    #[cfg(not(target_arch = "hexagon"))]
    let work = || {
        std::panic::catch_unwind(core::panic::AssertUnwindSafe(work)).unwrap_or(Err(Failure::Panic))
    };
    work()
}

/// The body of an exported function.
///
/// # Safety
/// `message` is null, or valid to write once `work` has returned.
pub(crate) unsafe fn report(
    message: *mut Message,
    work: impl FnOnce() -> Result<(), Failure>,
) -> Status {
    let failure = contain(work).err();
    // SAFETY: the caller's promise. A message needs no alignment.
    unsafe { describe(message, failure) }
}

/// Not generic, so that the formatting code exists once.
unsafe fn describe(message: *mut Message, failure: Option<Failure>) -> Status {
    let text = failure
        .as_ref()
        .map_or(&"" as &dyn fmt::Display, |failure| failure);
    // SAFETY: as for `report`.
    unsafe { write_message(message, text) };
    failure.map_or(HVD_OK, Failure::status)
}

/// # Safety
/// `message` is null, or valid to write.
#[doc(hidden)]
pub unsafe fn write_message(message: *mut Message, text: &dyn fmt::Display) {
    if !message.is_null() {
        let (text, mut bytes) = (Text::<{ HVD_MESSAGE_BYTES - 1 }>::new(text), [0; _]);
        bytes[..text.as_str().len()].copy_from_slice(text.as_str().as_bytes());
        // SAFETY: the caller's promise. A message needs no alignment.
        unsafe { message.cast::<[u8; HVD_MESSAGE_BYTES]>().write(bytes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code() {
        // SAFETY: the message is null.
        let status = unsafe { report(core::ptr::null_mut(), || panic!("planted")) };
        assert_eq!(status, HVD_INTERNAL);
    }
}
