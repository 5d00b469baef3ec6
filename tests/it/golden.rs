//! From checkpoint to video on every schedule, against upstream's outputs.

use std::{process::Command, sync::Arc};

use heterovdiff::{
    Job, Options, Pipeline, Placement,
    host::{Engine, Unwatched},
    wan::{Clip, Embeddings, Model, Sampling},
};
use heterovdiff_reference::{bounds, metrics::relative_l2};

use crate::support::{Golden, Run, gpu_cache, json, tensor};

const FINAL: &str = "step5.latent";

#[test]
fn fp32_matches_upstream_from_the_prompt_and_the_seed() {
    for golden in Golden::all() {
        let folder = tempfile::tempdir().unwrap();
        let mut command = golden.generate();
        command.args("--schedule fp32 -o v.safetensors --save-latent z.safetensors".split(' '));
        command.current_dir(&folder).succeeds();
        for (file, name, expected) in [("z", "latent", FINAL), ("v", "video", "video")] {
            let (shape, found) = tensor(&folder.path().join(format!("{file}.safetensors")), name);
            let (expected_shape, expected) = tensor(&golden.expected_file(), expected);
            assert_eq!(shape, expected_shape);
            let error = relative_l2(&found, &expected);
            assert!(error < bounds::FP32, "{name}: {error}");
        }
    }
}

#[test]
fn the_latent_is_within_its_bound_at_every_cut() {
    for golden in Golden::all() {
        let model = Arc::new(Model::open(golden.checkpoint()).unwrap());
        let [frames, width, height] = ["frames", "width", "height"].map(|key| golden.number(key));
        let clip = Clip::new(frames, width, height).unwrap();
        let mut job = Job::new(clip, model.schedule(&Sampling::default()).unwrap());
        let blocks = job.blocks(&model);
        let prompt = Embeddings::new(model.text_dim(), golden.expected("prompt_embeds")).unwrap();
        let (noise, expected) = (golden.expected("noise"), golden.expected(FINAL));
        let mut options = Options::default();
        options.gpu.cache = Some(gpu_cache());
        let mut pipeline = Pipeline::new(model, &options);
        let setup = pipeline.prepare(&job, &Unwatched).unwrap();
        assert_eq!(setup.no_gpu, None);
        assert!(setup.engines.keys().eq(&[Engine::Gpu, Engine::Npu]));

        let mut latent = |placement, cut| {
            (job.placement, job.cut) = (placement, cut);
            pipeline.denoise(&job, &prompt, &noise, &Unwatched).unwrap()
        };
        let cuts: Vec<_> = (0..=blocks)
            .map(|cut| latent(Placement::Pipeline, Some(cut)))
            .collect();
        assert!(latent(Placement::Npu, None) == cuts[0]);
        // The baseline of `bench stream` must do the whole work too.
        let split = latent(Placement::HeteroTensor, Some(blocks / 3));
        assert!(relative_l2(&split, &expected) < bounds::LATENT_GPU);
        assert!(latent(Placement::Gpu, None) == cuts[blocks]);
        assert!(
            cuts.windows(2).all(|pair| pair[0] != pair[1]),
            "a cut moved no block"
        );
        for (cut, latent) in cuts.iter().enumerate() {
            let bound = match cut {
                0 => bounds::LATENT_NPU,
                _ if cut == 5 || cut == (51 * blocks + 90) / 180 => bounds::LATENT_PAPER_CUT,
                _ => bounds::LATENT_GPU,
            };
            let error = relative_l2(latent, &expected);
            println!(
                "{}: cut {cut}: {:.2}%",
                golden.folder.display(),
                100.0 * error
            );
            assert!(error < bound, "cut {cut}: {error}");
        }
    }
}

#[test]
fn the_pipeline_writes_a_playable_video() {
    let (golden, folder) = (Golden::small(), tempfile::tempdir().unwrap());
    let mut command = golden.generate();
    command.args("--schedule pipeline --cut 5 -o boats.mp4 --report r.json".split(' '));
    assert!(
        command
            .current_dir(&folder)
            .succeeds()
            .starts_with("boats.mp4 (cut 5, ")
    );
    let stages = &json(&folder.path().join("r.json"))["videos"][0]["stages"];
    let engines = [0, 1].map(|stage| stages[stage]["engine"].as_str().unwrap());
    assert_eq!(engines, ["gpu", "npu"]);

    let mut probe = Command::new("ffprobe");
    probe.args("-v error -count_frames -of csv=p=0 -show_entries".split(' '));
    probe.args(["stream=codec_name,width,height,nb_read_frames", "boats.mp4"]);
    assert_eq!(
        probe.current_dir(&folder).succeeds().trim(),
        "h264,48,112,5"
    );
}

#[test]
fn without_opencl_it_says_so_and_runs_on_the_npu() {
    let (golden, folder) = (Golden::small(), tempfile::tempdir().unwrap());
    for flags in [
        "--cut 5",
        "--schedule gpu",
        "--schedule dp",
        "--gpu-process",
    ] {
        let mut command = golden.generate_speck(folder.path(), 1);
        command
            .args(flags.split(' '))
            .args(["-o", "a.y4m", "--json"]);
        // A loader that finds no driver.
        let output = command
            .env("OCL_ICD_VENDORS", folder.path())
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && stderr.contains("no GPU is available"),
            "{stderr}"
        );
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            (&report["schedule"], &report["videos"][0]["cut"]),
            (&"npu".into(), &0.into())
        );
    }
}

#[test]
fn a_cut_may_fall_between_the_two_passes_of_a_guided_step() {
    let (golden, folder) = (Golden::small(), tempfile::tempdir().unwrap());
    let latent = |flags: &str| {
        let mut command = golden.generate_speck(folder.path(), 1);
        command
            .args(flags.split(' '))
            .args(["-o", "a.y4m", "--save-latent", "z.safetensors"]);
        command.succeeds();
        tensor(&folder.path().join("z.safetensors"), "latent").1
    };
    let expected = latent("--schedule fp32 --guidance 3 --negative-prompt rain");
    let found = latent("--cut 4 --guidance 3 --negative-prompt rain");
    let (error, effect) = (
        relative_l2(&found, &expected),
        relative_l2(&latent("--schedule fp32"), &expected),
    );
    assert!(
        error < 2.0 * bounds::LATENT_GPU && effect > 3.0 * error,
        "{error} beside {effect}"
    );
}
