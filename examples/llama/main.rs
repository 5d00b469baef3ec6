//! Continues a text with a Llama, on any device. `model.rs` is the model.
//!
//! ```sh
//! cargo run --release --example llama -- SmolLM2-135M-Instruct --device model --prompt "The capital of France is" --tokens 8
//! ```

mod config;
mod model;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::Parser;
use heterovdiff_device::{Backend, program::Precision};
use heterovdiff_examples::{Folder, linear, open, retries, save};
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::config::Config;
use crate::model::Llama;

/// Continues a text with a Llama, always taking the likeliest token
#[derive(Parser)]
struct Args {
    /// A Hugging Face model folder
    model: PathBuf,
    /// fastrpc, qemu, model, gpu or cpu
    #[arg(long)]
    device: Backend,
    /// The NPU's arithmetic: f16, int16 or int8
    #[arg(long, default_value_t)]
    npu_precision: Precision,
    /// The text to continue. No chat template is applied
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// Save the prompt's logits as the F32 tensor `logits`, [tokens, vocabulary]
    #[arg(long, value_name = "FILE.safetensors")]
    logits: Option<PathBuf>,
    /// Run only the first layers
    #[arg(long)]
    layers: Option<NonZeroUsize>,
    /// The most tokens of the prompt in one run
    #[arg(long, default_value = "512")]
    chunk: NonZeroUsize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let folder = Folder::open(&args.model, "llama", "HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let mut config = Config::read(&folder)?;
    if let Some(layers) = args.layers {
        config.num_hidden_layers = config.num_hidden_layers.min(layers.get());
    }
    let end_tokens = config.end_tokens(&folder)?;
    let (width, vocabulary) = (config.hidden_size, config.vocab_size);

    let tokenizer = read_tokenizer(&folder)?;
    let prompt = tokenizer.encode(&*args.prompt, true);
    let prompt = prompt.map_err(Error::from_boxed)?.get_ids().to_vec();
    ensure!(!prompt.is_empty(), "the prompt has no tokens");

    let device = open(args.device, args.npu_precision)?;
    let chunk = prompt.len().min(args.chunk.get());
    let capacity = prompt.len().saturating_add(args.tokens);
    let mut llama = Llama::load(&folder, &config, &device, chunk, capacity)?;

    // The embeddings and the output head stay in float, on the CPU.
    let embeddings = folder.tensor("model.embed_tokens.weight", &[vocabulary, width])?;
    let head = match config.tie_word_embeddings {
        true => &embeddings,
        false => &folder.tensor("lm_head.weight", &[vocabulary, width])?,
    };
    let mut forward = |tokens: &[u32]| {
        let mut rows = Vec::new();
        for &token in tokens {
            let row = embeddings.chunks(width).nth(token as usize);
            rows.extend(row.with_context(|| format!("token {token} is beyond vocab_size"))?);
        }
        llama.forward(&rows)
    };

    let mut hidden = Vec::new();
    for tokens in prompt.chunks(chunk) {
        hidden.extend(forward(tokens)?);
    }
    if let Some(path) = &args.logits {
        save(path, "logits", &linear(&hidden, head, width), vocabulary)?;
    }

    let mut text = tokenizer.decode_stream(true);
    let mut print = |token| -> Result<()> {
        let piece = text.step(token).map_err(Error::from_boxed)?;
        write!(stdout(), "{}", piece.unwrap_or_default())?;
        Ok(stdout().flush()?)
    };
    prompt.iter().try_for_each(|&token| print(token))?;
    for count in 1..=args.tokens {
        let token = likeliest(&linear(&hidden[hidden.len() - width..], head, width))?;
        print(token)?;
        if count == args.tokens || end_tokens.contains(&token) {
            break;
        }
        hidden = forward(&[token])?;
    }
    writeln!(stdout())?;
    retries(&device).inspect(|line| eprintln!("{line}"));
    Ok(())
}

/// As transformers 5 makes it.
fn read_tokenizer(folder: &Folder) -> Result<Tokenizer> {
    let path = folder.file("tokenizer.json");
    let mut tokenizer = Tokenizer::from_file(&path)
        .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    tokenizer.with_padding(None);
    tokenizer.with_truncation(None).map_err(Error::from_boxed)?;

    // That class splits words in GPT-2's way, whatever the file says.
    let settings = folder.optional_json("tokenizer_config.json")?;
    if let Some("GPT2Tokenizer" | "GPT2TokenizerFast") = settings["tokenizer_class"].as_str() {
        let splitter = ByteLevel::default().add_prefix_space(settings["add_prefix_space"] == true);
        tokenizer.with_pre_tokenizer(Some(splitter));
    }
    Ok(tokenizer)
}

fn likeliest(logits: &[f32]) -> Result<u32> {
    let is_finite = logits.iter().all(|logit| logit.is_finite());
    ensure!(
        is_finite,
        "the output head gives logits that are not finite"
    );
    let better = |best, token| {
        if logits[token] > logits[best] {
            token
        } else {
            best
        }
    };
    Ok((0..logits.len()).fold(0, better) as u32)
}
