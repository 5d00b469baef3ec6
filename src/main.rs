//! The `heterovdiff` command.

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
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if commands::is_interrupted() { 130 } else { 1 })
        }
    }
}
