//! Printing that neither panics nor costs any work.
//!
//! These macros stand in for the standard ones throughout the command. Text that cannot be written
//! is dropped, and the command fails once its work is done. Restoring SIGPIPE would be simpler, but
//! then a reader that left, or a GPU process that died, would take the videos with it.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

macro_rules! print {
    ($($text:tt)+) => { $crate::console::to_stdout(format_args!($($text)+)) };
}

macro_rules! println {
    () => { print!("\n") };
    ($($text:tt)+) => { print!("{}\n", format_args!($($text)+)) };
}

macro_rules! eprintln {
    ($($text:tt)+) => { $crate::console::to_stderr(format_args!("{}\n", format_args!($($text)+))) };
}

/// The first failure of each stream.
static STDOUT: OnceLock<io::Error> = OnceLock::new();
static STDERR: OnceLock<io::Error> = OnceLock::new();

pub fn to_stdout(text: Arguments<'_>) {
    // A result with a gap in it would be worse than one that is cut short.
    if STDOUT.get().is_none() {
        let _ = (io::stdout().write_fmt(text)).map_err(|error| STDOUT.set(error));
    }
}

pub fn to_stderr(text: Arguments<'_>) {
    let _ = (io::stderr().write_fmt(text)).map_err(|error| STDERR.set(error));
}

/// How a command ends whose work has succeeded.
pub fn exit_code() -> ExitCode {
    const AS_BY_SIGPIPE: u8 = 141;
    let mut code = ExitCode::SUCCESS;
    for (name, failure) in [("stdout", STDOUT.get()), ("stderr", STDERR.get())] {
        match failure {
            None => {}
            Some(error) if error.kind() == io::ErrorKind::BrokenPipe => code = AS_BY_SIGPIPE.into(),
            Some(error) => {
                eprintln!("error: failed printing to {name}: {error}");
                return ExitCode::FAILURE;
            }
        }
    }
    code
}
