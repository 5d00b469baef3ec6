//! The trained toy model: `demo`, `calibrate`, `compare`, and what its videos show.

mod compare;
mod pixels;
mod quality;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use heterovdiff_reference::{bounds, metrics::relative_l2};

use self::pixels::Sighting;
use crate::support::{Run, heterovdiff, tensor};

/// What `tests/golden/demo.safetensors` is of.
const PROMPT: &str = "a green triangle moving up";
const SEED: &str = "--seed=40";
const VIDEO_STRIDE: usize = 37;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// `subcommand` on the toy model's checkpoint, at the size it was trained at.
fn on_checkpoint(subcommand: &str) -> Command {
    let mut command = heterovdiff([subcommand, "--frames=17", "--width=128", "--height=128"]);
    command.arg("--model").arg(in_repository("demo/DCM_WAN"));
    command
}

fn sighting_in(video: &Path) -> Option<Sighting> {
    let (shape, values) = tensor(video, "video");
    pixels::look(&shape, &values)
}

#[test]
fn the_fp32_path_matches_diffusers() {
    let folder = tempfile::tempdir().unwrap();
    let [latent, video] =
        ["latent", "video"].map(|name| folder.path().join(format!("{name}.safetensors")));
    let mut generate = on_checkpoint("generate");
    generate.args(["--prompt", PROMPT, SEED, "--schedule=fp32"]);
    generate
        .arg("--save-latent")
        .arg(&latent)
        .arg("-o")
        .arg(&video)
        .succeeds();

    let samples = tensor(&video, "video")
        .1
        .into_iter()
        .step_by(VIDEO_STRIDE)
        .collect();
    for (name, actual) in [
        ("latent", tensor(&latent, "latent").1),
        ("video_samples", samples),
    ] {
        let expected = tensor(&in_repository("tests/golden/demo.safetensors"), name).1;
        let error = relative_l2(&actual, &expected);
        println!("{name}: {error:.1e}");
        assert!(error <= bounds::FP32, "{name} is off by {error:e}");
    }
}

#[test]
fn the_demo_needs_only_its_binary_and_shows_what_it_is_told() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = heterovdiff(["demo", "-o", "out.safetensors", "--cut=5"]);
    demo.args([
        "--prompt",
        "An orange square moves down.",
        "--prompt",
        "a purple ball moving left",
    ]);
    let printed = demo.current_dir(folder.path()).succeeds();
    for fact in [
        "GPU: ",
        "NPU: ",
        "cut 5",
        "which saves",
        "ball, square, triangle",
    ] {
        assert!(printed.contains(fact), "no {fact:?} in: {printed}");
    }
    let seen = |name| sighting_in(&folder.path().join(name));
    assert_eq!(seen("out-0001.safetensors"), Some(("orange", "down")));
    assert_eq!(seen("out-0002.safetensors"), Some(("purple", "left")));
    assert_eq!(
        tensor(&folder.path().join("out.safetensors"), "video").0,
        [1, 3, 34, 128, 128]
    );
}

#[test]
fn the_demo_claims_no_saving_if_the_gpu_had_no_work() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = heterovdiff(["demo", "--prompt", PROMPT, "--cut=0", "--json"]);
    let summary = demo.current_dir(folder.path()).prints_json();
    assert!(
        summary["no_gpu"].is_null() && summary["saved_bytes"] == 0,
        "{summary}"
    );
}

#[test]
fn without_opencl_the_demo_runs_on_the_npu_and_says_how_to_get_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = heterovdiff(["demo", "--prompt", "a red dog moving left"]);
    // The loader finds no driver in an empty folder.
    demo.env("OCL_ICD_VENDORS", folder.path())
        .env_remove("OCL_ICD_FILENAMES");
    let output = demo.current_dir(folder.path()).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");
    for fact in [
        "The NPU ran alone",
        "pocl-opencl-icd",
        "does not know \"dog\"",
        "no shape is named",
    ] {
        assert!(printed.contains(fact), "no {fact:?} in: {printed}");
    }
    assert_eq!(
        &fs::read(folder.path().join("demo.mp4")).unwrap()[4..8],
        b"ftyp"
    );
}
