//! UniPC and `renoise`, what a folder declares, and the sample of format version 3.

use std::path::Path;
use std::process::Command;

use heterovdiff::host::Unwatched;
use heterovdiff::wan::{Clip, Embeddings, EmbeddingsFile, Model, Sampler, Sampling};
use heterovdiff::{Job, Placement};
use heterovdiff_reference::{bounds, metrics::relative_l2};
use serde_json::{Value, json};

use super::artifact::{unpacked, with_manifest};
use super::files::single_expert;
use super::{assert_refused, command, converted};
use crate::support::*;

/// That of `tests/golden/samplers/make.py`.
const SEED: u64 = 0x1234_5678;
const SCHEDULER: &str = "scheduler/scheduler_config.json";

fn cases() -> Value {
    json(&in_repository("tests/golden/samplers/cases.json"))
}

fn expected(case: &str) -> Vec<f32> {
    let file = in_repository("tests/golden/samplers/expected.safetensors");
    tensor(&file, case).1
}

fn clip() -> Clip {
    Clip::new(5, 48, 32).unwrap()
}

fn job(model: &Model, case: &Value) -> Job<'static> {
    let mut sampling = Sampling::default();
    sampling.sampler = Some(case["sampler"].text().parse().unwrap());
    sampling.steps = serde_json::from_value(case["steps"].clone()).unwrap();
    sampling.sigmas = serde_json::from_value(case["sigmas"].clone()).unwrap();
    [sampling.shift, sampling.guidance] =
        ["shift", "guidance"].map(|key| case[key].as_f64().map(|number| number as f32));
    let mut job = Job::new(clip(), model.schedule(&sampling).unwrap());
    let (width, zeros) = (model.text_dim(), vec![0.0; model.text_dim()]);
    job.negative = Some(Embeddings::new(width, zeros).unwrap());
    job
}

/// `generate` in FP32, with the golden set's prompt, size and seed.
fn generate(model: &Path) -> Command {
    let mut generate = heterovdiff("generate --frames 5 --width 48 --height 32 --schedule fp32");
    generate
        .flag("--model", model)
        .arg(format!("--seed={SEED}"));
    generate.flag("--embeds", Golden::small().expected_file());
    generate
}

/// The single expert, in a folder that declares this class of pipeline.
fn declaring(class: &str) -> Folder {
    let folder = Folder::checkpoint(&single_expert());
    let index = json!({ "_class_name": class });
    folder.write("model_index.json", index.to_string());
    folder
}

/// The single expert with Wan's scheduler, but for one setting.
fn with_scheduler(key: &str, value: Value) -> Folder {
    let folder = declaring("WanPipeline");
    let mut scheduler = json(&Golden::small().checkpoint().join(SCHEDULER));
    scheduler[key] = value;
    folder.write(SCHEDULER, scheduler.to_string());
    folder
}

fn notices(command: &mut Command) -> String {
    let folder = Folder::new();
    let [_, notices] = command.flag("-o", folder.join("v.y4m")).exits_with(&[0]);
    notices
}

#[test]
fn each_sampler_matches_diffusers_and_works_at_any_cut() {
    let folder = Folder::checkpoint(&single_expert());
    let prompt = EmbeddingsFile::open(Golden::small().expected_file());
    let prompt = prompt.unwrap().read(0).unwrap();
    let mut pipeline = pipeline(Model::open(&folder).unwrap());
    for (name, case) in cases().as_object().unwrap() {
        let (mut job, expected) = (job(pipeline.model(), case), expected(name));
        let blocks = job.blocks(pipeline.model());
        let mut latent = |placement, cut| {
            (job.placement, job.cut) = (placement, cut);
            (pipeline.denoise_seeded(&job, &prompt, SEED, &Unwatched)).unwrap()
        };
        assert_close(name, &latent(Placement::Fp32, None), &expected);
        // A stride of 3 meets every place in a stack of 4, and in the two passes of a step.
        let stride = if blocks <= 16 { 1 } else { 3 };
        let errors = (0..=blocks).step_by(stride);
        let errors = errors.map(|cut| latent(Placement::Pipeline, Some(cut)));
        let worst = errors.fold(0.0, |worst, z| relative_l2(&z, &expected).max(worst));
        println!("{name}: worst cut: {:.2}%", 100.0 * worst);
        assert!(worst < bounds::LATENT_GPU, "{name}: {worst}");
    }
}

#[test]
fn a_dmd_folder_brings_its_sampler_and_its_steps() {
    let folder = declaring("WanDMDPipeline");
    for flags in ["", "--steps 3", "--sigmas 1,0.757,0.522"] {
        let [latent, _] = generate(&folder).flags(flags).generates();
        assert_close(flags, &latent, &expected("dmd"));
    }
    let [euler, _] = generate(&folder).flags("--sampler euler").generates();
    assert!(relative_l2(&euler, &expected("dmd")) > 0.1);

    let own = own_schedule(&Model::open(&folder).unwrap());
    let part = Model::open(folder.join("transformer")).unwrap();
    assert_eq!(own_schedule(&part), own);
    let artifact = Model::from_artifact_bytes(converted(&[&folder])).unwrap();
    assert_eq!(own_schedule(&artifact), own);
    let mut three = Sampling::default();
    three.steps = Some(3);
    assert_eq!(artifact.schedule(&three).unwrap(), own);
}

