//! `heterovdiff inspect`.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use heterovdiff::wan::Model;
use serde::Serialize;

use crate::cli::output::ends_in;
use crate::cli::recipe::{Stored, Unreadable};

#[derive(clap::Args)]
pub struct Args {
    /// An artifact, of which every byte is verified; a checkpoint, whose shapes are; or a video,
    /// frame, latent or embeddings file, whose recipe is printed
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let path = &args.file;
    let is_video = ["mp4", "y4m", "png"]
        .iter()
        .any(|ending| ends_in(path, ending))
        || path.join(heterovdiff_video::frame_name(0)).is_file();
    let stored = match Stored::read(path) {
        Ok(Some(stored)) => stored,
        Ok(None) if is_video => bail!("{} has no recipe", path.display()),
        Err(error) if is_video || error.is::<Unreadable>() => return Err(error),
        Ok(None) => {
            let neither = |error| anyhow!("{error:#}; nor does it have a recipe");
            return print(path, args.json).map_err(neither);
        }
        _ => return print(path, args.json),
    };
    show(&stored, args.json)
}

/// Verifies the model at `path` and describes it.
pub fn print(path: &Path, json: bool) -> Result<()> {
    show(&Model::open(path)?.describe()?, json)
}

fn show(description: &(impl Display + Serialize), json: bool) -> Result<()> {
    if json {
        println!("{}", serde_json::to_string_pretty(&description)?);
    } else {
        print!("{description}");
    }
    Ok(())
}
