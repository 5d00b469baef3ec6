//! `heterovdiff inspect`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use heterovdiff::wan::Model;

#[derive(clap::Args)]
pub struct Args {
    /// An artifact, of which every byte is verified; or a checkpoint, whose shapes are
    #[arg(value_name = "MODEL.hvd")]
    model: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    print(&args.model, args.json)
}

/// Verifies the model at `path` and describes it.
pub fn print(path: &Path, json: bool) -> Result<()> {
    let description = Model::open(path)?.describe()?;
    if json {
        writeln!(stdout(), "{}", serde_json::to_string_pretty(&description)?)?;
    } else {
        write!(stdout(), "{description}")?;
    }
    Ok(())
}
