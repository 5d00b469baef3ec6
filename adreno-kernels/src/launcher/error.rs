//! Why a launch failed.

use opencl3::error_codes::{self as codes, error_text};

use crate::PlanError;

/// The result of everything that touches a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a launch failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no OpenCL library, or no device that was asked for.
    #[error("{0}")]
    NoDevice(String),
    /// The driver refused a call, ran out of memory or lost the device.
    #[error("OpenCL could not {action}: {}", explain(*code))]
    Driver {
        /// What was being done, as a verb phrase.
        action: &'static str,
        /// The OpenCL error code.
        code: i32,
    },
    /// The device was given up on, since its kernels did not end.
    #[doc(hidden)]
    #[error("the device is frozen: a kernel did not end in time")]
    Frozen,
    /// A program does not compile, or does not fit the device.
    #[error("{program} does not build: {reason}")]
    Build {
        /// The program's name.
        program: String,
        /// The compiler's first error, or the limit that was passed.
        reason: String,
    },
    /// A kernel missed its known answer.
    #[error("wrong answer: {0}")]
    WrongAnswer(String),
    /// A value is not finite, or too large for FP16.
    #[error("a value overflowed or is not finite in {stage}")]
    NotFinite {
        /// The [`stage`](crate::Dispatch::stage) of the first dispatch that met it.
        stage: &'static str,
    },
    /// The caller asked to stop.
    #[error("cancelled")]
    Cancelled,
    /// A buffer or a queue does not suit; the text says why.
    #[error("{0}")]
    Invalid(String),
    /// The work cannot be planned.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// A program of operations was refused or stopped.
    #[error(transparent)]
    Program(#[from] heterovdiff_layout::program::Error),
}

fn explain(code: i32) -> String {
    let meaning = match code {
        codes::CL_OUT_OF_RESOURCES
        | codes::CL_DEVICE_NOT_AVAILABLE
        | codes::CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST => {
            "; the device is lost or out of resources"
        }
        codes::CL_MEM_OBJECT_ALLOCATION_FAILURE | codes::CL_OUT_OF_HOST_MEMORY => {
            "; there is too little memory"
        }
        _ => "",
    };
    format!("{} ({code}){meaning}", error_text(code))
}

/// Names what a failed OpenCL call was for.
pub(super) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T> During<T> for Result<T, i32> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|code| Error::Driver { action, code })
    }
}

pub(super) fn ensure(holds: bool, rule: impl std::fmt::Display) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::Invalid(rule.to_string()))
    }
}
