//! Each output carries its recipe, from which it can be made again.

use std::{fs, path::Path, process::Command};

use heterovdiff_video::{Spec, VideoWriter};
use serde_json::{Value, json};

use crate::support::*;

const PROMPT: &str = "a \"red\" 狐 <b>\\n 🦊\n\u{1b}[2J";

fn inspect(path: &Path) -> Command {
    let mut command = heterovdiff("inspect");
    command.arg(path);
    command
}

fn recipe(path: &Path) -> Value {
    inspect(path).arg("--json").prints_json()
}

fn in_folder(folder: &Path, line: &str) -> Command {
    let mut command = heterovdiff(line);
    command.current_dir(folder);
    command
}

fn remake(folder: &Path, line: &str) -> Command {
    let mut command = in_folder(folder, &format!("generate -q --recipe {line}"));
    command.flag("--model", Golden::small().checkpoint());
    command
}

/// Demands the same file, and no doubt about it.
#[track_caller]
fn makes_the_same(command: &mut Command, folder: &Path, [original, again]: [&str; 2]) {
    let [_, notices] = command.flag("-o", again).exits_with(&[0]);
    assert_eq!(notices, "");
    assert!(read(&folder.join(original)) == read(&folder.join(again)));
}

#[test]
fn every_format_carries_the_recipe_and_gives_the_same_bits_again() {
    let folder = Folder::new();
    for (output, file, flags) in [
        ("v.mp4", "v.mp4", "--cut 3 --fps 8"),
        ("v/", "v/frame-00000.png", "--schedule fp32"),
        (
            "v.safetensors",
            "v.safetensors",
            "--schedule npu --decode-on npu",
        ),
    ] {
        let mut generate = Golden::small().generate_speck(&folder, 0);
        generate.args(["--prompt", PROMPT, "--negative-prompt", "the", "-o", output]);
        generate.flags("--guidance 1.7 --shift 2.3 --seed 18446744073709551615");
        generate.flags(flags).succeeds();
        let told = recipe(&folder.join(output));
        assert_eq!(told, recipe(&folder.join(file)));
        let keys = ["prompt", "negative_prompt", "seed", "frames", "width"];
        assert_eq!(
            json!(keys.map(|key| &told[key])),
            json!([PROMPT, "the", u64::MAX, 1, 32])
        );

        let mut again = remake(&folder, file);
        let [_, notices] = again.flag("-o", format!("again-{output}")).exits_with(&[0]);
        assert_eq!(notices, "");
        assert!(read(&folder.join(file)) == read(&folder.join(format!("again-{file}"))));
    }
    let printed = inspect(&folder.join("v.mp4")).succeeds();
    assert_mentions(
        &printed,
        &["\"red\" 狐", "3 of ", "GPU", "instruction model", "1.7"],
    );
    assert!(!printed.contains('\u{1b}'), "{printed:?}");
}

#[test]
fn a_video_of_a_stream_at_a_measured_cut_is_made_again() {
    let folder = Folder::new();
    let mut generate = Golden::small().generate_speck(&folder, 3);
    generate.flags("--seed-step 5 -o v.mp4 --save-latent z.safetensors");
    generate.flag("--preview", taehv()).succeeds();
    makes_the_same(
        &mut remake(&folder, "v-0003.mp4"),
        &folder,
        ["v-0003.mp4", "a.mp4"],
    );
    let mut from_latent = remake(&folder, "z-0002.safetensors");
    makes_the_same(&mut from_latent, &folder, ["v-0002.mp4", "a.mp4"]);

    let preview = "v-0001.preview.mp4";
    remake(&folder, preview)
        .flags("-o a.mp4")
        .refuses(&["another decoder"]);
    makes_the_same(
        remake(&folder, preview).flag("--taehv", taehv()),
        &folder,
        [preview, "a.mp4"],
    );

    let mut decode = Golden::small().command("decode -q --latent z-0002.safetensors");
    makes_the_same(
        decode.current_dir(&folder),
        &folder,
        ["v-0002.mp4", "a.mp4"],
    );
    let mut elsewhere = remake(&folder, "v-0001.mp4 --schedule fp32 -o a.mp4");
    elsewhere.warns(&["other engines"]);
}

