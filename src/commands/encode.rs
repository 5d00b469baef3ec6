//! `heterovdiff encode`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff::wan::Embeddings;

use crate::cli::model::{self, Named, PromptFlags};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Named,
    #[command(flatten)]
    prompts: PromptFlags,
    /// The file to write: `prompt_embeds`, and `negative_prompt_embeds` with --negative-prompt
    #[arg(short, long, value_name = "FILE.safetensors")]
    output: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let mut prompts = args.prompts.read()?;
    let count = prompts.len();
    ensure!(count > 0, "give --prompt TEXT or --prompts FILE");
    let mut inputs = args.model.files();
    inputs.extend(args.prompts.prompts);
    crate::cli::overwrite::check_output(&args.output, &inputs)?;
    prompts.extend(args.prompts.negative_prompt);
    let encoded = model::encode(&args.model.open()?, &prompts)?;
    Embeddings::write(&args.output, &encoded[..count], encoded.get(count))?;
    eprintln!("wrote {}", args.output.display());
    Ok(())
}
