//! Why a shape or a buffer was refused.

use core::fmt;

/// Why a shape or a buffer was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayoutError {
    /// A dimension that the kernels cannot run; the text gives the rule.
    Shape(&'static str),
    /// A buffer of the wrong length.
    Length {
        /// Which buffer.
        what: &'static str,
        /// Elements needed.
        expected: usize,
        /// Elements given.
        found: usize,
    },
    /// The named buffer is not aligned for its elements.
    Misaligned(&'static str),
    /// The named values hold a NaN or an infinity.
    NotFinite(&'static str),
}

impl LayoutError {
    pub(crate) fn check_len(what: &'static str, expected: usize, found: usize) -> Result<(), Self> {
        if expected == found {
            Ok(())
        } else {
            Err(Self::Length {
                what,
                expected,
                found,
            })
        }
    }
}

impl fmt::Display for LayoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shape(rule) => write!(f, "unsupported shape: {rule}"),
            Self::Length {
                what,
                expected,
                found,
            } => {
                write!(f, "{what}: {found} elements where {expected} are needed")
            }
            Self::Misaligned(what) => write!(f, "{what}: misaligned"),
            Self::NotFinite(what) => write!(f, "{what}: a value is not finite"),
        }
    }
}

impl core::error::Error for LayoutError {}
