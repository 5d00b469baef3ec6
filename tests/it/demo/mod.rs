//! The trained toy model: `demo`, `calibrate`, `compare`, and what its videos show.

mod compare;
mod outliers;
mod pixels;
mod quality;

use std::path::Path;
use std::process::Command;

use self::pixels::Sighting;
use crate::support::*;

/// What `tests/golden/demo.safetensors` is of.
const PROMPT: &str = "a green triangle moving up";
const SEED: &str = "--seed=40";
const VIDEO_STRIDE: usize = 37;

/// `subcommand` on the toy model's checkpoint, at the size it was trained at.
fn on_checkpoint(subcommand: &str) -> Command {
    let mut command = heterovdiff(subcommand);
    command.flags("--frames=17 --width=128 --height=128");
    command.flag("--model", in_repository("demo/DCM_WAN"));
    command
}

fn sighting_in(video: &Path) -> Option<Sighting> {
    let (shape, values) = tensor(video, "video");
    pixels::look(&shape, &values)
}

#[test]
fn the_fp32_path_matches_diffusers() {
    let mut generate = on_checkpoint("generate");
    generate.args(["--prompt", PROMPT, SEED, "--schedule=fp32"]);
    let [latent, video] = generate.generates();
    let samples = video.into_iter().step_by(VIDEO_STRIDE).collect();
    for (name, actual) in [("latent", latent), ("video_samples", samples)] {
        let expected = tensor(&in_repository("tests/golden/demo.safetensors"), name).1;
        assert_close(name, &actual, &expected);
    }
}

#[test]
fn the_demo_needs_only_its_binary_and_shows_what_it_is_told() {
    let folder = Folder::new();
    let mut demo = heterovdiff("demo -o out.safetensors --cut=5");
    demo.flag("--prompt", "An orange square moves down.");
    demo.flag("--prompt", "a purple ball moving left");
    let printed = demo.current_dir(&folder).succeeds();
    assert_mentions(&printed, &["GPU: ", "NPU: ", "cut 5", "which saves"]);
    assert_mentions(&printed, &["ball, square, triangle"]);
    let seen = |name| sighting_in(&folder.join(name));
    assert_eq!(seen("out-0001.safetensors"), Some(("orange", "down")));
    assert_eq!(seen("out-0002.safetensors"), Some(("purple", "left")));
    assert_eq!(
        tensor(&folder.join("out.safetensors"), "video").0,
        [1, 3, 34, 128, 128]
    );
}

#[test]
fn the_demo_claims_no_saving_if_the_gpu_had_no_work() {
    let folder = Folder::new();
    let mut demo = heterovdiff("demo --cut=0 --json");
    demo.flag("--prompt", PROMPT);
    let summary = demo.current_dir(&folder).prints_json();
    assert!(
        summary["no_gpu"].is_null() && summary["saved_bytes"] == 0,
        "{summary}"
    );
}

#[test]
fn without_opencl_the_demo_runs_on_the_npu_and_says_how_to_get_it() {
    let folder = Folder::new();
    let mut demo = heterovdiff("demo");
    demo.flag("--prompt", "a red dog moving left");
    // The loader finds no driver in an empty folder.
    demo.env("OCL_ICD_VENDORS", &folder)
        .env_remove("OCL_ICD_FILENAMES");
    let doubts = ["does not know \"dog\"", "no shape is named"];
    let printed = demo.current_dir(&folder).warns(&doubts);
    assert_mentions(&printed, &["The NPU ran alone", "pocl-opencl-icd"]);
    assert_eq!(&read(&folder.join("demo.mp4"))[4..8], b"ftyp");
}
