//! Why a file or a request was refused.

use std::fmt::Display;
use std::io;

use heterovdiff_layout::LayoutError;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a file or a request was refused. Each message is one line and names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{file}: {cause}")]
    Io {
        /// Its path.
        file: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A file breaks the rules of its own format.
    #[error("{file} is damaged: {reason}")]
    Damaged {
        /// Its path.
        file: String,
        /// The rule it breaks.
        reason: String,
    },
    /// A sound file of a kind that is not read.
    #[error("{0}")]
    Unsupported(String),
    /// Inputs that are out of range or do not fit each other.
    #[error("{0}")]
    Invalid(String),
    /// The named values hold a NaN or an infinity.
    #[error("{0} holds a value that is not finite")]
    NotFinite(String),
    /// The caller asked to stop.
    #[error("stopped; nothing was written")]
    Cancelled,
    /// A shape or a buffer that the kernels cannot use.
    #[error(transparent)]
    Layout(#[from] LayoutError),
}

/// Returns [`Error::Invalid`] with a formatted message.
macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::Error::Invalid(format!($($message)+))) };
}

/// The same, unless a condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => { if !$holds { bail!($($message)+) } };
}

impl Error {
    pub(crate) fn io(file: impl Display, cause: io::Error) -> Self {
        Self::Io {
            file: file.to_string(),
            cause,
        }
    }

    pub(crate) fn damaged(file: impl Display, reason: impl Display) -> Self {
        Self::Damaged {
            file: file.to_string(),
            reason: excerpt(reason, 240),
        }
    }

    pub(crate) fn unsupported(message: impl Display) -> Self {
        Self::Unsupported(message.to_string())
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::Invalid(message.to_string())
    }

    pub(crate) fn not_finite(what: impl Display) -> Self {
        Self::NotFinite(what.to_string())
    }
}

/// Text from a file, made fit for a one-line message.
pub(crate) fn excerpt(text: impl Display, limit: usize) -> String {
    let text = text.to_string();
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let mut kept: String = text.chars().take(limit).map(printable).collect();
    if text.chars().nth(limit).is_some() {
        kept.push_str("...");
    }
    kept
}

/// "1 tensor", "2 tensors".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn check_len(what: &'static str, expected: usize, found: usize) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(Error::Layout(LayoutError::Length {
        what,
        expected,
        found,
    }))
}

pub(crate) fn check_finite(what: impl Display, values: &[f32]) -> Result<()> {
    // No early exit, so that the loop is vectorised.
    if values.iter().fold(true, |all, v| all & v.is_finite()) {
        Ok(())
    } else {
        Err(Error::not_finite(what))
    }
}
