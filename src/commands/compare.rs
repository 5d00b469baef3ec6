//! `heterovdiff compare`.

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {}

/// Runs the command.
pub fn run(_args: Args) -> anyhow::Result<()> {
    anyhow::bail!("`compare` is not built yet")
}
