//! Why a request was not carried out.

use core::fmt;

use heterovdiff_layout::LayoutError;
use heterovdiff_layout::message::{MessageError, Status};
use heterovdiff_layout::program::{self, Cause};

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// The bytes are not a request.
    Message(MessageError),
    /// The request is out of turn, or names something unknown.
    Refused(&'static str),
    /// The named buffer has the given fault.
    Buffer(&'static str, &'static str),
    /// A kernel refused its arguments or met a fault.
    Kernel(hexagon_ops::Error),
    /// The DSP withheld the named resource, with this code, or 0 if it gave none.
    Withheld(&'static str, i32),
    /// The DSP's image lacks the named function.
    Missing(&'static str),
    /// A thread panicked.
    Panic,
    /// A program was refused or stopped.
    Program(program::Error),
    /// Another client still has VTCM and HMX after a short wait. It is worth trying again.
    #[doc(hidden)]
    Busy,
    /// Another client still has them after the longest wait.
    #[doc(hidden)]
    GaveUp,
}

impl Failure {
    pub(crate) fn status(&self) -> Status {
        use hexagon_ops::Error::{NotFinite, Overflow, Vtcm};
        match self {
            Self::Message(MessageError::Protocol(_)) => Status::Protocol,
            Self::Kernel(Overflow(_) | NotFinite(_)) => Status::NotFinite,
            Self::Kernel(Vtcm { .. }) | Self::Withheld(..) | Self::Missing(_) => Status::Resource,
            Self::Message(_) | Self::Refused(_) | Self::Buffer(..) | Self::Kernel(_) => {
                Status::Refused
            }
            Self::Busy | Self::GaveUp => Status::Busy,
            Self::Panic => Status::Panic,
            Self::Program(error) => match error.cause {
                Cause::Overflow | Cause::NotFinite => Status::NotFinite,
                Cause::Short { .. } => Status::Resource,
                Cause::Cancelled => Status::Cancelled,
                _ => Status::Refused,
            },
        }
    }
}

impl From<hexagon_ops::Error> for Failure {
    fn from(error: hexagon_ops::Error) -> Self {
        Self::Kernel(error)
    }
}

impl From<program::Error> for Failure {
    fn from(error: program::Error) -> Self {
        Self::Program(error)
    }
}

impl From<LayoutError> for Failure {
    fn from(error: LayoutError) -> Self {
        Self::Kernel(error.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Message(error) => error.fmt(f),
            Self::Refused(why) => f.write_str(why),
            Self::Buffer(name, fault) => write!(f, "the {name} buffer {fault}"),
            Self::Kernel(error) => error.fmt(f),
            Self::Program(error) => error.fmt(f),
            Self::Withheld(what, 0) => write!(f, "the DSP withheld {what}"),
            Self::Withheld(what, code) => write!(f, "the DSP withheld {what} (code {code:#x})"),
            Self::Missing(name) => write!(f, "the DSP's image lacks the function {name}"),
            Self::Busy => f.write_str("another process holds VTCM and HMX"),
            Self::GaveUp => f.write_str(
                "the DSP withheld VTCM and HMX, which another process may hold and not give up",
            ),
            Self::Panic => f.write_str("the library panicked"),
        }
    }
}

impl core::error::Error for Failure {}
