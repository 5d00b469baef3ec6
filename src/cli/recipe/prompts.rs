//! The recipe of an embeddings file: the text of its prompts.

use heterovdiff::wan::{Embeddings, MAX_PROMPT_BYTES, digest::Digest};
use serde::{Deserialize, Serialize};

use super::{Prompt, Signature};

#[derive(Deserialize, Serialize)]
pub struct EncodedPrompts {
    #[serde(flatten)]
    pub(super) signature: Signature,
    pub text_encoder: Digest,
    pub prompts: Vec<EncodedPrompt>,
    pub negative_prompt: Option<EncodedPrompt>,
}

#[derive(Deserialize, Serialize)]
pub struct EncodedPrompt {
    pub text: String,
    embeddings: Digest,
}

impl EncodedPrompts {
    /// `count` prompts, and the negative prompt if one follows them.
    pub fn new(
        text_encoder: Digest,
        texts: Vec<String>,
        encoded: &[Embeddings],
        count: usize,
    ) -> Self {
        let mut all = (texts.into_iter().zip(encoded)).map(|(text, embeddings)| EncodedPrompt {
            text,
            embeddings: embeddings.digest(),
        });
        Self {
            signature: Signature::new(),
            text_encoder,
            prompts: all.by_ref().take(count).collect(),
            negative_prompt: all.next(),
        }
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