#[test]
fn the_recipe_has_the_gpu_processs_flags_and_no_thread_count() {
    let folder = Folder::new();
    let mut owner = Golden::small().generate_speck(&folder, 1);
    let owner = Running::start(owner.flags("--cut 3 --gpu-socket s -o v.mp4"));
    in_folder(&folder, "gpu-process --socket s --float-blocks 1,0").succeeds();
    assert_eq!(owner.wait().0, Some(0));
    let told = recipe(&folder.join("v.mp4"));
    assert_eq!(told["float_blocks"], json!([0, 1]));
    assert!(!told["engines"].to_string().contains(" threads"), "{told}");
    makes_the_same(&mut remake(&folder, "v.mp4"), &folder, ["v.mp4", "a.mp4"]);
}

#[test]
fn encode_keeps_the_text_for_as_long_as_the_embeddings_are_its_own() {
    let (folder, golden) = (Folder::new(), Golden::small());
    let mut encode = golden.command("encode --prompt a --prompt the --negative-prompt on");
    encode
        .current_dir(&folder)
        .flags("-o e.safetensors")
        .succeeds();
    inspect(&folder.join("e.safetensors")).prints(&["prompt 2         the"]);
    let generate = || {
        let mut command = golden.generate_speck(&folder, 0);
        command.flags("--schedule fp32 --guidance 2 --embeds e.safetensors -o v.mp4");
        command
    };
    generate().succeeds();
    let told = recipe(&folder.join("v-0002.mp4"));
    assert_eq!([&told["prompt"], &told["negative_prompt"]], ["the", "on"]);
    for line in ["v-0002.mp4", "v-0002.mp4 --embeds e.safetensors"] {
        makes_the_same(&mut remake(&folder, line), &folder, ["v-0002.mp4", "a.mp4"]);
    }

    // The first value of the first prompt.
    let mut edited = read(&folder.join("e.safetensors"));
    let header = u64::from_le_bytes(edited[..8].try_into().unwrap());
    edited[8 + header as usize] ^= 1;
    folder.write("e.safetensors", edited);
    generate().succeeds();
    assert!(recipe(&folder.join("v-0001.mp4"))["prompt"]["embeddings"].is_string());
    remake(&folder, "v-0001.mp4 -o a.mp4").refuses(&["--embeds"]);
    let mut again = remake(&folder, "v-0001.mp4 --embeds e.safetensors");
    makes_the_same(&mut again, &folder, ["v-0001.mp4", "a.mp4"]);
}

#[test]
fn loras_are_named_and_another_model_is_refused() {
    let (folder, golden) = (Folder::new(), Golden::small());
    let dim = golden.model().layout().shape().dim();
    let values = Vec::from_iter((0..dim).map(|n| (n % 7) as f32 / 50.0));
    let factor = |shape: [usize; 2]| {
        let bytes = bytemuck::cast_slice(&values);
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape.into(), bytes).unwrap()
    };
    let factors = [
        ("blocks.0.attn1.to_v.lora_A.weight", factor([1, dim])),
        ("blocks.0.attn1.to_v.lora_B.weight", factor([dim, 1])),
    ];
    let lora = safetensors::serialize(factors, None).unwrap();
    folder.write("private/ink.safetensors", &lora);
    let mut generate = golden.generate_speck(&folder, 1);
    generate
        .flags("--schedule fp32 --lora private/ink.safetensors:0.7 -o v.mp4")
        .succeeds();
    let printed = inspect(&folder.join("v.mp4")).succeeds();
    assert!(printed.contains("ink.safetensors at 0.7") && !printed.contains("private"));

    remake(&folder, "v.mp4 -o a.mp4").refuses(&["ink.safetensors", "--lora PATH:0.7"]);
    remake(&folder, "v.mp4 -o a.mp4 --lora private/ink.safetensors").refuses(&["LoRAs"]);
    folder.write("ink.safetensors", &lora);
    makes_the_same(&mut remake(&folder, "v.mp4"), &folder, ["v.mp4", "a.mp4"]);
    remake(&folder, "v.mp4 -o v.mp4").refuses(&["an input"]);
    remake(&folder, "v.mp4 -o a.mp4 --seed 2").refuses(&["cannot be used with"]);

    let mut convert = in_folder(&folder, "convert --lora ink.safetensors:0.7 -o m.hvd");
    convert.arg(golden.checkpoint()).succeeds();
    let on_artifact = |line: &str| {
        let mut command = in_folder(&folder, &format!("generate -q --model m.hvd {line}"));
        command.flag("--text-encoder", golden.checkpoint());
        command
    };
    on_artifact("--recipe v.mp4 -o a.mp4").refuses(&["another model"]);
    on_artifact("--prompt a --frames 1 --width 16 --height 16 --schedule fp32 -o m.mp4").succeeds();
    inspect(&folder.join("m.mp4")).prints(&["an artifact", "ink.safetensors at 0.7"]);
    fs::remove_file(folder.join("ink.safetensors")).unwrap();
    makes_the_same(
        &mut on_artifact("--recipe m.mp4"),
        &folder,
        ["m.mp4", "a.mp4"],
    );
}

