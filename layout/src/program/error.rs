//! Why a program was refused or stopped, in the same words on every device.

use core::fmt;

use super::Kind;

/// Why a program was refused or stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// The operation's number, counted from 0. A device that has fused several may name any of them.
    pub operation: usize,
    /// Which operation that is, if its record can be read.
    pub kind: Option<Kind>,
    /// What is wrong.
    pub cause: Cause,
}

/// What is wrong with an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The named part breaks a rule, which the second text gives.
    Invalid(&'static str, &'static str),
    /// The output shares bytes with the named operand.
    Aliased(&'static str),
    /// The output's buffer shares bytes with that of another slot.
    SharedBuffer {
        /// The output's slot.
        slot: usize,
        /// The other slot.
        other: usize,
    },
    /// An operand lies outside its buffer.
    Outside {
        /// The operand.
        name: &'static str,
        /// Its slot.
        slot: usize,
        /// Where it ends.
        needed: usize,
        /// The buffer's bytes, if the run has one for the slot.
        found: Option<usize>,
    },
    /// One of the run's lengths is missing or out of range.
    Length {
        /// Which length.
        length: usize,
        /// Its largest value.
        most: usize,
        /// Its value, if the run gives one.
        found: Option<usize>,
    },
    /// The device has too little of something.
    Short {
        /// Of what.
        what: &'static str,
        /// Bytes that would do.
        needed: usize,
        /// Bytes that it has.
        found: usize,
    },
    /// A value reached the limit of FP16.
    Overflow,
    /// A value is not finite, or is too large to square.
    NotFinite,
    /// The caller asked to stop, and this operation did not finish.
    Cancelled,
}

impl Cause {
    /// Refuses `part` unless it keeps to `rule`.
    pub(super) fn unless(holds: bool, part: &'static str, rule: &'static str) -> Result<(), Self> {
        holds.then_some(()).ok_or(Self::Invalid(part, rule))
    }
}

impl Error {
    pub(super) const fn new(operation: usize, kind: Option<Kind>, cause: Cause) -> Self {
        Self {
            operation,
            kind,
            cause,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "operation {}", self.operation)?;
        if let Some(kind) = self.kind {
            write!(f, " ({})", kind.name())?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Invalid(part, rule) => write!(f, "the {part} {rule}"),
            Self::Aliased(name) => write!(f, "the output overlaps the {name}"),
            Self::SharedBuffer { slot, other } => write!(
                f,
                "the buffer of slot {slot} is written, and overlaps that of slot {other}"
            ),
            Self::Outside {
                name,
                slot,
                needed,
                found,
            } => {
                write!(f, "slot {slot} needs {needed} bytes for the {name}, and ")?;
                match found {
                    Some(found) => write!(f, "its buffer has {found}"),
                    None => f.write_str("has no buffer"),
                }
            }
            Self::Length {
                length,
                most,
                found,
            } => {
                write!(f, "length {length} must be from 1 to {most}, and is ")?;
                match found {
                    Some(found) => write!(f, "{found}"),
                    None => f.write_str("missing"),
                }
            }
            Self::Short {
                what,
                needed,
                found,
            } => write!(f, "{found} bytes of {what} where {needed} are needed"),
            Self::Overflow => f.write_str("a value overflowed FP16"),
            Self::NotFinite => f.write_str("a value is not finite, or too large"),
            Self::Cancelled => f.write_str("cancelled"),
        }
    }
}

impl core::error::Error for Error {}
