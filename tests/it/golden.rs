//! From checkpoint to video on every schedule, against upstream's outputs.

use heterovdiff::{
    Job, Placement,
    host::{Engine, Unwatched},
    wan::Embeddings,
};
use heterovdiff_reference::{bounds, metrics::relative_l2};

use crate::support::*;

#[path = "../../src/commands/bench/stream/hetero_tensor.rs"]
pub mod hetero_tensor;

const FINAL: &str = "step5.latent";

#[test]
fn fp32_matches_upstream_from_the_prompt_and_the_seed() {
    for golden in Golden::all() {
        let folder = Folder::new();
        let mut command = golden.generate();
        command.flags("--schedule fp32 -o v.safetensors --save-latent z.safetensors");
        command.current_dir(&folder).succeeds();
        for (file, name, expected) in [("z", "latent", FINAL), ("v", "video", "video")] {
            let (shape, found) = tensor(&folder.join(format!("{file}.safetensors")), name);
            let (expected_shape, expected) = tensor(&golden.expected_file(), expected);
            assert_eq!(shape, expected_shape);
            assert_close(name, &found, &expected);
        }
    }
}

#[test]
fn the_latent_is_within_its_bound_at_every_cut() {
    for golden in Golden::all() {
        let (model, name) = (golden.model(), golden.folder.display());
        let mut job = Job::new(golden.clip(), own_schedule(&model));
        let blocks = job.blocks(&model);
        let prompt = Embeddings::new(model.text_dim(), golden.expected("prompt_embeds")).unwrap();
        let (noise, expected) = (golden.expected("noise"), golden.expected(FINAL));
        let mut pipeline = pipeline(model);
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
            println!("{name}: cut {cut}: {:.2}%", 100.0 * error);
            assert!(error < bound, "cut {cut}: {error}");
        }

        // The baseline of `bench stream` must do the whole work too.
        hetero_tensor::split_gemms(&mut pipeline, 1.0 / 3.0).unwrap();
        (job.placement, job.cut) = (Placement::Npu, None);
        let split = pipeline.denoise(&job, &prompt, &noise, &Unwatched).unwrap();
        assert!(split != cuts[0] && relative_l2(&split, &expected) < bounds::LATENT_GPU);
    }
}

#[test]
fn the_pipeline_writes_a_playable_video() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let mut command = golden.generate();
    command.flags("--schedule pipeline --cut 5 -o boats.mp4 --report r.json");
    let printed = command.current_dir(&folder).succeeds();
    assert!(printed.starts_with("boats.mp4 (cut 5, "), "{printed}");
    let stages = &json(&folder.join("r.json"))["videos"][0]["stages"];
    let engines = [0, 1].map(|stage| stages[stage]["engine"].text());
    assert_eq!(engines, ["gpu", "npu"]);

    let found = probe(
        &folder.join("boats.mp4"),
        "codec_name,width,height,nb_read_frames",
    );
    assert_eq!(found, "h264,48,112,5");
}

#[test]
fn without_opencl_it_says_so_and_runs_on_the_npu() {
    let (golden, folder) = (Golden::small(), Folder::new());
    for flags in [
        "--cut 5",
        "--schedule gpu",
        "--schedule dp",
        "--gpu-process",
    ] {
        let mut command = golden.generate_speck(&folder, 1);
        command.flags(flags).flags("-o a.y4m --json");
        // A loader that finds no driver.
        command.env("OCL_ICD_VENDORS", &folder);
        let report = command.warns(&["no GPU is available"]);
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert_eq!(report["schedule"], "npu");
        assert_eq!(report["videos"][0]["cut"], 0);
    }
}

#[test]
fn a_cut_may_fall_between_the_two_passes_of_a_guided_step() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let latent = |flags: &str| {
        let mut command = golden.generate_speck(&folder, 1);
        let [latent, _] = command.flags(flags).generates();
        latent
    };
    let expected = latent("--schedule fp32 --guidance 3 --negative-prompt rain");
    let found = latent("--cut 4 --guidance 3 --negative-prompt rain");
    let error = relative_l2(&found, &expected);
    let effect = relative_l2(&latent("--schedule fp32"), &expected);
    assert!(
        error < 2.0 * bounds::LATENT_GPU && effect > 3.0 * error,
        "{error} beside {effect}"
    );
}
