//! The toy model, built into the command. `demo/training` made it.

use anyhow::Result;
use heterovdiff::wan::{Clip, Model, TextEncoder};

pub const PROMPTS: [&str; 3] = [
    "a red ball moving left",
    "a green triangle moving up",
    "a blue square moving right",
];
pub const KNOWN: [(&str, &[&str]); 3] = [
    (
        "colour",
        &["red", "orange", "yellow", "green", "blue", "purple"],
    ),
    ("shape", &["ball", "square", "triangle"]),
    ("direction", &["left", "right", "up", "down"]),
];
/// umT5's id for text that is not in the vocabulary.
const UNKNOWN_TOKEN: u32 = 3;

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../../demo/DCM_WAN/", $name)))),*]
    };
}

static FILES: [(&str, &[u8]); 7] = embed!(
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
    "tokenizer/tokenizer.json",
    "transformer/config.json",
    "transformer/diffusion_pytorch_model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors"
);

/// The model, and the one size that it was trained at.
pub fn open() -> Result<(Model, Clip)> {
    Ok((Model::from_files(FILES)?, Clip::new(17, 128, 128)?))
}

/// What in `prompt` the model cannot follow.
pub fn doubts(encoder: &TextEncoder, prompt: &str) -> Result<Vec<String>> {
    let prompt = prompt.to_lowercase();
    let words = prompt.split(|c: char| !c.is_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    let mut doubts = Vec::new();
    for word in &words {
        if encoder.tokens(word)?.contains(&UNKNOWN_TOKEN) {
            doubts.push(format!("it does not know {word:?}"));
        }
    }
    for (kind, choices) in KNOWN {
        match words.iter().filter(|word| choices.contains(word)).count() {
            0 => doubts.push(format!("no {kind} is named")),
            1 => {}
            _ => doubts.push(format!("it can draw only one {kind}")),
        }
    }
    Ok(doubts)
}
