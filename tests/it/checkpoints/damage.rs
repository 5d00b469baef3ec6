//! Damaged checkpoints, and outputs that cannot be written.

use serde_json::{Value, json};

use super::files::{WEIGHTS, single_expert, small_part};
use super::{assert_not_converted, assert_refused, command};
use crate::support::*;

#[test]
fn a_damaged_checkpoint_is_refused() {
    let checkpoint = Folder::checkpoint(&single_expert());
    let name = format!("transformer/{WEIGHTS}");
    let whole = read(&checkpoint.join(&name));
    let refused = |bytes: &[u8], reason: &str| {
        checkpoint.write(&name, bytes);
        assert_not_converted(&[&checkpoint], &[WEIGHTS, reason]);
    };
    for len in [3, 8, 100, whole.len() / 2, whole.len() - 1] {
        refused(&whole[..len], "truncated");
    }
    refused(&[&u64::MAX.to_le_bytes(), &whole[8..]].concat(), "absurd");

    let len = u64::from_le_bytes(*whole.first_chunk().unwrap());
    let (header, data) = whole[8..].split_at(len as usize);
    let edits = [
        ("shape", json!([1_u64 << 40, 1_u64 << 40])),
        ("shape", json!([-1, 128])),
        ("data_offsets", json!([0, u64::MAX])),
        ("data_offsets", json!([4096, 0])),
        ("dtype", json!("F31")),
    ];
    for (key, value) in edits {
        let mut header: Value = serde_json::from_slice(header).unwrap();
        header["proj_out.weight"][key] = value;
        let header = header.to_string();
        refused(
            &[
                &(header.len() as u64).to_le_bytes(),
                header.as_bytes(),
                data,
            ]
            .concat(),
            "header is invalid",
        );
    }
}

#[test]
fn a_missing_or_misplaced_shard_is_named() {
    let folder = Folder::new();
    let shard = |index| format!("diffusion_pytorch_model-0000{index}-of-00003.safetensors");
    for name in [1, 3].map(shard) {
        folder.write(&name, read(&small_part("transformer").join(&name)));
    }
    assert_not_converted(&[&folder], &[&shard(2), "No such file"]);
    folder.write(&shard(2), read(&folder.join(shard(1))));
    assert_not_converted(&[&folder], &["twice"]);
    folder.write(
        &format!("{WEIGHTS}.index.json"),
        json!({"weight_map": {"a": "../b.safetensors"}}).to_string(),
    );
    assert_not_converted(&[&folder], &["not a shard in its folder"]);
}

#[test]
fn a_full_disk_leaves_the_earlier_output_and_nothing_else() {
    let (folder, model) = (Folder::new(), Golden::small().checkpoint());
    let output = folder.write("output", "made earlier");
    let convert = command(&[&"convert", &model, &"-o", &output]);
    let encode = command(&[&"encode", &"--model", &model, &"--prompt=a", &"-o", &output]);
    for command in [convert, encode] {
        // A limit on the size of files makes a write fail part of the way, as a full disk does.
        limited("trap '' XFSZ; ulimit -f 64", &command).refuses(&["output", "too large"]);
        assert_eq!(read(&output), b"made earlier");
        assert_eq!(names(&folder).len(), 1);
    }
}

#[test]
fn an_output_that_cannot_be_used_is_refused() {
    let checkpoint = Folder::checkpoint(&single_expert());
    let file = checkpoint.join("transformer").join(WEIGHTS);
    for (output, reason) in [
        (file.clone(), "is the input"),
        (checkpoint.join("transformer"), "is not a file"),
        (file.join("model.hvd"), "cannot write"),
    ] {
        assert_refused(&command(&[&"convert", &file, &"-o", &output]), &[reason]);
    }
    let (model, input) = (&checkpoint, checkpoint.write("input", "a fox"));
    for mut command in [
        command(&[&"convert", &model, &"--lora"]),
        command(&[&"convert", &model, &"--vae"]),
        command(&[&"encode", &"--model", &model, &"--prompts"]),
        command(&[&"calibrate", &"--model", &model, &"--prompts"]),
    ] {
        assert_refused(command.arg(&input).flag("-o", &input), &["is the input"]);
    }
}
