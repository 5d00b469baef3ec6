//! Turns the vocabulary in a GGUF file back into the SentencePiece model that it was made from.

use super::gguf::Metadata;
use crate::{Error, Result};

/// Protobuf keys: a field's number times 8, plus its wire type.
const PIECE: u8 = 0x0a;
const PIECE_TEXT: u8 = 0x0a;
const PIECE_SCORE: u8 = 0x15;
const PIECE_KIND: u8 = 0x18;
const NORMALISER: u8 = 0x1a;
const NORMALISER_CHARSMAP: u8 = 0x12;
/// GGUF numbers the kinds of token as SentencePiece does, from 1 to 6.
const UNUSED: i32 = 5;

/// `None` if there is no unigram vocabulary, which llama.cpp calls `t5`.
pub(super) fn as_sentencepiece(label: &str, metadata: &Metadata) -> Result<Option<Vec<u8>>> {
    let field = |name: &str| metadata.get(&format!("tokenizer.ggml.{name}"));
    if field("model").and_then(|model| model.as_string()) != Some("t5") {
        return Ok(None);
    }
    let array = |name| field(name)?.as_array();
    let build = || {
        let tokens = array("tokens")?.as_string_slice()?;
        let scores = array("scores")?.as_f32_slice()?;
        let kinds = array("token_type")?.as_i32_slice()?;
        if [scores.len(), kinds.len()] != [tokens.len(); 2] {
            return None;
        }
        // llama.cpp pads the vocabulary to the rows of the token table.
        let used = kinds.iter().rposition(|&kind| kind != UNUSED)? + 1;
        let mut model = Vec::new();
        for ((token, score), &kind) in tokens[..used].iter().zip(scores).zip(kinds) {
            let mut piece = delimited(PIECE_TEXT, token.as_bytes());
            piece.push(PIECE_SCORE);
            piece.extend(score.to_le_bytes());
            piece.extend([PIECE_KIND, (1..=6).contains(&kind).then_some(kind as u8)?]);
            model.extend(delimited(PIECE, &piece));
        }
        if let Some(charsmap) = field("precompiled_charsmap") {
            let charsmap = charsmap.as_array()?;
            let signed = || charsmap.as_i8_slice().map(bytemuck::cast_slice);
            let charsmap = delimited(NORMALISER_CHARSMAP, charsmap.as_u8_slice().or_else(signed)?);
            model.extend(delimited(NORMALISER, &charsmap));
        }
        Some(model)
    };
    let reason = "its vocabulary needs a text, a score and a type for each token";
    build()
        .map(Some)
        .ok_or_else(|| Error::damaged(label, reason))
}

/// A protobuf field: its key, its length in groups of 7 bits, and its bytes.
fn delimited(key: u8, bytes: &[u8]) -> Vec<u8> {
    let (mut field, mut len) = (vec![key], bytes.len());
    while len >= 0x80 {
        field.push(len as u8 | 0x80);
        len >>= 7;
    }
    field.push(len as u8);
    field.extend(bytes);
    field
}
