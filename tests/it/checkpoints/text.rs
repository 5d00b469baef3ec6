//! Prompts files, configs and embeddings as people save them.

use std::ops::ControlFlow;

use heterovdiff::wan::{Embeddings, EmbeddingsFile, Model, clean_prompt, read_prompts};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::files::{Tensor, Tensors, load, small_part};
use super::{assert_not_converted, assert_refused, community_case, converted};
use crate::support::*;

const PROMPTS: [&str; 4] = [
    "A cat, \"Tom\"; #1",
    "一只猫，在雪地",
    "قطة 🦊 café",
    "../$(touch x) `y`",
];

/// `text` as editors on each system save it.
fn savings(text: &str) -> Vec<Vec<u8>> {
    let crlf = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{crlf}");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    vec![
        text.into(),
        text.replace('\n', "\r").into(),
        format!("\n \t\n{}\n\n", text.replace('\n', " \n\n")).into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(&crlf, u16::to_le_bytes),
        marked
            .chars()
            .flat_map(|c| u32::from(c).to_le_bytes())
            .collect(),
        crlf.into(),
        marked.into(),
    ]
}

#[test]
fn every_saving_of_a_prompts_file_gives_the_same_prompts() {
    let (folder, clean) = (Folder::new(), PROMPTS.join("\n"));
    let joined = PROMPTS
        .map(|prompt| format!("\u{feff}{prompt}\n\u{a0}\u{200b}\n"))
        .concat()
        + "\u{1a}";
    for bytes in savings(&clean).into_iter().chain([joined.into()]) {
        assert_eq!(
            read_prompts(folder.write("prompts.txt", &bytes)).unwrap(),
            PROMPTS,
            "{bytes:?}"
        );
    }
}

#[test]
fn every_saving_of_a_config_gives_the_same_artifact() {
    let checkpoint = Folder::checkpoint(&load(&small_part("transformer")));
    let expected = converted(&[&checkpoint]);
    let clean = String::from_utf8(read(&small_part("transformer/config.json"))).unwrap();
    let respelled = clean
        .replace("128", "128.0")
        .replace("224", "\"224\"")
        .replace("1e-06", "0.000001");
    for bytes in savings(&clean).into_iter().chain([respelled.into()]) {
        checkpoint.write("transformer/config.json", &bytes);
        let artifact = checkpoint.join("model.hvd");
        let model = Model::open(&checkpoint).unwrap();
        model
            .write_artifact(
                &artifact,
                &Default::default(),
                |_| ControlFlow::Continue(()),
            )
            .unwrap();
        assert!(read(&artifact) == expected, "{bytes:?}");
    }
}

