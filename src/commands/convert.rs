//! `heterovdiff convert`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::Result;
use heterovdiff::wan::{ConvertOptions, Model};

use super::inspect;
use crate::cli::engines::warn;
use crate::cli::interrupt;
use crate::cli::model::{Parts, Steps, advise, progress_bar};
use crate::cli::overwrite::check_output;

#[derive(clap::Args)]
pub struct Args {
    /// A folder such as DCM_WAN, a safetensors, PyTorch or GGUF file, or a Hub repository such as cszy98/DCM
    checkpoint: PathBuf,
    /// The artifact to write
    #[arg(short, long, value_name = "MODEL.hvd")]
    output: PathBuf,
    #[command(flatten)]
    parts: Parts,
    #[command(flatten)]
    steps: Steps,
    /// Describe the artifact as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let mut options = ConvertOptions::default();
    options.sampling = args.steps.sampling()?;
    check_output(&args.output, &args.parts.files(&args.checkpoint))?;
    let model = args.parts.open(&args.checkpoint)?;
    advise(&model, &options.sampling, false);
    write(&model, &args.output, &options)?;
    inspect::print(&args.output, args.json)
}

/// Writes the artifact with a progress bar. Ctrl-C removes the unfinished file.
pub fn write(model: &Model, output: &Path, options: &ConvertOptions) -> Result<()> {
    // Any download comes first, while Ctrl-C still ends the process at once.
    warn(model.decoder()?.warnings());
    interrupt::catch();
    let bar = progress_bar("converting", model.blocks());
    Ok(model.write_artifact(output, options, |done| {
        bar.set_position(done as u64);
        match interrupt::is_interrupted() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    })?)
}
