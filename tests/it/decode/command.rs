//! `decode` and `bench decode`.

use std::fs;
use std::path::Path;

use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB};
use tempfile::tempdir;

use super::{CPU, GPU, MODEL, at_least, decode, video_of};
use crate::support::{Golden, Run, heterovdiff, read, write_tensor};

#[test]
fn an_artifact_decodes_as_its_checkpoint_does() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let artifact = folder.path().join("model.hvd");
    heterovdiff(["convert"])
        .arg(golden.checkpoint())
        .arg("-o")
        .arg(&artifact)
        .succeeds();
    let mut as_vae = decode(&golden);
    as_vae
        .arg("--vae")
        .arg(&artifact)
        .arg("-o")
        .arg(folder.path().join("v.y4m"));
    as_vae.refuses(&["is an artifact"]);
    let from_artifact = |flags| {
        let mut command = heterovdiff(["decode", "--tensor", "step5.latent", "--latent"]);
        command
            .arg(golden.expected_file())
            .arg("--model")
            .arg(&artifact);
        video_of(command.args(flags)).0
    };
    assert!(from_artifact(MODEL) == video_of(decode(&golden).args(MODEL)).0);
    at_least(
        DECODER_NPU_DB,
        "INT8 weights",
        &from_artifact(CPU),
        &golden.expected("video"),
    );
}

#[test]
fn bad_input_is_refused_and_leaves_no_file() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let (latent, output) = (
        folder.path().join("latent.safetensors"),
        folder.path().join("out.y4m"),
    );
    let command = |shape: &[usize], value: f32, output: &Path| {
        write_tensor(
            &latent,
            "latent",
            shape,
            &vec![value; shape.iter().product()],
        );
        let mut command = heterovdiff(["decode", "--model"]);
        command
            .arg(golden.checkpoint())
            .arg("--latent")
            .arg(&latent)
            .arg("-o")
            .arg(output);
        command
    };
    let usual = [1, 16, 1, 2, 2];
    command(&[1, 4, 1, 2, 2], 0.0, &output).refuses(&["[1, 4, 1, 2, 2]"]);
    command(&usual, f32::NAN, &output).refuses(&["not finite"]);
    command(&usual, 1e9, &output)
        .args(MODEL)
        .refuses(&["too large"]);
    command(&usual, 0.0, &latent).refuses(&["is the input"]);
    command(&usual, 0.0, &output)
        .args(["--memory", "800"])
        .refuses(&["unit"]);
    command(&usual, 0.0, &output)
        .args(["--memory", "1K"])
        .refuses(&["needs at least"]);
    command(&usual, 0.0, &output)
        .args(GPU)
        .args(["--gpu", "none"])
        .refuses(&["no GPU"]);
    command(&usual, 0.0, &output)
        .arg("--taehv")
        .arg(&latent)
        .refuses(&["neither"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn no_output_replaces_the_weights_in_a_named_folder() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let weights = read(
        &golden
            .checkpoint()
            .join("vae/diffusion_pytorch_model.safetensors"),
    );
    let [own, other] = ["model.safetensors", "v.safetensors"].map(|name| folder.path().join(name));
    fs::write(&own, &weights).unwrap();
    let elsewhere = tempdir().unwrap();
    let mut generate = golden.generate_speck(elsewhere.path(), 1);
    generate.args(["--schedule", "fp32"]);
    for mut command in [decode(&golden), generate] {
        command.arg("--vae").arg(folder.path()).arg("-o").arg(&own);
        command.refuses(&["a part of the model"]);
    }
    assert!(read(&own) == weights);
    // The second run replaces the first one's video.
    for _ in 0..2 {
        let mut command = decode(&golden);
        command
            .arg("--vae")
            .arg(folder.path())
            .arg("-o")
            .arg(&other)
            .succeeds();
    }
}

#[test]
fn the_benchmark_checks_its_answer() {
    let size = [
        "--frames",
        "1",
        "--width",
        "16",
        "--height",
        "16",
        "--base-dim",
        "8",
    ];
    let mut bench = heterovdiff(["bench", "decode", "--json", "--repeats", "1"]);
    let measured = &bench.args(size).prints_json()["tilings"][0];
    assert!(measured["psnr_db"].as_f64().unwrap() >= DECODER_GPU_DB);
}
