//! The naming schemes and folder layouts that Wan2.1 is published in.

use std::ffi::OsStr;

use safetensors::Dtype;
use serde_json::json;

use super::files::{Tensor, Tensors, WEIGHTS, load, renamed, single_expert, small_part};
use super::{assert_not_converted, assert_refused, command, community_case, converted};
use crate::support::*;

/// Drops what has no original name, which is the VAE's encoder.
pub fn original(tensors: &Tensors, prefix: &str) -> Tensors {
    let names = &community_case()["original_names"];
    renamed(tensors, |name| {
        if let Some(whole) = names[name].as_str() {
            return Some(format!("{prefix}{whole}"));
        }
        let (layer, ending) = name.rsplit_once('.')?;
        Some(format!("{prefix}{}.{ending}", names[layer].as_str()?))
    })
}

pub fn original_encoder() -> Tensors {
    let changes = [
        ("shared", "token_embedding"),
        ("encoder.final_layer_norm", "norm"),
        ("encoder.block", "blocks"),
        ("layer.0.layer_norm", "norm1"),
        ("layer.1.layer_norm", "norm2"),
        (
            "layer.0.SelfAttention.relative_attention_bias",
            "pos_embedding.embedding",
        ),
        ("layer.0.SelfAttention", "attn"),
        ("layer.1.DenseReluDense.wi_0", "ffn.gate.0"),
        ("layer.1.DenseReluDense.wi_1", "ffn.fc1"),
        ("layer.1.DenseReluDense.wo", "ffn.fc2"),
    ];
    let rename = |name: &str| {
        changes
            .iter()
            .fold(name.to_owned(), |name, (from, to)| name.replace(from, to))
    };
    renamed(&load(&small_part("text_encoder")), |name| {
        Some(rename(name))
    })
}

/// The vocabulary of `small` as a SentencePiece model, as ComfyUI stores it.
pub fn sentencepiece() -> Tensor {
    let tokenizer = json(&small_part("tokenizer/tokenizer.json"));
    let mut model = Vec::new();
    for (id, entry) in tokenizer["model"]["vocab"].items().iter().enumerate() {
        let (text, score) = (entry[0].text(), entry[1].number() as f32);
        let kind = [3, 3, 3, 2].get(id).unwrap_or(&1);
        let piece = [
            &[0x0a, text.len() as u8],
            text.as_bytes(),
            &[0x15],
            &score.to_le_bytes(),
            &[0x18, *kind],
        ]
        .concat();
        model.extend(
            [0x0a, piece.len() as u8]
                .into_iter()
                .chain(piece)
                .map(f32::from),
        );
    }
    Tensor::new(&[model.len()], model).stored_as(Dtype::U8)
}

#[test]
fn every_naming_scheme_converts_to_the_same_bytes() {
    let (denoiser, vae) = (single_expert(), load(&small_part("vae")));
    let expected = converted(&[&Folder::checkpoint(&denoiser)]);
    let check = |what, args: &[&dyn AsRef<OsStr>]| assert!(converted(args) == expected, "{what}");

    let release = Folder::new();
    release.save(WEIGHTS, &original(&denoiser, ""));
    let vae_file = release.save("Wan2.1_VAE.safetensors", &original(&vae, ""));
    let config = json!({"dim": 128, "ffn_dim": 224, "num_heads": 1, "num_layers": 4, "in_dim": 16, "model_type": "t2v"});
    release.write("config.json", config.to_string());
    check("the original release", &[&release]);

    let comfy = Folder::new();
    let mut prefixed = original(&denoiser, "model.diffusion_model.");
    prefixed
        .values_mut()
        .for_each(|tensor| tensor.dtype = Dtype::BF16);
    let file = comfy.save(
        "split_files/diffusion_models/wan2.1_t2v_bf16.safetensors",
        &prefixed,
    );
    comfy.write("split_files/vae/wan_2.1_vae.safetensors", read(&vae_file));
    check("ComfyUI's folders", &[&comfy]);
    check("single files", &[&file, &"--vae", &vae_file]);
    assert_not_converted(&[&file], &["no VAE", "--vae"]);

    prefixed.extend(original(&vae, "vae."));
    check("a bundle", &[&comfy.save("bundle.safetensors", &prefixed)]);
}

#[test]
fn shards_and_types_do_not_change_the_artifact() {
    let expected = converted(&[&Golden::small().checkpoint()]);
    let check = |what, args: &[&dyn AsRef<OsStr>]| assert!(converted(args) == expected, "{what}");
    let mut denoiser = load(&small_part("transformer"));
    check("one F32 file", &[&Folder::checkpoint(&denoiser)]);
    let shard = small_part("transformer/diffusion_pytorch_model-00002-of-00003.safetensors");
    check("named by a shard", &[&shard, &"--vae", &small_part("vae")]);

    for tensor in denoiser.values_mut() {
        tensor
            .values
            .iter_mut()
            .for_each(|value| *value = half::f16::from_f32(*value).to_f32());
    }
    let rounded = converted(&[&Folder::checkpoint(&denoiser)]);
    denoiser
        .values_mut()
        .for_each(|tensor| tensor.dtype = Dtype::F16);
    assert!(
        converted(&[&Folder::checkpoint(&denoiser)]) == rounded,
        "F16"
    );
}

