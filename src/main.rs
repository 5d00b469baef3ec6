//! The `heterovdiff` command.

mod commands;

use std::{
    io::{self, Write},
    panic,
    process::{self, ExitCode},
};

use clap::Parser;

/// DCM-Wan2.1 text-to-video across a Snapdragon's Adreno GPU and Hexagon NPU.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    end_quietly_without_a_reader();
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The terminal may be gone.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::from(if commands::is_interrupted() { 130 } else { 1 })
        }
    }
}

/// `println!` panics once a reader such as `head` has gone, or the disk is full. Restoring SIGPIPE
/// would be simpler, but then an engine's process that died could take this one with it.
fn end_quietly_without_a_reader() {
    const AS_BY_SIGPIPE: i32 = 141;
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| match info.payload_as_str() {
        Some(text) if text.starts_with("failed printing to stdout: Broken pipe") => {
            process::exit(AS_BY_SIGPIPE)
        }
        Some(text) if text.starts_with("failed printing to stdout") => {
            let _ = writeln!(io::stderr(), "error: {text}");
            process::exit(1)
        }
        _ => report(info),
    }));
}
