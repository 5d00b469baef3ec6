//! `--npu-precision`: its accuracy, its place in recipes, and a chip that has only FP16.

use std::{path::Path, process::Command};

use heterovdiff_reference::{bounds, metrics::relative_l2};
use serde_json::{Value, json};

use crate::npu::on_qemu;
use crate::support::*;

const NOTE: &str = "fails the integer known answer";

#[test]
fn each_precision_keeps_the_final_latent_within_its_bound() {
    for golden in Golden::all() {
        let precisions = [
            ("f16", bounds::LATENT_NPU),
            ("int16", bounds::LATENT_NPU),
            ("int8", bounds::LATENT_GPU),
        ];
        let [f16, int16, int8] = precisions.map(|(precision, bound)| {
            let mut generate = golden.generate();
            generate
                .flags("--schedule npu --npu-precision")
                .arg(precision);
            let folder = Folder::new();
            let report = folder.join("report.json");
            let [latent, _] = generate.flag("--report", &report).generates();
            // Attention takes integers from 64 tokens on, which the demo's test has too.
            let is_integer = precision == "int8" && golden.clip().tokens() >= 64;
            let counts = &json(&report)["score_blocks"];
            assert_eq!(counts["integer"].number() > 0.0, is_integer, "{counts}");
            let error = relative_l2(&latent, &golden.expected("step5.latent"));
            println!(
                "{}: {precision}: {:.2}%, {counts}",
                golden.folder.display(),
                100.0 * error
            );
            assert!(error < bound, "{precision}: {error}");
            latent
        });
        assert!(f16 != int16 && int16 != int8, "a precision changed no bit");
    }
}

fn speck(folder: &Path, flags: &str) -> Command {
    let mut command = Golden::small().generate_speck(folder, 1);
    command.flags("--json").flags(flags);
    command
}

/// The recipe's version, then the precisions of its blocks and of its decoder.
fn recorded(file: &Path) -> Value {
    let recipe = heterovdiff("inspect --json").arg(file).prints_json();
    json!([
        recipe["version"],
        recipe["npu_precision"],
        recipe["decoding"]["npu_precision"]
    ])
}

#[test]
fn a_recipe_has_the_precision_of_what_the_npu_did() {
    let folder = Folder::new();
    let [video, again] = ["v.safetensors", "again.safetensors"].map(|name| folder.join(name));
    for (flags, expected) in [
        (
            "--schedule npu --decode-on npu",
            json!([2, "int16", "int16"]),
        ),
        (
            "--schedule npu --npu-precision int8",
            json!([2, "int8", null]),
        ),
        (
            "--schedule fp32 --decode-on npu --npu-precision int8",
            json!([2, null, "int8"]),
        ),
        // These two are written as they were before there was a choice.
        (
            "--schedule npu --decode-on npu --npu-precision f16",
            json!([1, null, null]),
        ),
        (
            "--schedule fp32 --npu-precision int8",
            json!([1, null, null]),
        ),
    ] {
        speck(&folder, flags).flag("-o", &video).succeeds();
        assert_eq!(recorded(&video), expected, "{flags}");
        let mut remake = Golden::small().command("generate -q");
        let [_, notices] = remake
            .flag("--recipe", &video)
            .flag("-o", &again)
            .exits_with(&[0]);
        assert!(
            notices.is_empty() && read(&video) == read(&again),
            "{flags}: {notices}"
        );
        remake
            .flags("--npu-precision f16")
            .refuses(&["cannot be used with"]);
    }
}

#[test]
fn decode_records_its_own_precision_beside_the_latent_s() {
    let folder = Folder::new();
    speck(
        &folder,
        "--schedule npu --save-latent z.safetensors -o v.y4m",
    )
    .succeeds();
    let mut decode = Golden::small().command("decode --json --latent z.safetensors -o v.mp4");
    decode
        .current_dir(&folder)
        .flags("--decode-on npu --npu-precision f16");
    assert_eq!(decode.prints_json()["npu_precision"], "f16");
    assert_eq!(recorded(&folder.join("v.mp4")), json!([2, "int16", null]));
}

#[test]
fn resume_makes_a_video_again_only_if_the_precision_would_change_it() {
    let folder = Folder::new();
    for (output, schedule, precision, is_skipped) in [
        ("v.y4m", "npu", "f16", false),
        ("v.y4m", "npu", "f16", true),
        ("v.y4m", "npu", "int16", false),
        ("v.y4m", "fp32 --decode-on npu", "int16", false),
        ("v.y4m", "fp32 --decode-on npu", "f16", false),
        ("v.mp4", "npu", "int8", false),
        ("v.mp4", "npu", "int8", true),
        ("v.mp4", "npu", "int16", false),
        ("v.mp4", "fp32", "int8", false),
        ("v.mp4", "fp32", "f16", true),
    ] {
        let flags =
            format!("--resume -o {output} --schedule {schedule} --npu-precision {precision}");
        let report = speck(&folder, &flags).prints_json();
        assert_eq!(report["videos"][0]["skipped"], is_skipped, "{flags}");
        let used = (schedule != "fp32").then_some(precision);
        assert_eq!(report["npu_precision"], json!(used));
    }
}

#[test]
fn a_chip_that_fails_the_integer_known_answer_runs_in_fp16_with_one_note() {
    let folder = Folder::new();
    let on_chip = |command| on_qemu(command, "one-bias-set");
    let flags = "--schedule npu --width 16 --height 16 --steps 1";
    let generate = |more| {
        let mut command = Golden::small().command("generate --json --frames 1 --prompt a");
        command.current_dir(&folder).flags(flags).flags(more);
        command
    };
    let [report, notices] = on_chip(generate("-o found.safetensors")).exits_with(&[0]);
    assert_eq!(notices.matches(NOTE).count(), 1, "{notices}");
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["npu_precision"], "f16");
    assert_eq!(
        recorded(&folder.join("found.safetensors")),
        json!([1, null, null])
    );
    generate("-o f16.safetensors --npu-precision f16").succeeds();
    let video = |name| tensor(&folder.join(name), "video");
    assert!(video("found.safetensors") == video("f16.safetensors"));
    let resumed = on_chip(generate("-o found.safetensors --resume")).prints_json();
    assert_eq!(resumed["videos"][0]["skipped"], true);

    on_chip(heterovdiff("doctor")).prints(&[NOTE]);
    let selftest = |flags| on_chip(heterovdiff(&format!("selftest --gpu none {flags}")));
    // An emulator has no excuse, so that a fault of ours cannot hide behind the fall-back.
    selftest("--only integer").refuses(&[NOTE, "integer HMX instructions"]);
    let [_, notices] = selftest("--only integer,dequant --npu-precision f16").exits_with(&[0]);
    assert!(!notices.contains(NOTE));
}