#[test]
fn a_causal_dmd_folder_gets_four_steps_and_a_warning() {
    let model = Model::open(declaring("WanCausalDMDPipeline")).unwrap();
    assert_mentions(&model.warnings().concat(), &["causal"]);
    let mut shifted = Sampling::default();
    (shifted.sigmas, shifted.shift) = (Some(vec![1.0, 0.75, 0.5, 0.25]), Some(5.0));
    assert_eq!(own_schedule(&model), model.schedule(&shifted).unwrap());
}

#[test]
fn unipc_takes_the_folders_shift_and_euler_stays_the_default() {
    let folder = with_scheduler("flow_shift", json!(5));
    let [latent, _] = (generate(&folder).flags("--sampler unipc --steps 9")).generates();
    assert_close("shifted", &latent, &expected("unipc_shifted"));
    let said = |flags| notices(generate(&folder).flags(flags));
    assert_mentions(&said("--steps 1"), &["note", "--sampler unipc"]);
    for flags in ["--steps 1 --sampler euler", "--steps 1 --quiet"] {
        assert!(!said(flags).contains("note"), "{flags}");
    }

    let mut sampling = Sampling::default();
    sampling.steps = Some(9);
    let checkpoint = Model::open(&folder).unwrap();
    assert_eq!(
        checkpoint.schedule(&sampling).unwrap().sampler,
        Sampler::Euler
    );
    sampling.sampler = Some(Sampler::UniPc);
    let unipc = checkpoint.schedule(&sampling).unwrap();
    let artifact = |flags: &[&str]| {
        let mut args: Vec<&dyn AsRef<_>> = vec![&folder];
        args.extend(flags.iter().map(|flag| flag as &dyn AsRef<_>));
        Model::from_artifact_bytes(converted(&args)).unwrap()
    };
    assert_eq!(artifact(&[]).schedule(&sampling).unwrap(), unipc);
    let stored = artifact(&["--sampler=unipc", "--steps=9"]);
    assert_eq!(own_schedule(&stored), unipc);
}

#[test]
fn a_scheduler_that_is_not_wans_stops_only_unipc() {
    let folder = with_scheduler("solver_order", json!(3));
    generate(&folder).flags("--steps 1").generates();
    let mut unipc = generate(&folder);
    unipc.flags("--steps 1 --sampler unipc");
    assert_refused(unipc.flag("-o", folder.join("v.y4m")), &["solver_order"]);
    let mut sampling = Sampling::default();
    (sampling.sampler, sampling.steps) = (Some(Sampler::UniPc), Some(1));
    let artifact = Model::from_artifact_bytes(converted(&[&folder])).unwrap();
    let refusal = artifact.schedule(&sampling).unwrap_err();
    assert_mentions(&refusal.to_string(), &["solver_order"]);

    folder.write("model_index.json", "{");
    let said = notices(generate(&folder).flags("--steps 1"));
    assert_mentions(&said, &["warning", "model_index.json"]);
}

