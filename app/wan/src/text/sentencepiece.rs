//! Builds a tokenizer from `spiece.model`, which is all that ComfyUI's encoder file carries.

use tokenizers::models::unigram::Unigram;
use tokenizers::pre_tokenizers::metaspace::Metaspace;
use tokenizers::{AddedToken, Tokenizer};

/// Field numbers of `ModelProto` and of its `SentencePiece`.
const PIECES: u64 = 1;
const TEXT: u64 = 1;
const SCORE: u64 = 2;
const KIND: u64 = 3;
/// Values of [`KIND`].
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;

enum Field<'a> {
    Integer(u64),
    Bytes(&'a [u8]),
}

/// The tokenizer that transformers would convert `model` to. `None` if it is not such a file.
pub(super) fn parse(mut model: &[u8]) -> Option<Tokenizer> {
    let (mut vocabulary, mut special, mut unknown) = (Vec::new(), Vec::new(), None);
    while !model.is_empty() {
        if let (PIECES, Field::Bytes(piece)) = next_field(&mut model)? {
            let (text, score, kind) = parse_piece(piece)?;
            if kind == UNKNOWN {
                unknown = Some(vocabulary.len());
            }
            if matches!(kind, UNKNOWN | CONTROL) || text.starts_with("<extra_id_") {
                special.push(AddedToken::from(text, true));
            }
            vocabulary.push((text.to_owned(), f64::from(score)));
        }
    }
    let mut tokenizer = Tokenizer::new(Unigram::from(vocabulary, Some(unknown?), false).ok()?);
    tokenizer.with_pre_tokenizer(Some(Metaspace::default()));
    tokenizer.add_special_tokens(special).ok()?;
    Some(tokenizer)
}

fn parse_piece(mut piece: &[u8]) -> Option<(&str, f32, u64)> {
    let (mut text, mut score, mut kind) = (None, 0.0, NORMAL);
    while !piece.is_empty() {
        match next_field(&mut piece)? {
            (TEXT, Field::Bytes(bytes)) => text = str::from_utf8(bytes).ok(),
            (SCORE, Field::Bytes(bytes)) => score = f32::from_le_bytes(bytes.try_into().ok()?),
            (KIND, Field::Integer(value)) => kind = value,
            _ => {}
        }
    }
    Some((text.filter(|_| score.is_finite())?, score, kind))
}

/// Takes one protobuf field, with its number, off the front of `bytes`.
fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let key = varint(bytes)?;
    let len = match key & 7 {
        0 => return Some((key >> 3, Field::Integer(varint(bytes)?))),
        1 => 8,
        2 => usize::try_from(varint(bytes)?).ok()?,
        5 => 4,
        _ => return None,
    };
    Some((key >> 3, Field::Bytes(bytes.split_off(..len)?)))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?.iter().rev();
    Some(digits.fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
