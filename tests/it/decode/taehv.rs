//! The fast decoder, and previews.

use std::fs;
use std::path::{Path, PathBuf};

use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB, FP32};
use heterovdiff_reference::metrics::relative_l2;
use tempfile::tempdir;

use super::{CPU, GPU, MODEL, at_least, video_of};
use crate::support::{Golden, Run, heterovdiff, names, tensor};

/// The file that `make.py` beside it writes: the weights, a latent and PyTorch's video.
fn taehv() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/taehv/taehv.safetensors")
}

#[test]
fn taehv_matches_pytorch() {
    let expected = tensor(&taehv(), "video").1;
    let video = |flags| {
        let mut command = heterovdiff(["decode", "--taehv"]);
        video_of(
            command
                .arg(taehv())
                .arg("--latent")
                .arg(taehv())
                .args(flags),
        )
        .0
    };
    assert!(relative_l2(&video(CPU), &expected) <= FP32);
    at_least(DECODER_NPU_DB, "NPU", &video(MODEL), &expected);
    at_least(DECODER_GPU_DB, "GPU", &video(GPU), &expected);
}

#[test]
fn a_preview_is_the_fast_decode() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let path = |name: &str| folder.path().join(name);
    let mut generate = golden.generate();
    generate
        .args(["--schedule", "fp32", "--preview"])
        .arg(taehv());
    generate
        .arg("--save-latent")
        .arg(path("latent.safetensors"));
    generate.arg("-o").arg(path("full.mp4")).succeeds();
    let mut fast = heterovdiff(["decode", "--taehv"]);
    fast.arg(taehv())
        .args(CPU)
        .arg("--latent")
        .arg(path("latent.safetensors"));
    fast.arg("-o").arg(path("fast.mp4")).succeeds();
    let [preview, fast, full] =
        ["full.preview.mp4", "fast.mp4", "full.mp4"].map(|name| fs::read(path(name)).unwrap());
    assert!(preview == fast && preview != full);
}

#[test]
fn a_preview_that_cannot_be_made_is_refused_before_the_first_step() {
    let folder = tempdir().unwrap();
    let generate = |flags: &str| {
        let mut command = Golden::small().generate_speck(folder.path(), 0);
        command.args("--prompt a --schedule fp32 -o v.mp4 --preview".split(' '));
        command.arg(taehv()).args(flags.split(' '));
        command
    };
    generate("--memory 1K").refuses(&["the preview", "needs at least"]);
    generate("--report v.preview.mp4").refuses(&["both the report and a preview"]);
    generate("--taehv a --vae b").refuses(&["cannot be used with"]);
    assert_eq!(names(folder.path()), [""; 0]);
}
