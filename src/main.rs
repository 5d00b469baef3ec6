//! The `heterovdiff` command.

#![warn(clippy::print_stdout, clippy::print_stderr)]

#[macro_use]
mod console;

mod cli;
mod commands;

use std::process::ExitCode;

use clap::Parser;

/// DCM-Wan2.1 text-to-video across a Snapdragon's Adreno GPU and Hexagon NPU.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    cli::heap::economise_if_limited();
    let Err(error) = Cli::parse().command.run() else {
        return console::exit_code();
    };
    eprintln!("error: {error:#}");
    let was_interrupted = cli::interrupt::is_interrupted();
    ExitCode::from(if was_interrupted { 130 } else { 1 })
}
