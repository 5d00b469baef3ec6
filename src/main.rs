//! The `heterovdiff` command.

/// In place of the standard one, which panics once a reader such as `head` has gone.
macro_rules! print {
    ($($text:tt)+) => { $crate::print_or_exit(format_args!($($text)+)) };
}

/// Likewise.
macro_rules! println {
    () => { print!("\n") };
    ($($text:tt)+) => { print!("{}\n", format_args!($($text)+)) };
}

mod cli;
mod commands;

use std::io::{self, Write};
use std::process::{self, ExitCode};

use clap::Parser;

/// DCM-Wan2.1 text-to-video across a Snapdragon's Adreno GPU and Hexagon NPU.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let Err(error) = Cli::parse().command.run() else {
        return ExitCode::SUCCESS;
    };
    // The terminal may be gone.
    let _ = writeln!(io::stderr(), "error: {error:#}");
    let was_interrupted = cli::interrupt::is_interrupted();
    ExitCode::from(if was_interrupted { 130 } else { 1 })
}

/// Restoring SIGPIPE would be simpler, but then a GPU process that died could take this one with it.
fn print_or_exit(text: std::fmt::Arguments<'_>) {
    const AS_BY_SIGPIPE: i32 = 141;
    if let Err(error) = io::stdout().write_fmt(text) {
        if error.kind() == io::ErrorKind::BrokenPipe {
            process::exit(AS_BY_SIGPIPE);
        }
        let _ = writeln!(io::stderr(), "error: failed printing to stdout: {error}");
        process::exit(1);
    }
}
