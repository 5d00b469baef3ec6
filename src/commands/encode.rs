//! `heterovdiff encode`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff::wan::Embeddings;

use crate::cli::model::{self, Named, PromptFlags};
use crate::cli::recipe::{EncodedPrompts, RecipeFlag};

/// Escaping can double it, and a header of over 16 MiB is refused.
const MAX_RECIPE_BYTES: usize = 7 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Named,
    #[command(flatten)]
    prompts: PromptFlags,
    /// The file to write: `prompt_embeds`, and `negative_prompt_embeds` with --negative-prompt
    #[arg(short, long, value_name = "FILE.safetensors")]
    output: PathBuf,
    #[command(flatten)]
    carried: RecipeFlag,
}

pub fn run(args: Args) -> Result<()> {
    let mut prompts = args.prompts.read()?;
    let count = prompts.len();
    ensure!(count > 0, "give --prompt TEXT or --prompts FILE");
    let mut inputs = args.model.files();
    inputs.extend(args.prompts.prompts);
    crate::cli::overwrite::check_output(&args.output, &inputs)?;
    prompts.extend(args.prompts.negative_prompt);
    let encoder = args.model.open()?.text_encoder()?;
    let encoded = model::encode(&encoder, &prompts)?;
    let recipe = EncodedPrompts::new(encoder.digest()?, prompts, &encoded, count);
    let mut recipe = args.carried.text(&recipe);
    if recipe
        .take_if(|text| text.len() > MAX_RECIPE_BYTES)
        .is_some()
    {
        eprintln!("warning: the prompts' text is too long for the file's header, and is left out");
    }
    let (prompts, negative) = (&encoded[..count], encoded.get(count));
    Embeddings::write_with_recipe(&args.output, prompts, negative, recipe.as_deref())?;
    eprintln!("wrote {}", args.output.display());
    Ok(())
}
