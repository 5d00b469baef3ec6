//! Finds a picture's features with DINOv2, on any device. `model.rs` is the model.
//!
//! ```sh
//! cargo run --release --example vit -- dinov2-small --device gpu photo.png
//! ```

mod embed;
mod model;
mod picture;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use heterovdiff_device::{Backend, program::Precision};
use heterovdiff_examples::{Folder, dot, open, retries, save};

use crate::model::Config;
use crate::picture::Preprocessor;

/// Finds a picture's features with DINOv2, and draws which patches resemble the middle one
#[derive(Parser)]
struct Args {
    /// A Hugging Face model folder
    model: PathBuf,
    /// A PNG or JPEG file
    picture: PathBuf,
    /// fastrpc, qemu, model, gpu or cpu
    #[arg(long)]
    device: Backend,
    /// The NPU's arithmetic: f16, int16 or int8
    #[arg(long, default_value_t)]
    npu_precision: Precision,
    /// Scale the shorter side to so many pixels and keep the middle square, in place of the sizes
    /// in preprocessor_config.json. 518 gives 1,370 tokens
    #[arg(long)]
    size: Option<u32>,
    /// Save the F32 tensor `tokens`, [1 + patches, channels]. The first is the class token
    #[arg(long, short, value_name = "FILE.safetensors")]
    output: Option<PathBuf>,
    /// Run only the first layers
    #[arg(long)]
    layers: Option<NonZeroUsize>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let folder = Folder::open(&args.model, "dinov2", "facebook/dinov2-small")?;
    let mut config = Config::read(&folder)?;
    if let Some(layers) = args.layers {
        config.num_hidden_layers = config.num_hidden_layers.min(layers.get());
    }
    let mut preprocessor: Preprocessor = folder.json("preprocessor_config.json")?;
    if let Some(side) = args.size {
        preprocessor.set_square(side);
    }
    let picture = preprocessor.read(&args.picture)?;
    let [columns, rows] = embed::patch_counts(&config, &picture);
    let (width, patch) = (config.hidden_size, config.patch_size);
    ensure!(
        columns * rows > 0,
        "the size must be at least one patch, {patch} pixels"
    );

    let device = open(args.device, args.npu_precision)?;
    let tokens = embed::embed(&folder, &config, &picture)?;
    let tokens = model::forward(&folder, &config, &device, &tokens)?;
    retries(&device).inspect(|line| eprintln!("{line}"));
    if let Some(path) = &args.output {
        save(path, "tokens", &tokens, width)?;
    }

    let (class, patches) = tokens.split_at(width);
    let (mut out, count) = (stdout(), tokens.len() / width);
    writeln!(out, "{count} tokens of {width} channels")?;
    writeln!(out, "The class token begins {:.3?}", &class[..width.min(6)])?;
    writeln!(out, "Each patch's likeness to the middle one:")?;
    let middle = &patches[(rows / 2 * columns + columns / 2) * width..][..width];
    for row in patches.chunks(columns * width) {
        let line: String = row.chunks(width).map(|one| shade(one, middle)).collect();
        writeln!(out, "|{line}|")?;
    }
    Ok(())
}

/// Darker as the cosine between two tokens nears 1.
fn shade(a: &[f32], b: &[f32]) -> &'static str {
    const SHADES: [&str; 6] = ["  ", "..", "::", "++", "##", "@@"];
    let cosine = dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
    SHADES[((cosine * SHADES.len() as f32) as usize).min(SHADES.len() - 1)]
}
