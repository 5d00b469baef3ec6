//! `compare` and `calibrate`.

use std::path::Path;
use std::process::Command;

use heterovdiff::wan::Model;
use heterovdiff_reference::{bounds, metrics};
use serde_json::Value;

use super::{PROMPT, SEED, on_checkpoint};
use crate::checkpoints::static_scales;
use crate::support::*;

const LEAST_NPU_DB: f64 = 35.0;
const LEAST_GPU_DB: f64 = 30.0;

/// `subcommand` on the golden set `small`, at a size that is quick.
fn on_small(subcommand: &str, folder: &Path) -> Command {
    let mut command = Golden::small().command(subcommand);
    command
        .flags("--frames=5 --width=32 --height=16")
        .current_dir(folder);
    command
}

#[test]
fn each_path_keeps_the_trained_picture() {
    let folder = Folder::new();
    let mut compare = on_checkpoint("compare");
    let report = compare
        .args(["--prompt", PROMPT, SEED, "--json"])
        .current_dir(&folder)
        .prints_json();
    for (path, least) in [
        ("npu", LEAST_NPU_DB),
        ("gpu", LEAST_GPU_DB),
        ("cut", LEAST_GPU_DB),
    ] {
        let scores = &report["paths"][path];
        assert!(scores["psnr"].number() >= least, "{path}: {scores}");
        assert!((0.9..1.0).contains(&scores["ssim"].number()));
    }
    assert_eq!(report["cut"], 5);
    assert_eq!(report["block_errors"].items().len(), 18);
    for execution in 0..18 {
        for (engine, most) in [
            ("npu", bounds::BLOCK_UPDATE_NPU),
            ("gpu", bounds::BLOCK_UPDATE_GPU),
        ] {
            let error = report["block_errors"][execution][engine].number();
            assert!(
                0.0 < error && error <= most,
                "{execution} on the {engine}: {error}"
            );
        }
    }
    let size = &read(&folder.join("compare.png"))[16..24];
    assert_eq!(
        size,
        [5 * 128_u32, 4 * 128].map(u32::to_be_bytes).as_flattened()
    );
}

/// The target is for the mean of the evidence page's 24 videos, since single ones fall below it.
#[test]
fn int8_keeps_the_trained_picture() {
    let folder = Folder::new();
    let mut compare = on_checkpoint("compare --json --gpu none --npu-precision int8");
    let prompts = [
        "a red ball moving left",
        "a green triangle moving up",
        "a blue square moving right",
        "a yellow ball moving down",
        "an orange triangle moving right",
        "a purple square moving left",
    ];
    let prompts = folder.write("prompts.txt", prompts.join("\n"));
    compare
        .flag("--prompts", prompts)
        .args(["--samples=4", SEED]);
    let report = compare.current_dir(&folder).prints_json();
    assert_eq!(report["npu_precision"], "int8");
    let scores = &report["paths"]["npu"];
    assert!(scores["psnr"].number() >= LEAST_NPU_DB, "{scores}");
    for execution in report["block_errors"].items() {
        assert!(execution["npu"].number() <= bounds::BLOCK_UPDATE_GPU);
    }
    // Self-attention, which makes half of the score blocks, took integers. The prompt is too short.
    let mut generate = on_checkpoint("generate --json --schedule npu --npu-precision int8");
    generate
        .args(["--prompt", PROMPT])
        .flags("--sigmas 1 -o v.y4m");
    let counts = &generate.current_dir(&folder).prints_json()["score_blocks"];
    assert_eq!([&counts["integer"], &counts["made"]], [60, 120]);
}

#[test]
fn compare_reports_the_videos_that_generate_makes() {
    let folder = Folder::new();
    let flags = [
        "--prompt=a cat",
        "--steps=2",
        "--guidance=3",
        "--negative-prompt=rain",
    ];
    let mut compare = on_small("compare", &folder);
    let report = compare
        .args(flags)
        .flags("--samples=2 --vbench=scored --json")
        .prints_json();
    let [fp32, npu] = ["fp32", "npu"].map(|schedule| {
        let mut generate = on_small("generate", &folder);
        generate.args(flags).flag("--schedule", schedule);
        let [_, video] = generate.arg("--seed=1").generates();
        video
    });
    let reported = report["videos"][1]["paths"]["npu"]["psnr"].number();
    assert!((reported - metrics::psnr(&npu, &fp32)).abs() < 0.01);
    for path in ["fp32", "npu", "gpu", "cut"] {
        for sample in 0..2 {
            let video = folder.join(format!("scored/{path}/a cat-{sample}.mp4"));
            assert!(video.is_file());
        }
    }
}

#[test]
fn a_prompt_that_is_not_a_file_name_is_refused_for_vbench() {
    let folder = Folder::new();
    for prompt in ["../up", "two\nlines", &"a".repeat(250)] {
        let mut compare = on_small("compare", &folder);
        compare
            .args(["--vbench=scored", "--prompt=fine", "--prompt", prompt])
            .refuses(&["prompt 2", "file name"]);
    }
    assert_eq!(names(&folder).len(), 0);
}

#[test]
fn calibrated_scales_are_stored_and_can_be_selected() {
    let folder = Folder::new();
    let run = |subcommand, flags: &[&str]| {
        on_small(subcommand, &folder)
            .args(["--prompt=a cat", "--json"])
            .args(flags)
            .prints_json()
    };
    let scales =
        |report: Value| serde_json::from_value::<Vec<[f32; 10]>>(report["scales"].clone()).unwrap();
    let [first, second] =
        ["--seed=0", "--seed=1"].map(|seed| scales(run("calibrate", &[seed, "-o=model.hvd"])));
    let both = scales(run("calibrate", &["--samples=2", "-o=model.hvd"]));
    let larger = first
        .as_flattened()
        .iter()
        .zip(second.as_flattened())
        .map(|(a, b)| a.max(*b));
    assert!(first != second && larger.eq(both.as_flattened().iter().copied()));

    let model = Model::open(folder.join("model.hvd")).unwrap();
    assert_eq!(static_scales(&model, 3), both[3]);
    // Cross-attention's keys read the projected prompt, whose largest value can be had directly.
    let prompt = encoded(&Golden::small().model(), "a cat");
    let contexts = model
        .experts()
        .iter()
        .flat_map(|&expert| model.context(expert, &prompt).unwrap().rows);
    assert_eq!(
        both[3][5],
        contexts.map(f32::abs).fold(0.0, f32::max) / 127.0
    );

    let error = |flags| run("compare", flags)["paths"]["gpu"]["latent"].number();
    let per_token = error(&[]);
    let fixed = error(&["--artifact=model.hvd", "--static-scales"]);
    assert!(
        per_token < fixed && fixed < 2.0 * bounds::LATENT_GPU,
        "{per_token}, {fixed}"
    );
    on_small("compare", &folder)
        .flags("--prompt=a --static-scales")
        .refuses(&["calibrate"]);
}
