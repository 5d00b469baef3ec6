//! dinov2-small.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use heterovdiff_examples::dot;
use serde_json::json;

use crate::support::*;

pub static MODEL: LazyLock<PathBuf> = LazyLock::new(|| download("facebook/dinov2-small"));
const CHANNEL_STEP: usize = 24;

fn vit(model: &Path, device: &str, picture: &Path, options: &str) -> Command {
    let mut command = example("vit", model, device);
    command.arg(picture).args(options.split_whitespace());
    command
}

fn tokens(model: &Path, device: &str, options: &str) -> Vec<Vec<f32>> {
    let mut command = vit(model, device, &expected_file("picture.png"), options);
    saved(&mut command, "--output", "tokens")
}

/// The channels that the expectations keep of each token.
fn sample(tokens: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let kept = |(number, token): (usize, &Vec<f32>)| {
        let channels = token[number % CHANNEL_STEP..].iter();
        channels.step_by(CHANNEL_STEP).copied().collect()
    };
    tokens.iter().enumerate().map(kept).collect()
}

/// One minus the mean cosine with stored tokens: half the squared distance between unit vectors,
/// scaled up from the stored channels.
fn cosine_loss(tokens: &[Vec<f32>], directions: &str) -> f64 {
    let directions = expected(directions);
    assert_eq!(tokens.len(), directions.len());
    let mut total = 0.0;
    for ((token, kept), truth) in tokens.iter().zip(sample(tokens)).zip(directions) {
        let length = dot(token, token).sqrt();
        let differences = kept.iter().zip(truth).map(|(a, b)| a / length - b);
        total += differences.map(|one| f64::from(one * one)).sum::<f64>();
    }
    total * CHANNEL_STEP as f64 / 2.0 / tokens.len() as f64
}

#[test]
fn the_cpu_matches_transformers_on_the_same_weights() {
    let found = tokens(&MODEL, "cpu", "--size 518");
    assert_eq!((found.len(), found[0].len()), (1370, 384));
    let error = worst_error(&sample(&found), &expected("vit.int8_tokens"));
    hold("dinov2 on cpu, error", error, 1e-4);
}

#[test]
fn positions_are_interpolated_as_in_transformers() {
    let crop = json!({"do_resize": false, "crop_size": {"height": 98, "width": 154}});
    let model = variant(&MODEL, "preprocessor_config.json", &crop);
    let found = sample(&tokens(model.path(), "cpu", ""));
    let error = worst_error(&found, &expected("vit.int8_cropped_tokens"));
    hold("dinov2 on 7x11 patches, error", error, 1e-4);
}

#[test]
fn the_default_resizing_is_close_to_pillows() {
    let loss = cosine_loss(&tokens(&MODEL, "cpu", ""), "vit.int8_default_directions");
    hold("dinov2 at 224 pixels, 1 - cosine", loss, 0.001);
}

/// On this picture INT8 weights alone lose 0.00101, a little more than the 0.001 that they keep to
/// on a photograph. So the NPU is held to adding almost nothing to that.
#[test]
fn the_npu_model_adds_little_to_the_loss_of_int8_weights() {
    let mut command = vit(&MODEL, "model", &expected_file("picture.png"), "--size 518");
    let (found, retried) = saved_with_retries(&mut command, "--output", "tokens");
    hold("dinov2, score blocks retried", retried.unwrap(), 0.02);
    let own = cosine_loss(&found, "vit.int8_directions");
    hold("dinov2 on model, 1 - cosine with INT8", own, 2e-5);
    let whole = cosine_loss(&found, "vit.fp32_directions");
    let of_weights = f64::from(expected("vit.int8_cosine_loss")[0][0]);
    hold("dinov2 on model, 1 - cosine", whole, of_weights + 2e-5);
}

#[test]
#[ignore = "runs the whole model twice more"]
fn the_other_precisions_keep_their_bounds() {
    let of_weights = f64::from(expected("vit.int8_cosine_loss")[0][0]);
    for (precision, bound) in [("f16", of_weights + 2e-5), ("int8", 0.002)] {
        let options = format!("--size 518 --npu-precision {precision}");
        let loss = cosine_loss(&tokens(&MODEL, "model", &options), "vit.fp32_directions");
        hold(&format!("dinov2 in {precision}, 1 - cosine"), loss, bound);
    }
}

#[test]
fn the_gpu_stays_near_fp32() {
    let found = tokens(&MODEL, "gpu", "--size 518");
    let loss = cosine_loss(&found, "vit.fp32_directions");
    hold("dinov2 on gpu, 1 - cosine", loss, 0.002);
}

#[test]
fn two_layers_pass_through_fastrpc_under_qemu() {
    let [found, model] =
        ["qemu", "model"].map(|device| tokens(&MODEL, device, "--layers 2 --size 56"));
    assert_eq!(found.len(), 17);
    let error = worst_error(&found, &model);
    hold("dinov2, qemu against model", error, 1e-4);
}

#[test]
fn a_jpeg_is_read_and_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("photo.jpg");
    let picture = image::open(expected_file("picture.png")).unwrap();
    picture.thumbnail(100, 100).save(&path).unwrap();
    let text = succeeds(&mut vit(&MODEL, "cpu", &path, "--size 70"));
    assert!(text.starts_with("26 tokens of 384 channels\n"), "{text}");
    let map: Vec<_> = text.lines().filter(|line| line.starts_with('|')).collect();
    assert_eq!((map.len(), &map[2][5..7]), (5, "@@"), "{text}");
}

#[test]
fn bad_input_is_refused_by_name() {
    let picture = expected_file("picture.png");
    for (changes, cause) in [
        (json!({"model_type": "vit"}), "model_type \"vit\""),
        (json!({"use_swiglu_ffn": true}), "use_swiglu_ffn"),
        (json!({"hidden_act": "silu"}), "hidden_act"),
        (json!({"patch_size": 0}), "patch_size"),
    ] {
        let model = variant(&MODEL, "config.json", &changes);
        refuses(&mut vit(model.path(), "cpu", &picture, ""), cause);
    }
    refuses(&mut vit(&MODEL, "cpu", &picture, "--size 13"), "one patch");
    refuses(&mut vit(&MODEL, "cpu", &picture, "--size 99999"), "resized");
    let text = expected_file("text.txt");
    refuses(&mut vit(&MODEL, "cpu", &text, ""), "cannot read");
    let over_folder = "--size 14 --output tests";
    refuses(&mut vit(&MODEL, "cpu", &picture, over_folder), "not a file");
}
