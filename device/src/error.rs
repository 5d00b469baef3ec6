//! Why work was refused or stopped.

use std::{any::Any, fmt::Display, io};

use heterovdiff_layout::LayoutError;

use crate::Engine;
use crate::program::{self, Cause};

/// The result of everything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why work was refused or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no such engine. A caller may go on without it.
    #[error("no {engine} is available: {reason}")]
    Unavailable {
        /// The missing engine.
        engine: Engine,
        /// What was looked for, and how to get it.
        reason: String,
    },
    /// An engine or its driver failed. The other engine may take over its work.
    #[error("the {engine} failed: {message}")]
    Engine {
        /// The engine that failed.
        engine: Engine,
        /// The operation and its cause.
        message: String,
    },
    /// A block produced a NaN or an infinity, or overflowed the engine's number format.
    #[error("a value overflowed or is not finite in block {block} on the {engine}")]
    NotFinite {
        /// The engine that ran the block.
        engine: Engine,
        /// The block's index in the stack.
        block: usize,
    },
    /// A monitor asked blocks or a decoder to stop. A program stops with [`Error::Program`].
    #[error("cancelled")]
    Cancelled,
    /// A program was refused or stopped, in the same words on every device.
    #[error(transparent)]
    Program(#[from] program::Error),
    /// A shape or a buffer does not fit.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// An argument is out of range; the text says which.
    #[error("{0}")]
    Invalid(String),
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done, as a verb phrase.
        action: String,
        /// The system's answer.
        cause: io::Error,
    },
    /// The caller's own code failed inside a callback.
    #[error(transparent)]
    Caller(Box<dyn std::error::Error + Send + Sync>),
    /// A thread of a stream panicked.
    #[doc(hidden)]
    #[error("a thread panicked: {0}")]
    Panicked(String),
    /// Another client kept the engine for too long. It is sound, and the work may be tried again.
    #[error("the {engine} is busy: {message}")]
    Busy {
        /// The engine that was waited for.
        engine: Engine,
        /// The operation and what it lacked.
        message: String,
    },
}

impl Error {
    /// An [`Error::Unavailable`].
    pub fn unavailable(engine: Engine, reason: impl Display) -> Self {
        let reason = reason.to_string();
        Self::Unavailable { engine, reason }
    }

    /// An [`Error::Engine`].
    pub fn engine(engine: Engine, message: impl Display) -> Self {
        let message = message.to_string();
        Self::Engine { engine, message }
    }

    /// An [`Error::System`].
    pub fn system(action: impl Display, cause: impl Into<io::Error>) -> Self {
        let (action, cause) = (action.to_string(), cause.into());
        Self::System { action, cause }
    }

    /// An [`Error::Caller`].
    pub fn caller(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Caller(error.into())
    }

    /// An [`Error::Panicked`], of what `catch_unwind` gives.
    #[doc(hidden)]
    pub fn panicked(panic: &(dyn Any + Send)) -> Self {
        let formatted = panic.downcast_ref().map(String::as_str);
        let text = formatted.or_else(|| panic.downcast_ref().copied());
        Self::Panicked(text.unwrap_or("it gives no reason").into())
    }

    /// An [`Error::Invalid`] that states `rule`, unless it `holds`.
    #[doc(hidden)]
    pub fn unless(holds: bool, rule: impl Display) -> Result<()> {
        holds
            .then_some(())
            .ok_or_else(|| Self::Invalid(rule.to_string()))
    }

    /// The error of a program, as that of the block which it is on `engine`.
    #[doc(hidden)]
    #[must_use]
    pub fn in_block(self, engine: Engine, block: usize) -> Self {
        // The NPU's messages open with the name of their request.
        let bare = |message: String| message.replacen("running a program: ", "", 1);
        let why = match self {
            Self::Program(error) => match error.cause {
                Cause::Cancelled => return Self::Cancelled,
                Cause::Overflow | Cause::NotFinite => return Self::NotFinite { engine, block },
                _ => error.to_string(),
            },
            Self::Engine { message, .. } => bare(message),
            Self::Busy { message, .. } => {
                let message = format!("running block {block}: {}", bare(message));
                return Self::Busy { engine, message };
            }
            other => return other,
        };
        Self::engine(engine, format_args!("running block {block}: {why}"))
    }
}
