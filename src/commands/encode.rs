//! `heterovdiff encode`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff_wan::Embeddings;

use super::model::{self, Named, Prompts};

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Named,
    #[command(flatten)]
    prompts: Prompts,
    /// The file to write: `prompt_embeds`, and `negative_prompt_embeds` with --negative-prompt
    #[arg(short, long, value_name = "FILE.safetensors")]
    output: PathBuf,
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    let mut prompts = args.prompts.read()?;
    let count = prompts.len();
    ensure!(count > 0, "give --prompt TEXT or --prompts FILE");
    let mut inputs = args.model.files();
    inputs.extend(args.prompts.prompts);
    super::overwrite::check_output(&args.output, &inputs)?;
    prompts.extend(args.prompts.negative_prompt);
    let encoded = model::encode(&args.model.open()?, &prompts)?;
    Embeddings::write(&args.output, &encoded[..count], encoded.get(count))?;
    eprintln!("wrote {}", args.output.display());
    Ok(())
}
