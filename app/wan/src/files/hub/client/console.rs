//! What a user sees of a download, on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A full or closed stream is no reason to stop.
pub(super) fn notice(text: impl Display) {
    _ = writeln!(io::stderr(), "warning: {text}");
}

/// Drawn only on a terminal, and cleared when dropped unless it has finished.
pub(super) fn progress_bar(activity: &'static str, name: &str, bytes: u64) -> ProgressBar {
    const SHOWN_CHARS: usize = 30;
    let template = "{prefix} {msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left";
    let end = match name.char_indices().rev().nth(SHOWN_CHARS - 1) {
        Some((start @ 1.., _)) => format!("..{}", &name[start..]),
        _ => name.to_owned(),
    };
    ProgressBar::new(bytes)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_prefix(activity)
        .with_message(end)
        .with_finish(ProgressFinish::AndClear)
}
