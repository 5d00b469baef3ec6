//! What `generate` refuses for the decoder's sake, and what it keeps when a decode fails.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use heterovdiff_reference::{bounds::FP32, metrics::relative_l2};
use rustix::process::Signal;
use tempfile::{TempDir, tempdir};

use super::{CPU, MODEL, video_of};
use crate::checkpoints::limited;
use crate::support::{Golden, Run, Running, heterovdiff, names, read};

/// FP32 holds a number made of this byte, and the NPU's FP16 does not.
const HUGE: u8 = 0x7B;
const NAN: u8 = 0xFF;

/// The golden VAE, with `byte` throughout its first bias.
fn broken_vae(byte: u8) -> (TempDir, PathBuf) {
    let vae = "vae/diffusion_pytorch_model.safetensors";
    let mut bytes = read(&Golden::small().checkpoint().join(vae));
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let bias = tensors.tensor("decoder.conv_in.bias").unwrap().data();
    let (start, len) = (bias.as_ptr().addr() - bytes.as_ptr().addr(), bias.len());
    bytes[start..][..len].fill(byte);
    let folder = tempdir().unwrap();
    let path = folder.path().join("vae.safetensors");
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn speck(folder: &Path, flags: &str) -> Command {
    let mut command = Golden::small().generate_speck(folder, 0);
    command.args(["--prompt", "a", "-o", "clip.y4m"]);
    command.args(flags.split(' '));
    command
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
    let (_folder, vae) = broken_vae(NAN);
    generate().arg("--vae").arg(vae).refuses(&["conv_in.bias"]);
    assert_eq!(names(folder.path()), [""; 0]);

    let (_folder, vae) = broken_vae(HUGE);
    let kept = folder.path().join("clip.latent.safetensors");
    generate().args(MODEL).arg("--vae").arg(&vae).refuses(&[
        "decoder",
        "the CPU may",
        kept.to_str().unwrap(),
    ]);
    assert!(!output.exists());

    let mut again = heterovdiff(["decode", "--model"]);
    again.arg(golden.checkpoint()).args(CPU);
    let (video, _) = video_of(again.arg("--latent").arg(&kept));
    assert!(relative_l2(&video, &golden.expected("video")) <= FP32);
}

#[test]
fn a_gpu_process_does_not_inherit_the_decoder() {
    let (folder, (_folder, vae)) = (tempdir().unwrap(), broken_vae(HUGE));
    let flags = "--gpu-process --cut 2 --decode-on npu --save-latent z.safetensors --vae";
    speck(folder.path(), flags).arg(vae).refuses(&[
        "the NPU failed: decoding",
        "cannot decode from another process",
        "kept in z.safetensors",
    ]);
    assert_eq!(names(folder.path()), ["z.safetensors"]);
}

#[test]
fn a_lost_terminal_stops_the_job_in_good_order_unless_that_is_ignored() {
    for (trap, prompts, code) in [(":", 400, 130), ("trap '' HUP", 20, 0)] {
        let folder = tempdir().unwrap();
        let mut command = Golden::small().generate_speck(folder.path(), prompts);
        command.args(["--schedule", "fp32", "-o", "v.y4m"]);
        let mut running = Running::start(&mut limited(trap, &command));
        running.next_line();
        running.signal(Signal::HUP);
        running.signal(Signal::HUP);
        let (ended, said) = running.wait();
        assert_eq!(ended, Some(code), "{said}");
    }
}
