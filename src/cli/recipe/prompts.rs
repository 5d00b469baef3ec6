//! The recipe of an embeddings file: the text of its prompts.

use heterovdiff::wan::{Embeddings, MAX_PROMPT_BYTES, digest::Digest};
use serde::{Deserialize, Serialize};

use super::{Prompt, Signature};
use crate::cli::prompts::Name;

#[derive(Deserialize, Serialize)]
pub struct EncodedPrompts {
    #[serde(flatten)]
    pub(super) signature: Signature,
    pub text_encoder: Digest,
    pub prompts: Vec<EncodedPrompt>,
    pub negative_prompt: Option<EncodedPrompt>,
    /// Those that rows have of their own, in the file's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub row_negative_prompts: Vec<EncodedPrompt>,
}

#[derive(Deserialize, Serialize)]
pub struct EncodedPrompt {
    pub text: String,
    embeddings: Digest,
}

impl EncodedPrompts {
    pub fn new(text_encoder: Digest, texts: &[(Name, &str)], encoded: &[Embeddings]) -> Self {
        let mut recipe = Self {
            signature: Signature::new(),
            text_encoder,
            prompts: Vec::new(),
            negative_prompt: None,
            row_negative_prompts: Vec::new(),
        };
        for (&(name, text), embeddings) in texts.iter().zip(encoded) {
            let (text, embeddings) = (text.into(), embeddings.digest());
            let prompt = EncodedPrompt { text, embeddings };
            match name {
                Name::Prompt(_) => recipe.prompts.push(prompt),
                Name::NegativeOf(_) => recipe.row_negative_prompts.push(prompt),
                Name::Negative => recipe.negative_prompt = Some(prompt),
            }
        }
        recipe
    }
}

impl Prompt {
    /// The `noted` text, unless another program has changed the embeddings since.
    pub fn of(embeddings: &Embeddings, noted: Option<&EncodedPrompt>) -> Self {
        let embeddings = embeddings.digest();
        let noted = noted.filter(|noted| noted.text.len() <= MAX_PROMPT_BYTES);
        match noted.filter(|noted| noted.embeddings == embeddings) {
            Some(noted) => Self::Text(noted.text.clone()),
            None => Self::Encoded { embeddings },
        }
    }
}