#[test]
fn a_flag_keeps_the_prompt_out_of_every_file() {
    let (folder, golden) = (Folder::new(), Golden::small());
    let private = |command: &mut Command| {
        command
            .current_dir(&folder)
            .flags("--prompt confidential --no-recipe")
            .succeeds()
    };
    private(&mut golden.command("encode -o e.safetensors"));
    let mut generate = golden.generate_speck(&folder, 0);
    generate.flags("--schedule fp32 -o v.mp4 --save-latent z.safetensors");
    private(generate.flag("--preview", taehv()));
    assert_eq!(names(&folder).len(), 4);
    for name in names(&folder) {
        let bytes = read(&folder.join(&name));
        assert!(
            !String::from_utf8_lossy(&bytes).contains("confidential"),
            "{name}"
        );
    }
    inspect(&folder.join("v.mp4")).refuses(&["has no recipe"]);
    remake(&folder, "v.mp4 -o a.mp4").refuses(&["has no recipe"]);
}

/// Users' videos hold recipes and stamps like these, so the digests must never change.
#[test]
fn a_recipe_of_a_known_version_is_followed_and_others_are_refused() {
    let folder = Folder::new();
    let stored = json(&in_repository("tests/golden/recipe-1.json"));
    let carry = |text: String| {
        let spec = Spec {
            width: 16,
            height: 16,
            frames: 1,
            fps: 16,
        };
        let mut video = VideoWriter::with_recipe(&folder.join("v.mp4"), spec, &text).unwrap();
        video.push(&[0.0; 3 * 16 * 16]).unwrap();
        video.finish().unwrap();
        remake(&folder, "v.mp4 -o a.y4m")
    };
    carry(stored.to_string()).succeeds();
    assert_eq!(
        recipe(&folder.join("a.y4m")),
        json!({ "stamp": "3a548ac20174-fp32-cpu" })
    );
    assert_eq!(probe(&folder.join("a.y4m"), "width,nb_read_frames"), "32,1");

    let mut second = stored.clone();
    second["version"] = json!(2);
    second["engines"] = json!({ "npu": "" });
    second["npu_precision"] = json!("int8");
    second["decoding"]["engine"] = json!("npu");
    second["decoding"]["npu_precision"] = json!("int8");
    carry(second.to_string()).succeeds();
    assert_eq!(
        recipe(&folder.join("a.y4m")),
        json!({ "stamp": "1d5bdd01d5e9-0-npu" })
    );

    let mut newer = stored.clone();
    newer["version"] = json!(5);
    carry(newer.to_string());
    let mut resume = Golden::small().generate_speck(&folder, 1);
    resume
        .flags("--schedule fp32 --resume -o v.mp4")
        .refuses(&["a newer heterovdiff"]);

    for (key, value, words) in [
        ("version", json!(5), "a newer heterovdiff"),
        ("npu_precision", json!("int4"), "damaged"),
        ("width", json!("wide"), "damaged"),
        ("width", json!(17), "16"),
        ("generator", json!("another program"), "has no recipe"),
        (
            "loras",
            json!([{ "name": "../v.mp4", "strength": 1, "digest": "0" }]),
            "this folder",
        ),
    ] {
        let mut changed = stored.clone();
        changed[key] = value;
        carry(changed.to_string()).refuses(&[words]);
    }
}
