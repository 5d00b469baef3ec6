//! The edge with ggml: its callbacks, which nothing unwinds across, and safe views of its data.
//!
//! ggml calls each callback with the live objects that its header names, and their `context` is
//! the one that this module gave them. That is every callback's safety contract.

#![allow(unsafe_code)]

mod backend;
mod buffer;
mod graph;
mod host;
mod kind;
mod node;
mod registry;

#[allow(
    warnings,
    clippy::all,
    clippy::restriction,
    reason = "bindgen writes it"
)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/ggml.rs"));
}

use std::ffi::CString;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use graph::Graph;
pub use kind::Kind;
pub use node::{Node, RopeForm, Rotation, Task};

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub enum Level {
    Info,
    Warning,
    Error,
}

/// Writes a line to the host's log.
pub fn log(level: Level, message: impl Display) {
    let level = match level {
        Level::Info => sys::GGML_LOG_LEVEL_INFO,
        Level::Warning => sys::GGML_LOG_LEVEL_WARN,
        Level::Error => sys::GGML_LOG_LEVEL_ERROR,
    };
    let line = c_string(&message.to_string());
    // SAFETY: the format takes one string, and gets one.
    unsafe { sys::ggml_log_internal(level, c"heterovdiff: %s\n".as_ptr(), line.as_ptr()) }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Does a callback's `work`, and logs its failure, since ggml takes no message back.
fn logged<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let panicked = |_| {
        Err(Error::Invalid(
            "the back end panicked, which is a fault in it".into(),
        ))
    };
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked);
    result.inspect_err(|error| log(Level::Error, error))
}
