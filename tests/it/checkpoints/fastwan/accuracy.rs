//! Every path against PyTorch's latents.

use heterovdiff::host::Unwatched;
use heterovdiff::{Job, Options, Pipeline, Placement, Precision};
use heterovdiff_reference::{bounds, metrics::relative_l2};

use super::*;
use crate::checkpoints::converted;
use crate::golden::hetero_tensor;

#[track_caller]
fn assert_within_bound(set: &Set, path: &str, latent: &[f32]) {
    let error = relative_l2(latent, &set.expected("latent"));
    println!("{}: {path}: {:.2}%", set.folder.display(), 100.0 * error);
    assert!(error < bounds::LATENT_GPU, "{path}: {error}");
}

fn denoise(
    set: &Set,
    pipeline: &mut Pipeline,
    placement: Placement,
    cut: Option<usize>,
) -> Vec<f32> {
    let (model, seed) = (pipeline.model(), set.number("seed") as u64);
    let (mut job, prompt) = (Job::new(set.clip(), own_schedule(model)), set.prompt(model));
    (job.placement, job.cut) = (placement, cut);
    assert_eq!(
        pipeline.prepare(&job, &Unwatched).unwrap().placement,
        placement
    );
    let latent = pipeline.denoise_seeded(&job, &prompt, seed, &Unwatched);
    latent.unwrap()
}

#[test]
fn fp32_matches_pytorch_with_no_flags_and_dense_at_a_sparsity_of_0() {
    for set in Set::all() {
        for (name, flags) in [("latent", ""), ("latent_dense", "--sparsity 0")] {
            let latent = set.latent(&set.model, &format!("--schedule fp32 {flags}"));
            assert_close(name, &latent, &set.expected(name));
        }
        let apart = relative_l2(&set.expected("latent_dense"), &set.expected("latent"));
        assert!(
            apart > 2.0 * bounds::LATENT_GPU,
            "dense would pass: {apart}"
        );
    }
}

#[test]
fn a_model_without_gates_is_dense_unless_asked_and_then_has_the_fine_part_alone() {
    let (set, plain) = (Set::own(), folder_of(&without(&gated(), GATE)));
    for (name, flags) in [("latent_dense", ""), ("latent_ungated", "--sparsity 0.5")] {
        let latent = set.latent(&plain, &format!("--schedule fp32 {flags}"));
        assert_close(name, &latent, &set.expected(name));
    }
}

#[test]
fn every_cut_is_within_its_bound() {
    for set in Set::all() {
        let mut pipeline = pipeline(Model::open(&set.model).unwrap());
        let blocks = 3 * pipeline.model().blocks();
        let at = |cut| denoise(&set, &mut pipeline, Placement::Pipeline, Some(cut));
        let cuts = Vec::from_iter((0..=blocks).map(at));
        for (cut, latent) in cuts.iter().enumerate() {
            assert_within_bound(&set, &format!("cut {cut}"), latent);
        }
        assert!(cuts.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!(pipeline.copied_bytes(), 0);
    }
}

/// The default is that of cut 0.
#[test]
fn the_npu_s_other_precisions_are_within_the_bound() {
    for set in Set::all() {
        for precision in [Precision::F16, Precision::Int8] {
            let mut options = Options::default();
            options.npu_precision = precision;
            let mut pipeline = Pipeline::new(Model::open(&set.model).unwrap().into(), &options);
            let latent = denoise(&set, &mut pipeline, Placement::Npu, None);
            assert_within_bound(&set, &precision.to_string(), &latent);
        }
    }
}

#[test]
fn an_artifact_and_a_gpu_process_change_no_bit() {
    let (set, folder) = (Set::own(), Folder::new());
    let artifact = folder.write("fastwan.hvd", converted(&[&set.model]));
    let latent = set.latent(&artifact, "--cut 3 --gpu-process");
    assert!(latent == set.latent(&set.model, "--cut 3"));
}

#[test]
fn a_measured_cut_and_the_split_baseline_are_sparse_too() {
    let set = Set::own();
    let mut pipeline = pipeline(Model::open(&set.model).unwrap());
    let measured = denoise(&set, &mut pipeline, Placement::Pipeline, None);
    assert_within_bound(&set, "measured cut", &measured);
    hetero_tensor::split_gemms(&mut pipeline, 1.0 / 3.0).unwrap();
    let split = denoise(&set, &mut pipeline, Placement::Npu, None);
    assert_within_bound(&set, "split GEMMs", &split);
}

#[test]
fn calibration_sees_sparse_attention() {
    let (model, folder) = (checkpoint(), Folder::new());
    let scales = |flags| {
        let mut calibrate = speck("calibrate --json -o c.hvd", &model, &folder);
        calibrate.flags(flags).prints_json()["scales"][0].clone()
    };
    let [dense, sparse] = ["--sparsity 0", ""].map(scales);
    // Of the inputs of the keys' projection, and of the one that follows attention.
    assert!(sparse[1].number() > 0.0 && sparse[3] != dense[3]);

    let latent = |flags| {
        let mut generate = speck("generate", "c.hvd".as_ref(), &folder);
        let [latent, _] = generate
            .flag("--text-encoder", &model)
            .flags(flags)
            .generates();
        latent
    };
    let expected = latent("--schedule fp32");
    let error = relative_l2(&latent("--schedule gpu --static-scales"), &expected);
    let effect = relative_l2(&latent("--schedule fp32 --sparsity 0"), &expected);
    assert!(3.0 * error < effect, "{error} beside {effect}");
}