#[test]
fn a_text_encoder_may_be_kept_elsewhere_under_any_names() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let artifact = folder.write("model.hvd", converted(&[&golden.checkpoint()]));
    let output = folder.join("prompt.safetensors");
    let encode = |args: &[&dyn AsRef<OsStr>]| {
        let mut encode = command(&[&"encode", &"--model", &artifact, &"-o", &output]);
        encode.args(["--prompt", golden.prompt()]).args(args);
        encode
    };
    let release = folder.save("release/t5.safetensors", &original_encoder());
    let mut comfy = load(&small_part("text_encoder"));
    comfy.insert("spiece_model".into(), sentencepiece());
    let choices: [&[&dyn AsRef<OsStr>]; 4] = [
        &[&"--text-encoder", &golden.checkpoint()],
        &[&"--text-encoder", &small_part("text_encoder")],
        &[
            &"--text-encoder",
            &release,
            &"--tokenizer",
            &small_part("tokenizer"),
        ],
        &[
            &"--text-encoder",
            &folder.save("comfy/umt5.safetensors", &comfy),
        ],
    ];
    for args in choices {
        encode(args).succeeds();
        let embeds = tensor(&output, "prompt_embeds").1;
        assert_close("prompt_embeds", &embeds, &golden.expected("prompt_embeds"));
        std::fs::remove_file(&output).unwrap();
    }
    assert_refused(&encode(&[]), &["no text encoder", "--text-encoder"]);
    assert_refused(&encode(&[&"--text-encoder", &release]), &["--tokenizer"]);
}

#[test]
fn a_model_that_does_not_fit_gives_one_short_error() {
    let refused = |edit: &dyn Fn(&mut Tensors), words: &[&str]| {
        let mut denoiser = single_expert();
        edit(&mut denoiser);
        assert_not_converted(&[&Folder::checkpoint(&denoiser)], words);
    };
    let with = |name: &str, shape: &[usize], value, words: &[&str]| {
        let tensor = Tensor::filled(shape, value);
        refused(&|all| drop(all.insert(name.into(), tensor.clone())), words);
    };
    let key = "blocks.2.attn1.to_k.weight";
    refused(&|all| drop(all.remove(key)), &["1 missing tensor", key]);
    refused(
        &|all| all.retain(|name, _| !name.starts_with("blocks.3")),
        &["27 missing tensors"],
    );
    with(
        &format!("{key}_scale"),
        &[1],
        1.0,
        &[key, "cannot be applied", "quantised"],
    );
    with(key, &[128, 64], 1.0, &[key, "[128, 64]", "[128, 128]"]);
    with(key, &[128, 128], f32::NAN, &[key, "not finite"]);
    with("img_emb.proj.0.weight", &[4], 1.0, &["image-to-video"]);
    with("vace_patch_embedding.weight", &[4], 1.0, &["VACE"]);

    let folder = Folder::new();
    let mut encoder = load(&small_part("text_encoder"));
    encoder.insert("shared.weight".into(), Tensor::filled(&[512, 512], 1.0));
    let encoder = folder.save("umt5-small.safetensors", &encoder);
    let mut encode = Golden::small().command("encode --prompt=a");
    encode
        .flag("--text-encoder", encoder)
        .flag("-o", folder.join("out.safetensors"));
    assert_refused(&encode, &["512 wide", "needs 48"]);
}

#[test]
fn another_part_given_as_the_model_is_named() {
    assert_not_converted(&[&small_part("vae")], &["--vae"]);
    assert_not_converted(&[&small_part("text_encoder")], &["--text-encoder"]);
    assert_not_converted(&[&super::community("lora.safetensors")], &["--lora"]);
    assert_not_converted(&[&Folder::new()], &["no .safetensors file"]);
}

#[test]
fn files_that_are_not_read_are_refused_with_the_way_out() {
    let cases: [(&str, &[u8], &[&str]); 7] = [
        (
            "model.pth",
            b"PK\x03\x04\0\0\x08\x08archive/data.pkl",
            &["truncated"],
        ),
        (
            "model.ckpt",
            b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
            &["pickle", "torch.save", "safetensors"],
        ),
        (
            "model.gguf",
            b"GGUF\x03\0\0\0\0\0\0\0",
            &["GGUF", "truncated"],
        ),
        ("renamed.safetensors", b"GGUF\x03\0\0\0\0\0\0\0", &["GGUF"]),
        (
            WEIGHTS,
            b"version https://git-lfs.github.com/spec/v1\n",
            &["git lfs pull"],
        ),
        (WEIGHTS, b"\n<!DOCTYPE html><html>", &["web page"]),
        (WEIGHTS, b"", &["empty"]),
    ];
    for (name, bytes, words) in cases {
        let folder = Folder::new();
        assert_not_converted(&[&folder.write(name, bytes)], &[words, &[name]].concat());
        assert_not_converted(&[&folder], words);
    }
    let mut denoiser = single_expert();
    denoiser.get_mut("blocks.1.ffn.net.2.weight").unwrap().dtype = Dtype::I8;
    assert_not_converted(&[&Folder::checkpoint(&denoiser)], &["I8", "BF16"]);
}
