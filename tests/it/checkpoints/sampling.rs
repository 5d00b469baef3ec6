//! Single-expert models, chosen steps and guidance.

use std::ffi::OsStr;
use std::process::Command;

use heterovdiff::wan::{Model, Sampling};
use heterovdiff_layout::Expert;
use serde_json::json;

use super::files::single_expert;
use super::{assert_not_converted, assert_refused, command, community, community_case, converted};
use crate::support::*;

/// The flags for these keys of the case.
pub fn flags(keys: &[&str]) -> Vec<String> {
    let case = community_case();
    let flag = |key: &&str| {
        let value = case[key]
            .as_str()
            .map_or_else(|| case[key].to_string(), str::to_owned);
        let name = key.trim_start_matches("noise_").replace('_', "-");
        format!("--{name}={}", value.trim_matches(['[', ']']))
    };
    keys.iter().map(flag).collect()
}

/// `generate` in FP32 at the case's size and seed.
pub fn generate(model: &dyn AsRef<OsStr>, keys: &[&str]) -> Command {
    let mut generate = command(&[&"generate", &"--model", model, &"--schedule=fp32"]);
    generate
        .args(flags(&["frames", "width", "height", "noise_seed"]))
        .args(flags(keys));
    generate
}

#[track_caller]
pub fn assert_matches_diffusers(name: &str, generate: &mut Command) {
    let expected = tensor(&community("expected.safetensors"), name).1;
    assert_close(name, &generate.generates()[0], &expected);
}

#[test]
fn a_single_expert_matches_diffusers_with_and_without_guidance() {
    let model = Folder::checkpoint(&single_expert());
    let guided = ["prompt", "negative_prompt", "guidance", "steps", "shift"];
    assert_matches_diffusers("guided", &mut generate(&model, &guided));
    assert_matches_diffusers("unguided", &mut generate(&model, &["prompt", "sigmas"]));

    let embeds = model.join("embeds.safetensors");
    command(&[&"encode", &"--model", &model, &"-o", &embeds])
        .args(flags(&guided[..2]))
        .succeeds();
    assert_matches_diffusers(
        "guided",
        generate(&model, &guided[2..]).flag("--embeds", embeds),
    );
}

#[test]
fn an_undistilled_model_never_gets_the_six_steps() {
    let model = Folder::checkpoint(&single_expert());
    let artifact = model.write("model.hvd", converted(&[&model]));
    for source in [&*model, &artifact] {
        let mut generate = generate(&source, &["prompt"]);
        assert_refused(
            generate.flag("-o", model.join("video.y4m")),
            &["--steps", "distilled"],
        );
    }
}

#[test]
fn an_artifact_keeps_the_steps_it_was_given_and_takes_others() {
    let checkpoint = Folder::checkpoint(&single_expert());
    let artifact = converted(&[&checkpoint, &"--sigmas=1, 0.5,0.25,0", &"--guidance=2"]);
    let artifact = Model::from_artifact_bytes(artifact).unwrap();
    let description = json!(artifact.describe().unwrap());
    assert_eq!(description["timesteps"], json!([1000.0, 500.0, 250.0]));
    assert_eq!(description["guidance"], 2.0);

    let mut sampling = Sampling::default();
    (sampling.steps, sampling.guidance) = (Some(7), Some(3.0));
    let expected = Model::open(&checkpoint)
        .unwrap()
        .schedule(&sampling)
        .unwrap();
    assert_eq!(artifact.schedule(&sampling).unwrap(), expected);
}

#[test]
fn the_detail_expert_starts_below_timestep_979() {
    let mut sampling = Sampling::default();
    sampling.sigmas = Some(vec![0.9791, 0.9789]);
    let schedule = Golden::small().model().schedule(&sampling).unwrap();
    let experts = schedule.steps.iter().map(|step| step.expert);
    assert!(experts.eq(Expert::ALL));
}

#[test]
fn steps_that_make_no_sense_are_refused() {
    let cases = [
        ("--steps=0", "1 to 1000 steps"),
        ("--steps=100000000000", "1 to 1000 steps"),
        ("--shift=5", "needs --steps"),
        ("--sigmas=1000,900", "timestep over 1000"),
        ("--sigmas=0.5,0.6", "must fall"),
        ("--sigmas=1,nan", "NaN"),
        ("--guidance=inf", "from 0 to 100"),
    ];
    for (flag, reason) in cases {
        assert_not_converted(&[&Golden::small().checkpoint(), &flag], &[reason]);
    }
}
