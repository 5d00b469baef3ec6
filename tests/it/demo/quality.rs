//! Whether the videos show what their prompts say.

use super::pixels::{COLOURS, DIRECTIONS, Sighting};
use super::{on_checkpoint, sighting_in};
use crate::support::*;

const PAIRS: usize = 40;
const SHAPES: [&str; 3] = ["ball", "square", "triangle"];

/// Forty different scenes, which take in all 24 pairs of a colour and a direction.
fn scene(index: usize) -> (Sighting, &'static str) {
    let (colour, direction) = (COLOURS[index % 6].0, DIRECTIONS[index / 6 % 4].0);
    ((colour, direction), SHAPES[(index + index / 6) % 3])
}

/// The five wordings of the training, and one that it never saw.
fn prompt(index: usize) -> String {
    let ((colour, direction), shape) = scene(index);
    match (index + index / 6 * 2) % 6 {
        0 => format!("a {colour} {shape} moving {direction}"),
        1 => format!("a {colour} {shape} moves {direction}."),
        2 => format!("{colour} {shape} {direction}"),
        3 => format!("the {colour} {shape} is going {direction}."),
        4 => format!("an {colour} {shape} moving to the {direction}"),
        _ => format!("the {colour} {shape} moves {direction}"),
    }
}

fn percent_right(flags: &[&str]) -> f64 {
    let folder = Folder::new();
    let prompts = Vec::from_iter((0..PAIRS).map(prompt)).join("\n");
    let mut generate = on_checkpoint("generate");
    generate.flag("--prompts", folder.write("prompts.txt", prompts));
    generate.flags("--seed=1000 --seed-step=1 -o video.safetensors --json");
    let report = generate.args(flags).current_dir(&folder).prints_json();
    assert!(
        report["no_gpu"].is_null() && report["failures"][0].is_null(),
        "{report}"
    );
    let is_right = |&index: &usize| {
        let seen = sighting_in(&folder.join(format!("video-{:04}.safetensors", index + 1)));
        println!("{}: {seen:?}", prompt(index));
        seen == Some(scene(index).0)
    };
    100.0 * (0..PAIRS).filter(is_right).count() as f64 / PAIRS as f64
}

#[test]
#[ignore = "makes 80 videos, which takes minutes"]
fn forty_unseen_pairs_show_their_colour_and_direction() {
    let fp32 = percent_right(&["--schedule=fp32"]);
    let pipeline = percent_right(&["--schedule=pipeline", "--cut=5", "--decode-on=npu"]);
    println!("FP32 {fp32}%, pipeline {pipeline}%");
    assert!(fp32 >= 90.0 && pipeline >= 90.0 && (fp32 - pipeline).abs() <= 2.5);
}
