//! Why a job was refused or stopped.

use crate::{host, wan};

/// The result of everything in the pipeline.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job was refused or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model or an input is at fault.
    #[error(transparent)]
    Model(#[from] wan::Error),
    /// An engine, the system or the job's settings are.
    #[error(transparent)]
    Host(#[from] host::Error),
    /// The work began, and ended early.
    #[error("{}{cause}", step.map(|step| format!("step {step}: ")).unwrap_or_default())]
    Stopped {
        /// The video in hand.
        video: usize,
        /// The sampler's step, from 0; `None` after the last.
        step: Option<usize>,
        /// What happened, which may be [`host::Error::Cancelled`].
        cause: host::Error,
    },
}

impl Error {
    /// Whether the observer asked to stop.
    #[must_use]
    pub fn is_cancelled(&self) -> bool {
        use host::Error::Cancelled;
        matches!(
            self,
            Self::Host(Cancelled)
                | Self::Stopped {
                    cause: Cancelled,
                    ..
                }
        )
    }
}

pub(crate) fn invalid(rule: impl Into<String>) -> Error {
    host::Error::Invalid(rule.into()).into()
}
