//! A ggml back end over `heterovdiff-device`. `docs/ggml.md` is its manual.
//!
//! | Module | Job |
//! |---|---|
//! | `ffi` | ggml's callbacks, and safe views of its tensors. All `unsafe` is here |
//! | `engine` | Which devices are offered |
//! | `storage` | What stands behind a ggml buffer: plain bytes, or weights in INT8 tiles |
//! | `lower` | Turns a graph into programs, and so also knows what is supported |
//! | `runner` | Keeps prepared programs, and runs them |

#![cfg(feature = "plugin")]

mod engine;
mod ffi;
mod lower;
mod runner;
mod storage;

use heterovdiff_device::program;

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
enum Error {
    /// What `supports_op` declines.
    #[error("the operation is not supported in this form")]
    Unsupported,
    #[error(transparent)]
    Device(#[from] heterovdiff_device::Error),
    #[error("{0}")]
    Invalid(String),
}

impl From<program::Error> for Error {
    fn from(error: program::Error) -> Self {
        Self::Device(error.into())
    }
}

impl Error {
    /// The error, as that of the tensor or the setting called `name`.
    fn of(name: &str, cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{name}: {cause}"))
    }
}

/// Declines an operation unless the condition `holds`.
fn require(holds: bool) -> Result<()> {
    holds.then_some(()).ok_or(Error::Unsupported)
}
