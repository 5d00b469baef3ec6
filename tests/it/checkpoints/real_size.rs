//! Files of DCM-Wan2.1's sizes.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::FileExt;

use serde_json::json;

use super::files::{WEIGHTS, load, small_part};
use super::formats::writers::{F32, Gguf, llama_name};
use super::synthetic::{MICRO, REAL, Sizes};
use super::{assert_refused, command};
use crate::support::*;

#[test]
#[ignore = "writes 8 GB to the temporary folder"]
fn the_real_size_converts_within_1_gib() {
    let (checkpoint, tensors) = REAL.write();
    let weights = checkpoint.join("transformer").join(WEIGHTS);
    let bytes = weights.metadata().unwrap().len();
    assert_eq!((tensors, (bytes as f64 / 1e7).round()), (1317, 616.0));

    // This limit counts all private memory, whether it is touched or not.
    let artifact = checkpoint.join("model.hvd");
    let convert = command(&[&"convert", &checkpoint, &"-o", &artifact, &"--json"]);
    let report = limited("ulimit -d 1048576", &convert).prints_json();
    let mebibytes = |key: &str| report[key].number() / f64::from(1 << 20);
    println!(
        "blocks {:.1} MiB, file {:.1} MiB",
        mebibytes("all_block_bytes"),
        mebibytes("file_bytes")
    );
    assert!(mebibytes("all_block_bytes") <= 1430.0);

    // The slowest refusal there is: a fault in the last bytes that are verified.
    let last = report["sections"].items().last().unwrap();
    let file = OpenOptions::new().write(true).open(&artifact).unwrap();
    file.write_all_at(b"damage", last["offset"].as_u64().unwrap())
        .unwrap();
    assert_refused(
        &command(&[&"inspect", &artifact]),
        &["block.29", "checksum"],
    );

    OpenOptions::new()
        .write(true)
        .open(&weights)
        .unwrap()
        .set_len(bytes - 1)
        .unwrap();
    assert_refused(&convert, &["truncated"]);
}

/// The tensors of umT5-xxl's encoder, made by scaling those of `small`.
fn real_encoder_shapes() -> Vec<(String, &'static [usize])> {
    let mut shapes = Vec::new();
    for name in load(&small_part("text_encoder")).keys() {
        let shape: &[usize] = match name.rsplit('.').nth(1).unwrap() {
            "shared" => &[256_384, 4096],
            "layer_norm" | "final_layer_norm" => &[4096],
            "relative_attention_bias" => &[32, 64],
            "wi_0" | "wi_1" => &[10240, 4096],
            "wo" => &[4096, 10240],
            _ => &[4096, 4096],
        };
        let copies = match name.strip_prefix("encoder.block.") {
            Some(rest) => rest.strip_prefix("0.").map_or(Vec::new(), |rest| {
                (0..24)
                    .map(|layer| format!("encoder.block.{layer}.{rest}"))
                    .collect()
            }),
            None => vec![name.clone()],
        };
        shapes.extend(copies.into_iter().map(|name| (name, shape)));
    }
    shapes
}

/// Their header as F32, and their bytes.
fn real_encoder_header() -> (String, usize) {
    let (mut header, mut end) = (json!({}), 0);
    for (name, shape) in real_encoder_shapes() {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]});
    }
    (header.to_string(), end)
}

/// Scattered like real pieces, so that they share few prefixes.
fn piece(id: usize) -> String {
    format!("{:x}", (id as u32).wrapping_mul(0x9e37_79b1))
}

/// A model whose text is as wide as umT5-xxl's.
fn wide_model() -> Folder {
    let sizes = Sizes {
        text_dim: 4096,
        ..MICRO
    };
    sizes.write().0
}

#[test]
#[ignore = "reads a sparse file of 22.7 GB"]
fn the_real_text_encoder_streams_within_1_gib() {
    let model = wide_model();
    let (header, bytes) = real_encoder_header();
    assert_eq!(bytes, 4 * 5_680_910_336);
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let file = OpenOptions::new()
        .write(true)
        .open(model.write("text_encoder/model.safetensors", &start));
    file.unwrap().set_len((start.len() + bytes) as u64).unwrap();

    let mut tokenizer = json(&small_part("tokenizer/tokenizer.json"));
    let vocabulary = tokenizer["model"]["vocab"].as_array_mut().unwrap();
    vocabulary.extend((vocabulary.len()..256_300).map(|id| json!([piece(id), -20.0])));
    model.write("tokenizer/tokenizer.json", tokenizer.to_string());

    let output = model.join("prompt.safetensors");
    let mut encode = command(&[&"encode", &"--model", &model, &"-o", &output]);
    encode.arg("--prompt=A red fox.");
    limited("ulimit -d 1048576", &encode).succeeds();
    assert_eq!(tensor(&output, "prompt_embeds").0, [1, 512, 4096]);
}

#[test]
#[ignore = "writes 3.6 GB to the temporary folder"]
fn the_real_gguf_text_encoder_streams_within_1_gib() {
    // A type's number, its block's bytes, and where that has FP16 scales. Each has 256 values.
    const Q4_K: (u32, usize, &[usize]) = (12, 144, &[0, 2]);
    const Q6_K: (u32, usize, &[usize]) = (14, 210, &[208]);
    let (model, mut header) = (wide_model(), Gguf::encoder((512..256_300).map(piece)));
    let mut contents = Vec::new();
    for (name, shape) in real_encoder_shapes() {
        let (name, count) = (llama_name(&name), shape.iter().product::<usize>());
        let (kind, unit, copies) = if count <= 4096 {
            (F32, 1_f32.to_le_bytes().to_vec(), count)
        } else {
            // Roughly the mixture of Q4_K_M.
            let is_fine = name.contains("embd") || name.contains("down");
            let (kind, bytes, scales) = if is_fine { Q6_K } else { Q4_K };
            let byte = |index: usize| ((index as u32).pow(2).wrapping_mul(0x9e37_79b1) >> 24) as u8;
            let mut unit = Vec::from_iter((0..256 * bytes).map(byte));
            for block in unit.chunks_mut(bytes) {
                for &at in scales {
                    block[at..][..2].copy_from_slice(&half::f16::from_f32(1e-4).to_le_bytes());
                }
            }
            (kind, unit, count / (256 * 256))
        };
        header.list(&name, shape, kind, unit.len() * copies);
        contents.push((unit, copies));
    }
    let encoder = model.write("umt5.gguf", header.bytes());
    let mut file = OpenOptions::new().append(true).open(&encoder).unwrap();
    for (unit, copies) in contents {
        file.write_all(&unit.repeat(copies)).unwrap();
    }

    let output = model.join("prompt.safetensors");
    let mut encode = command(&[&"encode", &"--model", &model, &"-o", &output]);
    encode
        .flag("--text-encoder", &encoder)
        .arg("--prompt=A red fox.");
    let (_, peak) = with_peak_bytes(&limited("ulimit -d 1048576", &encode));
    let bytes = encoder.metadata().unwrap().len();
    println!("file {} MiB, peak {} MiB", bytes >> 20, peak >> 20);
    let (shape, values) = tensor(&output, "prompt_embeds");
    assert_eq!(shape, [1, 512, 4096]);
    assert!(peak <= 1 << 30 && values.iter().any(|&value| value != 0.0));
}
