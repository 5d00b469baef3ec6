//! 49 frames of 832x480 from a seeded VAE of the real width, through the command.

use heterovdiff_reference::Rng;
use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB};
use serde_json::Value;

use super::{CPU, GPU, MIB, MODEL, REAL, at_least};
use crate::checkpoints::synthetic::{self, MICRO, Sizes};
use crate::support::*;

/// The video of the first `frames` latent frames, from a process that kept to the default limit.
fn decode(engine: &str, frames: usize) -> Vec<f32> {
    let (checkpoint, _) = Sizes {
        vae_dim: synthetic::REAL.vae_dim,
        vae_resnets: synthetic::REAL.vae_resnets,
        ..MICRO
    }
    .write();
    let [latent, video] = ["latent.safetensors", "video.safetensors"].map(|n| checkpoint.join(n));
    let shape = [1, 16, frames, REAL[1], REAL[2]];
    let channel = |seed| Rng::new(seed).gaussians(shape[2..].iter().product(), 0.0, 1.0);
    let values: Vec<f32> = (0..16).flat_map(channel).collect();
    write_tensor(&latent, "latent", &shape, &values);

    let mut command = heterovdiff("decode --json");
    command.flag("--model", &checkpoint).flags(engine);
    command.flag("--latent", &latent).flag("-o", &video);
    let (report, peak) = with_peak_bytes(&command);
    let report: Value = serde_json::from_str(&report).unwrap();
    println!("{} MiB resident: {report}", peak / MIB);
    assert!(peak <= 1280 * MIB);
    tensor(&video, "video").1
}

/// The decoder is causal, so a shorter clip is the start of the whole one.
fn check(engine: &str, bound: f64, compared_frames: usize) {
    let (video, expected) = (decode(engine, REAL[0]), decode(CPU, compared_frames));
    let planes = video.chunks(video.len() / 3);
    let start = planes.flat_map(|plane| &plane[..expected.len() / 3]);
    // Clamped samples would agree whatever the engine did, so they earn nothing.
    let pairs = start.zip(&expected).filter(|(_, exact)| exact.abs() < 1.0);
    let (actual, unclamped): (Vec<f32>, Vec<f32>) = pairs.unzip();
    println!("{} of {} samples count", unclamped.len(), expected.len());
    assert!(unclamped.len() > expected.len() / 2);
    at_least(bound, engine, &actual, &unclamped);
}

#[test]
#[ignore = "takes more than a CPU-hour"]
fn the_npu_model_matches_fp32() {
    check(MODEL, DECODER_NPU_DB, 3);
}

#[test]
#[ignore = "needs a real GPU, and more than a CPU-hour"]
fn a_real_gpu_matches_fp32() {
    check(GPU, DECODER_GPU_DB, REAL[0]);
}
