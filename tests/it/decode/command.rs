//! `decode` and `bench decode`, and what `generate` does when a decode fails.

use std::fs;
use std::path::Path;

use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB, FP32};
use heterovdiff_reference::metrics::relative_l2;
use tempfile::tempdir;

use super::{CPU, GPU, MODEL, at_least, decode, video_of};
use crate::support::{Golden, Run, heterovdiff, write_tensor};

#[test]
fn an_artifact_decodes_as_its_checkpoint_does() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let artifact = folder.path().join("model.hvd");
    heterovdiff(["convert"])
        .arg(golden.checkpoint())
        .arg("-o")
        .arg(&artifact)
        .succeeds();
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
fn pitfall_10_a_job_is_refused_early_and_a_failure_keeps_the_latent() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let output = folder.path().join("clip.safetensors");
    let generate = || {
        let mut command = golden.generate();
        command.args(["--schedule", "fp32", "-o"]).arg(&output);
        command
    };
    generate()
        .args(["--memory", "100K"])
        .refuses(&["needs at least", "MiB"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);

    // FP32 holds this bias, and the NPU's FP16 does not.
    let broken = tempdir().unwrap();
    let vae = broken.path().join("vae.safetensors");
    let mut bytes = fs::read(
        golden
            .checkpoint()
            .join("vae/diffusion_pytorch_model.safetensors"),
    )
    .unwrap();
    let bias = safetensors::SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensor("decoder.conv_in.bias")
        .unwrap()
        .data()
        .as_ptr_range();
    let bias = bias.start.addr() - bytes.as_ptr().addr()..bias.end.addr() - bytes.as_ptr().addr();
    bytes[bias].fill(0x7B);
    fs::write(&vae, bytes).unwrap();
    let kept = folder.path().join("clip.latent.safetensors");
    generate()
        .args(MODEL)
        .arg("--vae")
        .arg(&vae)
        .refuses(&["decoder", kept.to_str().unwrap()]);
    assert!(!output.exists());

    let mut again = heterovdiff(["decode", "--model"]);
    let (video, _) = video_of(
        again
            .arg(golden.checkpoint())
            .args(CPU)
            .arg("--latent")
            .arg(&kept),
    );
    assert!(relative_l2(&video, &golden.expected("video")) <= FP32);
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
    command(&usual, 0.0, &latent).refuses(&["is an input"]);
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
