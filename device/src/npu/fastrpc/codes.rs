//! FastRPC's status codes, in words.

use std::fmt;

use hexagon_sdk_sys::*;

/// A status other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Code(u32);

impl Code {
    pub(super) fn check(status: i32) -> Result<(), Self> {
        if status == 0 {
            Ok(())
        } else {
            Err(Self(status.cast_unsigned()))
        }
    }

    /// The same condition has one number from the host and another from the DSP.
    fn condition(self) -> u32 {
        self.0.checked_sub(DSP_AEE_EOFFSET).unwrap_or(self.0)
    }

    /// Whether the DSP's process is gone, and every later call would fail too.
    pub(super) fn is_fatal(self) -> bool {
        // The thread that raises an exception gets this; other callers get one of the host's codes.
        const EXCEPTION: u32 = DSP_AEE_EOFFSET + AEE_EBADSTATE;
        matches!(self.0, EXCEPTION | AEE_ENOSUCH | AEE_ECONNRESET)
    }

    fn meaning(self) -> &'static str {
        match self.condition() {
            _ if self.is_fatal() => "the DSP's process died",
            AEE_ENOMEMORY => "the DSP is out of memory or address space",
            AEE_EUNABLETOLOAD => "the DSP cannot load the library",
            AEE_ENOSUCHSYMBOL => "the library on the DSP lacks HeteroVDiff's entry",
            AEE_ECONNREFUSED => "the DSP refused the connection; it may allow no unsigned process",
            AEE_EITEMBUSY => "the DSP library is busy with another session",
            AEE_EBADPARM => "an argument was refused",
            AEE_EUNSUPPORTED => "the call is not supported",
            AEE_EINTERRUPTED => "the call was interrupted",
            _ => "FastRPC failed",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (code {:#x})", self.meaning(), self.0)
    }
}