#[test]
fn the_settings_of_a_folders_euler_scheduler_get_a_note() {
    let (folder, mut sampling) = (declaring("WanPipeline"), Sampling::default());
    sampling.steps = Some(4);
    let note = |settings: &str, sampling: &Sampling| {
        let class = r#""_class_name": "FlowMatchEulerDiscreteScheduler""#;
        folder.write(SCHEDULER, format!("{{{class}, {settings}}}"));
        let note = Model::open(&folder).unwrap().scheduler_note(sampling);
        note.unwrap_or_default()
    };
    assert_eq!(note(r#""shift": 3"#, &sampling), "");
    assert_mentions(&note(r#""shift": 8"#, &sampling), &["--shift 8"]);
    let stochastic = note(r#""stochastic_sampling": true"#, &sampling);
    assert_mentions(&stochastic, &["--sampler renoise"]);
    sampling.shift = Some(5.0);
    assert_eq!(note(r#""shift": 8"#, &sampling), "");
}

#[test]
fn a_count_of_steps_does_not_lose_an_artifacts_shift_without_a_word() {
    let folder = Folder::checkpoint(&single_expert());
    for (sampler, shift, steps, is_stored, warns) in [
        ("--sampler=renoise", "--shift=5", 4, true, false),
        ("--sampler=renoise", "--shift=5", 2, false, true),
        ("--sampler=euler", "--shift=5", 4, false, true),
        ("--sampler=unipc", "--shift=3", 2, false, false),
    ] {
        let artifact = converted(&[&folder, &sampler, &shift, &"--steps=4"]);
        let (model, mut count) = (
            Model::from_artifact_bytes(artifact).unwrap(),
            Sampling::default(),
        );
        count.steps = Some(steps);
        let found = (
            model.schedule(&count).unwrap() == own_schedule(&model),
            !model.sampling_warnings(&count).is_empty(),
        );
        assert_eq!(found, (is_stored, warns), "{sampler} {shift} {steps}");
    }
}

#[test]
fn dcm_gets_its_own_six_steps_and_no_note_on_its_scheduler() {
    let (model, mut sampling) = (Golden::small().model(), Sampling::default());
    sampling.steps = Some(6);
    assert_eq!(model.schedule(&sampling).unwrap(), own_schedule(&model));
    assert_eq!(model.scheduler_note(&sampling), None);
    assert_eq!(model.sampling_warnings(&sampling), [""; 0]);
    sampling.shift = Some(7.0);
    assert_eq!(model.schedule(&sampling).unwrap(), own_schedule(&model));
    assert_mentions(&model.sampling_warnings(&sampling).concat(), &["no shift"]);
    sampling.steps = Some(5);
    assert_eq!(model.schedule(&sampling).unwrap().steps.len(), 5);
}

#[test]
fn guidance_0_is_off() {
    let (model, mut sampling) = (Golden::small().model(), Sampling::default());
    sampling.guidance = Some(0.0);
    assert_eq!(model.schedule(&sampling).unwrap(), own_schedule(&model));
    sampling.guidance = Some(0.5);
    assert_mentions(&model.sampling_warnings(&sampling).concat(), &["weakens"]);
}

#[test]
fn a_recipe_tells_the_samplers_apart_and_makes_their_videos_again() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let clip = Clip::new(1, 32, 32).unwrap();
    let noise = folder.join("noise.safetensors");
    write_tensor(&noise, "noise", &clip.latent_shape(), &clip.noise(5));
    let mut latents = Vec::new();
    for (flags, again) in [
        ("--sampler euler --seed 5", ""),
        ("--sampler unipc --seed 5", ""),
        ("--sampler renoise --seed 5", ""),
        ("--sampler renoise --seed 5", "--noise noise.safetensors"),
        ("--sampler renoise --seed 6", "--noise noise.safetensors"),
    ] {
        let mut first = golden.generate_speck(&folder, 1);
        first.flags("--schedule fp32 --resume -o v.mp4 --save-latent z.safetensors");
        first.flags(flags).flags(again).succeeds();
        latents.push(tensor(&folder.join("z.safetensors"), "latent").1);
        let mut remake = golden.command("generate --recipe v.mp4 -o again.mp4");
        remake.flags(again).current_dir(&folder).succeeds();
        assert!(read(&folder.join("again.mp4")) == read(&folder.join("v.mp4")));
    }
    let is_same = latents.windows(2).map(|pair| pair[0] == pair[1]);
    assert!(is_same.eq([false, false, true, false]));
    let recipe = command(&[&"inspect", &folder.join("v.mp4"), &"--json"]).prints_json();
    assert_eq!(recipe["version"], 3);
}

#[test]
fn noise_levels_that_unipc_cannot_tell_apart_are_refused() {
    let folder = Folder::new();
    let mut close = generate(&Golden::small().checkpoint());
    close.flags("--sampler unipc --sigmas 1,0.9999995");
    assert_refused(close.flag("-o", folder.join("v.y4m")), &["too close"]);
}

/// That file is never regenerated: every later release must open it. It came from a DMD folder whose
/// denoiser is all zeros, so each clean estimate is the step's input.
#[test]
fn a_version_3_artifact_still_has_its_sampler() {
    let bytes = unpacked("tests/golden/version-3.hvd.gz");
    let model = Model::from_artifact_bytes(bytes.clone()).unwrap();
    let described = json!(model.describe().unwrap());
    assert_eq!(described["format_version"], 3);
    assert_eq!(described["sampler"], "renoise");
    assert_eq!(described["timesteps"], json!([1000.0, 757.0, 522.0]));

    let mut job = Job::new(Clip::new(1, 16, 16).unwrap(), own_schedule(&model));
    job.placement = Placement::Fp32;
    let prompt = Embeddings::new(48, vec![1.0; 48]).unwrap();
    let latent = pipeline(model).denoise_seeded(&job, &prompt, 1, &Unwatched);
    // Three successive draws are one draw of three times the length.
    let draws = Clip::new(1, 48, 16).unwrap().noise(1);
    let mut expected = vec![0.0; draws.len() / 3];
    for (draw, sigma) in draws.chunks(expected.len()).zip([1.0, 0.757, 0.522]) {
        let mix = |(clean, noise): (&f32, &f32)| (1.0 - sigma) * clean + sigma * noise;
        expected = expected.iter().zip(draw).map(mix).collect();
    }
    assert_close("latent", &latent.unwrap(), &expected);

    for (field, value) in [
        ("/schedule/sampler", json!("unipc")),
        ("/schedule/sampler", json!("heun")),
        ("/schedule/steps/1/sigma", json!(2)),
        ("/declared/dmd_sigmas", json!([])),
    ] {
        let edited = with_manifest(&bytes, |all| *all.pointer_mut(field).unwrap() = value);
        let error = Model::from_artifact_bytes(edited).unwrap_err();
        assert_mentions(&error.to_string(), &["damaged"]);
    }
}
