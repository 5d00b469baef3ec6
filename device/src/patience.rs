//! How long an engine may give no sign of life.

use std::{env, time::Duration};

use crate::{Error, Result};

/// The variable for a GPU, in this process or another.
pub(crate) const GPU: &str = "HETEROVDIFF_GPU_TIMEOUT";

/// The seconds in the environment's `variable`, or else the `usual` ones.
pub(crate) fn of(variable: &str, usual: u64) -> Result<Duration> {
    let Ok(seconds) = env::var(variable) else {
        return Ok(Duration::from_secs(usual));
    };
    let seconds = seconds.parse().ok();
    let patience = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    patience.ok_or_else(|| Error::Invalid(format!("{variable} must be a number of seconds")))
}
