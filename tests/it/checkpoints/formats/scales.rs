//! FP8 and INT8 weights, and their scales.

use heterovdiff::wan::Model;
use safetensors::Dtype;

use super::{assert_not_parsed, assert_reads_as_upstream, embeddings, plain_embeddings};
use crate::checkpoints::block;
use crate::checkpoints::files::{Tensor, Tensors, load, single_expert, small_part};
use crate::checkpoints::names::sentencepiece;
use crate::support::*;

/// Makes each matrix of `tensors` FP8, with a scale called `key`, and leaves them the rounded values.
fn quantised(tensors: &mut Tensors, key: &str, scale: f32) -> Tensors {
    let mut stored = tensors.clone();
    for (name, tensor) in tensors.iter_mut().filter(|(_, t)| t.shape.len() == 2) {
        // E5M2 is the upper byte of FP16.
        let code = |&value: &f32| half::f16::from_f32(value / scale).to_bits() >> 8;
        let codes = Vec::from_iter(tensor.values.iter().map(code));
        let value = |&code: &u16| half::f16::from_bits(code << 8).to_f32() * scale;
        tensor.values = codes.iter().map(value).collect();
        let codes = Tensor::new(&tensor.shape, codes.into_iter().map(f32::from).collect());
        stored.insert(name.clone(), codes.stored_as(Dtype::F8_E5M2));
        let scale_name = name.strip_suffix("weight").unwrap().to_owned() + key;
        stored.insert(scale_name, Tensor::filled(&[], scale));
    }
    stored
}

#[test]
fn every_form_of_scale_is_multiplied_in() {
    assert_reads_as_upstream("scaled.safetensors", "scaled");
}

#[test]
fn a_scaled_encoder_gives_what_its_dequantised_weights_do() {
    let mut plain = load(&small_part("text_encoder"));
    let mut stored = quantised(&mut plain, "scale_weight", 0.003);
    stored.insert("spiece_model".into(), sentencepiece());
    let found = embeddings(&Folder::new().save("umt5.safetensors", &stored));
    assert_eq!(found, plain_embeddings(&plain));
}

#[test]
fn scales_may_be_in_another_shard_and_are_part_of_the_digest() {
    let (folder, mut plain) = (Folder::new(), single_expert());
    let stored = quantised(&mut plain, "weight_scale", 0.003).into_iter();
    let (mut scales, weights): (Tensors, _) =
        stored.partition(|(name, _)| name.ends_with("_scale"));
    let first = folder.save("fp8-1-of-2.safetensors", &weights);
    folder.save("fp8-2-of-2.safetensors", &scales);
    let model = Model::open(&first).unwrap();
    let expected = Model::open(folder.save("plain.safetensors", &plain)).unwrap();
    assert!(block(&model, 1) == block(&expected, 1));

    let digest = model.digest().unwrap();
    scales.values_mut().next().unwrap().values[0] *= 2.0;
    folder.save("fp8-2-of-2.safetensors", &scales);
    assert_ne!(Model::open(&first).unwrap().digest().unwrap(), digest);
}

#[test]
fn a_scale_that_is_not_applied_is_refused() {
    let weight = Tensor::filled(&[4, 4], 1.0).stored_as(Dtype::F8_E4M3);
    let refused = |others: &[(&str, Tensor)], declared: &str, words: &[&str]| {
        let tensors = others.iter().map(|(name, tensor)| (*name, tensor));
        let notes = [("_quantization_metadata".to_owned(), declared.to_owned())];
        let file =
            safetensors::serialize(tensors.chain([("q.weight", &weight)]), Some(notes.into()));
        assert_not_parsed(file.unwrap(), words);
    };
    let ones = |shape: &[usize]| Tensor::filled(shape, 1.0);
    for (name, scale) in [
        ("q.weight_scale", ones(&[1, 4])),
        ("q.weight_scale", ones(&[4, 2])),
        ("q.weight_scale", ones(&[4]).stored_as(Dtype::U8)),
        ("q.weight_scale_inv", ones(&[1])),
        ("q.weight_global_scale", ones(&[1])),
        ("q.weight_zero_point", ones(&[1])),
        ("q.weight._scale", ones(&[1])),
        ("q.pre_quant_scale", ones(&[4])),
        ("k.scale_weight", ones(&[1])),
    ] {
        refused(&[(name, scale)], "{}", &[name, "cannot be applied"]);
    }
    let both = ["q.scale_weight", "q.weight_scale"].map(|name| (name, ones(&[])));
    refused(&both, "{}", &["cannot be applied"]);
    for (settings, word) in [
        (r#"{"format": "nvfp4"}"#, "nvfp4"),
        (
            r#"{"format": "int8_tensorwise", "convrot": true}"#,
            "convrot",
        ),
    ] {
        refused(
            &[],
            &format!(r#"{{"layers": {{"q": {settings}}}}}"#),
            &[word],
        );
        let bytes = Tensor::new(&[settings.len()], settings.bytes().map(f32::from).collect());
        refused(
            &[("q.comfy_quant", bytes.stored_as(Dtype::U8))],
            "{}",
            &[word],
        );
    }
}