#[test]
fn a_config_that_cannot_be_followed_names_its_key() {
    let checkpoint = Folder::checkpoint(&load(&small_part("transformer")));
    let cases: [(&str, Value, &str); 7] = [
        ("num_layers", json!(1e15), "num_layers"),
        ("num_layers", json!(100_000), "1 to 256 blocks"),
        ("num_layers", json!(3), "43 unknown tensors"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("ffn_dim", json!(16_000_000), "feed-forward"),
        ("patch_size", json!([1, 4, 4]), "patch_size"),
        ("in_channels", json!(36), "text-to-video"),
    ];
    for (key, value, reason) in cases {
        checkpoint.configure(|config| config[key] = value);
        assert_not_converted(&[&checkpoint], &[reason]);
    }
    checkpoint.write("transformer/config.json", "{\"num_layers\": 4,");
    assert_not_converted(&[&checkpoint], &["config.json", "not JSON"]);
}

#[test]
fn prompts_are_cleaned_as_diffusers_does() {
    for (prompt, cleaned) in community_case()["cleaned"].as_object().unwrap() {
        assert_eq!(clean_prompt(prompt), *cleaned, "{prompt:?}");
    }
}

#[test]
fn encode_takes_a_file_and_writes_only_its_output() {
    let (folder, golden) = (Folder::new(), Golden::small());
    let prompts = [&PROMPTS[..], &[&"fox ".repeat(600)]].concat().join("\n");
    folder.write("prompts.txt", &prompts);
    let mut encode = golden.command("encode --prompts prompts.txt -o out");
    encode
        .current_dir(&folder)
        .warns(&["prompt 5 loses its last 89"]);
    assert_eq!(names(&folder).len(), 2);

    assert_eq!(tensor(&folder.join("out"), "prompt_embeds").0, [5, 512, 48]);
    let saved = EmbeddingsFile::open(folder.join("out")).unwrap();
    let expected = golden
        .model()
        .encode(&prompts.lines().collect::<Vec<_>>())
        .unwrap();
    assert!(
        (0..saved.prompts())
            .map(|index| saved.read(index).unwrap())
            .eq(expected)
    );
    encode.succeeds();
}

#[test]
fn a_prompts_file_that_is_not_usable_is_refused() {
    let folder = Folder::new();
    let (long, many) = ("a".repeat(70_000), "a\n".repeat(100_001));
    let cases: [(&[u8], &[&str]); 5] = [
        (b"fox\ncaf\xe9\n", &["line 2", "UTF-8"]),
        (b"\xef\xbb\xbf \r\n\r\n", &["no prompt"]),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", &["not text"]),
        (long.as_bytes(), &["line 1", "65536"]),
        (many.as_bytes(), &["100000 prompts"]),
    ];
    for (bytes, words) in cases {
        folder.write("prompts.txt", bytes);
        let mut encode = Golden::small().command("encode --prompts prompts.txt -o out.safetensors");
        assert_refused(encode.current_dir(&folder), words);
    }
}

fn save_embeds(folder: &Folder, tensor: Tensor) -> std::path::PathBuf {
    let other = (
        "attention_mask".into(),
        Tensor::filled(&[3], 1.0).stored_as(Dtype::I64),
    );
    folder.save(
        "embeds.safetensors",
        &Tensors::from([("prompt_embeds".into(), tensor), other]),
    )
}

#[test]
fn embeddings_may_have_any_length_type_and_batch_axis() {
    let folder = Folder::new();
    for (used, rows) in [(1, 1), (7, 7), (7, 226), (7, 512), (512, 512)] {
        let mut values: Vec<f32> = (0..used * 48)
            .map(|i| (i % 13) as f32 / 8.0 - 1.75)
            .collect();
        let expected = Embeddings::new(48, values.clone()).unwrap();
        values.resize(rows * 48, 0.0);
        for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16] {
            for shape in [&[rows, 48][..], &[1, rows, 48]] {
                let file =
                    save_embeds(&folder, Tensor::new(shape, values.clone()).stored_as(dtype));
                assert_eq!(
                    EmbeddingsFile::open(file).unwrap().read(0).unwrap(),
                    expected
                );
            }
        }
    }
}

#[test]
fn embeddings_that_do_not_fit_are_refused() {
    let folder = Folder::new();
    let cases: [(Tensor, &[&str]); 5] = [
        (Tensor::filled(&[7, 512], 1.0), &["512 wide", "48"]),
        (Tensor::filled(&[513, 48], 1.0), &["1 to 512 rows"]),
        (Tensor::filled(&[0, 48], 1.0), &["1 to 512 rows"]),
        (
            Tensor::filled(&[7, 48], 1.0).stored_as(Dtype::I64),
            &["I64"],
        ),
        (
            Tensor::filled(&[7, 48], 1e9).stored_as(Dtype::F16),
            &["prompt_embeds", "not finite"],
        ),
    ];
    for (tensor, words) in cases {
        let mut generate = super::sampling::generate(&Golden::small().checkpoint(), &[]);
        generate.flag("--embeds", save_embeds(&folder, tensor));
        assert_refused(generate.flag("-o", folder.join("video.y4m")), words);
    }
}
