//! GGUF files.

use heterovdiff::wan::probe::WeightFile;

use super::writers::{Gguf, llama_name};
use super::{assert_not_parsed, assert_reads_as_upstream, embeddings, golden, plain_embeddings};
use crate::checkpoints::converted;
use crate::checkpoints::files::{load, renamed, single_expert, small_part};
use crate::checkpoints::names::original;
use crate::support::*;

#[test]
fn every_block_type_reads_as_llama_cpp_dequantises_it() {
    assert_reads_as_upstream("blocks.gguf", "blocks");
}

#[test]
fn a_vocabulary_with_a_character_map_gives_sentencepieces_tokens() {
    let whole = read(&golden("vocabulary.gguf"));
    let file = WeightFile::parse(whole.clone()).unwrap();
    for (prompt, tokens) in json(&golden("tokens.json")).as_object().unwrap() {
        let tokens = Vec::from_iter(tokens.items().iter().map(|id| id.number() as u32));
        assert_eq!(file.tokens(prompt).unwrap(), tokens, "{prompt:?}");
    }
    // The map is the last value, so this is in its trie.
    let mut wild = whole.clone();
    wild[whole.len() - 600..][..8].fill(0x7f);
    let error = WeightFile::parse(wild).unwrap().tokens("a").unwrap_err();
    assert_mentions(&error.to_string(), &["not a tokenizer"]);
}

#[test]
fn a_denoiser_and_a_vae_convert_as_their_dequantised_weights_do() {
    let folder = Folder::new();
    let places = ["diffusion_models/wan", "vae/wan"];
    let mut parts = [single_expert(), load(&small_part("vae"))].map(|part| original(&part, ""));
    for (place, part) in places.iter().zip(&mut parts) {
        folder.write(&format!("five/{place}.gguf"), Gguf::default().with(part));
        folder.save(&format!("plain/{place}.safetensors"), part);
        // As llama.cpp and stable-diffusion.cpp leave them.
        for tensor in part.values_mut() {
            tensor.shape = match tensor.shape[..] {
                [1, rows, columns] => vec![rows, columns],
                [outputs, inputs, t, h, w] => vec![outputs * inputs, t, h, w],
                _ => continue,
            };
        }
        folder.write(&format!("four/{place}.gguf"), Gguf::default().with(part));
    }
    let [plain, five, four] =
        ["plain", "five", "four"].map(|name| converted(&[&folder.join(name)]));
    assert!(five == plain && four == plain);
}

#[test]
fn an_encoder_brings_its_vocabulary_and_its_config() {
    let (folder, plain) = (Folder::new(), load(&small_part("text_encoder")));
    let mut encoder = renamed(&plain, |name| Some(llama_name(name)));
    folder.write("config.json", r#"{"d_model": 48, "num_layers": 24}"#);
    let mut encode = |eps| {
        let mut header = Gguf::encoder(std::iter::empty());
        header.float("t5encoder.attention.layer_norm_rms_epsilon", eps);
        embeddings(&folder.write("umt5.gguf", header.with(&mut encoder)))
    };
    let (found, with_other_eps) = (encode(1e-6), encode(0.1));
    let rounded = |name: &String| (name.clone(), encoder[&llama_name(name)].clone());
    assert_eq!(
        found,
        plain_embeddings(&plain.keys().map(rounded).collect())
    );
    assert_ne!(found, with_other_eps);
}

#[test]
fn a_type_that_is_not_read_is_named_and_a_short_file_is_refused() {
    let of_type = |kind| {
        let mut header = Gguf::default();
        header.list("weight", &[1, 32], kind, 32);
        [header.bytes(), vec![0; 32]].concat()
    };
    let file = WeightFile::parse(of_type(20)).unwrap();
    let error = file.rows("weight", 0..1).unwrap_err();
    assert_mentions(&error.to_string(), &["weight", "IQ4_NL", "K-quants"]);
    assert_not_parsed(of_type(250), &["not read", "250"]);
    let whole = read(&golden("blocks.gguf"));
    for len in [6, 100, whole.len() - 100] {
        assert_not_parsed(whole[..len].to_vec(), &["truncated"]);
    }
}
