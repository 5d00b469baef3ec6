//! LoRAs that are added to an artifact, against the same ones merged into its checkpoint in FP32.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use heterovdiff::host::Unwatched;
use heterovdiff::wan::{Clip, ConvertOptions, Embeddings, Lora, Model};
use heterovdiff::{Job, Options, Pipeline, Placement, Precision};
use heterovdiff_reference::{Rng, bounds, metrics::relative_l2};

use super::super::files::{Tensor, Tensors, load, single_expert};
use super::super::{converted, static_scales};
use super::{KINDS, golden, loras_of, open_with};
use crate::checkpoints::artifact::with_manifest;
use crate::support::*;

/// Where a model's blocks run.
pub type Engine = (Placement, Precision);

pub const FP32: Engine = (Placement::Fp32, Precision::F16);
const NPU_F16: Engine = (Placement::Npu, Precision::F16);
pub const ENGINES: [Engine; 4] = [
    NPU_F16,
    (Placement::Npu, Precision::Int16),
    (Placement::Npu, Precision::Int8),
    (Placement::Gpu, Precision::F16),
];

/// 64 tokens, from which on the NPU's integer precisions use integers throughout.
fn small_clip() -> Clip {
    Clip::new(1, 128, 128).unwrap()
}

pub fn pipeline_at(model: Arc<Model>, precision: Precision) -> Pipeline {
    let mut options = Options::default();
    options.npu_precision = precision;
    options.gpu.cache = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu"));
    Pipeline::new(model, &options)
}

/// A checkpoint, its artifact, and a video to make of them.
pub struct Pair {
    pub folder: Folder,
    pub checkpoint: PathBuf,
    pub artifact: PathBuf,
    clip: Clip,
    prompt: Embeddings,
    seed: u64,
}

impl Pair {
    fn new(folder: Folder, checkpoint: PathBuf, steps: &str, clip: Clip, prompt: &str) -> Self {
        Self {
            artifact: folder.write("model.hvd", converted(&[&checkpoint, &steps])),
            prompt: encoded(&open_with(&checkpoint, &[]), prompt),
            folder,
            checkpoint,
            clip,
            seed: 7,
        }
    }

    pub fn dcm() -> Self {
        let (golden, clip) = (Golden::small(), small_clip());
        Self::new(
            Folder::new(),
            golden.checkpoint(),
            "--guidance=1",
            clip,
            golden.prompt(),
        )
    }

    fn one_expert() -> Self {
        let (folder, clip) = (Folder::checkpoint(&single_expert()), small_clip());
        let checkpoint = folder.to_path_buf();
        Self::new(
            folder,
            checkpoint,
            "--steps=4",
            clip,
            Golden::small().prompt(),
        )
    }

    fn latent(&self, model: Model, (placement, precision): Engine) -> Vec<f32> {
        let mut sampling = heterovdiff::wan::Sampling::default();
        sampling.steps = (!model.is_artifact() && model.experts().len() == 1).then_some(4);
        let mut job = Job::new(self.clip, model.schedule(&sampling).unwrap());
        job.placement = placement;
        let mut pipeline = pipeline_at(Arc::new(model), precision);
        (pipeline.denoise(&job, &self.prompt, &self.clip.noise(self.seed), &Unwatched)).unwrap()
    }

    pub fn merged(&self, loras: &[Lora]) -> Vec<f32> {
        self.latent(open_with(&self.checkpoint, loras), FP32)
    }

    pub fn added(&self, loras: &[Lora], engine: Engine) -> Vec<f32> {
        self.latent(open_with(&self.artifact, loras), engine)
    }

    /// Prints the errors without the LoRAs, and with them on each engine.
    fn check(&self, name: &str, loras: &[Lora], engines: &[Engine]) {
        let expected = self.merged(loras);
        let without = relative_l2(&self.added(&[], FP32), &expected);
        let error = |&engine| relative_l2(&self.added(loras, engine), &expected);
        let errors = Vec::from_iter(engines.iter().map(error));
        let percents = Vec::from_iter(errors.iter().map(|error| 100.0 * error));
        println!(
            "{name}: without {:.0}%, with {percents:.2?}%",
            100.0 * without
        );
        assert!(without > 4.0 * bounds::LATENT_GPU, "{name} is too weak");
        assert!(
            errors.windows(2).all(|two| two[0] != two[1]),
            "an engine changed no bit"
        );
        assert!(
            errors.iter().all(|&error| error < bounds::LATENT_GPU),
            "{name}"
        );
    }
}

#[test]
fn each_kind_is_within_the_bound() {
    let pair = Pair::dcm();
    for kind in KINDS {
        pair.check(kind, &loras_of(kind), &[FP32]);
    }
}

#[test]
fn stacked_kinds_are_within_the_bound_on_every_engine() {
    let kinds = "lycoris_lokr+peft_dora+comfy_diff";
    for pair in [Pair::one_expert(), Pair::dcm()] {
        pair.check(kinds, &loras_of(kinds), &ENGINES);
    }
}

#[test]
#[ignore = "makes 150 latents"]
fn each_kind_is_within_the_bound_on_every_engine() {
    let engines = [&[FP32], &ENGINES[..]].concat();
    println!("{engines:?}");
    for pair in [Pair::one_expert(), Pair::dcm()] {
        for kind in KINDS {
            pair.check(kind, &loras_of(kind), &engines);
        }
    }
}

#[test]
fn factors_far_outside_fp16_are_balanced() {
    let (pair, mut lora) = (Pair::dcm(), super::lora());
    for (key, tensor) in lora.iter_mut().filter(|(key, _)| !key.ends_with("alpha")) {
        let by = if key.contains("lora_down") { 1e7 } else { 1e-7 };
        tensor.values.iter_mut().for_each(|value| *value *= by);
    }
    let file = pair.folder.save("lora.safetensors", &lora);
    pair.check("lopsided", &[Lora::new(file, 0.75)], &ENGINES);
}

/// A seeded LoRA of `rank`, or else a LoKr, on every projection of a checkpoint.
fn seeded_everywhere(checkpoint: &Path, rank: Option<usize>) -> Tensors {
    let (mut lora, mut rng) = (Tensors::new(), Rng::new(3));
    for (name, weights) in load(&checkpoint.join("transformer")) {
        let (Some(layer), &[outputs, inputs]) = (name.strip_suffix(".weight"), &weights.shape[..])
        else {
            continue;
        };
        let parts = match rank {
            _ if !layer.starts_with("blocks.") || layer.contains("lora") => continue,
            Some(rank) => [("lora_A", [rank, inputs]), ("lora_B", [outputs, rank])],
            None => [("lokr_w1", [4, 4]), ("lokr_w2", [outputs / 4, inputs / 4])],
        };
        for (part, shape) in parts {
            let values = rng.gaussians(shape[0] * shape[1], 0.0, 0.1);
            lora.insert(format!("{layer}.{part}"), Tensor::new(&shape, values));
        }
    }
    lora
}

/// The trained model makes more of an engine's rounding than the seeded one does, with any weights.
#[test]
#[ignore = "makes 180 latents of the toy model"]
fn on_the_toy_model_adding_is_as_accurate_as_converting() {
    const SEEDS: u64 = 9;
    let (checkpoint, clip) = (
        in_repository("demo/DCM_WAN"),
        Clip::new(17, 128, 128).unwrap(),
    );
    let mut pair = Pair::new(
        Folder::new(),
        checkpoint,
        "--guidance=1",
        clip,
        "a red ball moving up",
    );
    for (name, rank, strength) in [("LoRA", Some(8), 0.7), ("LoKr", None, 2.0)] {
        let file = pair
            .folder
            .save(name, &seeded_everywhere(&pair.checkpoint, rank));
        let loras = [Lora::new(file, strength)];
        let mut errors = Vec::new();
        for seed in 0..SEEDS {
            pair.seed = seed;
            let expected = pair.merged(&loras);
            let mut latents = vec![pair.added(&[], FP32)];
            for engine in ENGINES {
                latents.push(pair.added(&loras, engine));
                latents.push(pair.latent(open_with(&pair.checkpoint, &loras), engine));
            }
            errors.push(Vec::from_iter(
                latents.iter().map(|it| 100.0 * relative_l2(it, &expected)),
            ));
        }
        let median = |column: usize| {
            let mut values = Vec::from_iter(errors.iter().map(|row| row[column]));
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        println!("{name}: without {:.0}%", median(0));
        for (index, engine) in ENGINES.iter().enumerate() {
            let [added, converted] = [1, 2].map(|column| median(2 * index + column));
            println!("{engine:?}: added {added:.2}%, converted {converted:.2}%");
            assert!(added < 1.5 * converted && 4.0 * added < median(0));
        }
    }
}

/// The DoRA must also scale the LoRAs in the stored adapters, and some LoKrs find no room there.
#[test]
fn a_converted_artifact_holds_its_loras_and_takes_more() {
    let mut pair = Pair::dcm();
    let first = loras_of("comfy_diff+peft_patterns");
    let (model, file) = (
        open_with(&pair.artifact, &first),
        pair.folder.join("again.hvd"),
    );
    let go_on = |_| std::ops::ControlFlow::Continue(());
    model
        .write_artifact(&file, &ConvertOptions::default(), go_on)
        .unwrap();
    let before = pair.latent(model, NPU_F16);
    pair.artifact = file;
    assert!(pair.added(&[], NPU_F16) == before);

    let mut more = loras_of("comfy_dora_rows");
    more.extend(vec![Lora::new(golden("lycoris_lokr"), 0.1); 9]);
    let model = open_with(&pair.artifact, &more);
    assert_mentions(&model.warnings().concat(), &["rounded", "10 layers"]);
    let added = Vec::from_iter(model.loras().iter().map(|lora| lora.added));
    assert_eq!(added[..3], [false, false, true]);
    let error = relative_l2(
        &pair.added(&more, FP32),
        &pair.merged(&[first, more].concat()),
    );
    println!("{:.2}%", 100.0 * error);
    assert!(error < bounds::LATENT_GPU, "{error}");
}

/// The command `line` in `pair`'s folder, where `ink` is a LoRA.
fn run_in(pair: &Pair, line: &str) -> Command {
    let ink = read(&golden("lycoris_lokr"));
    pair.folder.write("ink", ink);
    let mut command = heterovdiff(line);
    command
        .flag("--text-encoder", &pair.checkpoint)
        .current_dir(&pair.folder);
    command
}

const SPECK: &str = "--prompt a --frames 1 --width 16 --height 16";

#[test]
fn a_recipe_tells_added_loras_from_those_that_the_artifact_holds() {
    let pair = Pair::dcm();
    let mut convert = run_in(&pair, "convert model.hvd -o held.hvd");
    convert.flag("--lora", golden("comfy_diff")).succeeds();
    let video = |strength: f32| {
        let flags = format!("{SPECK} --schedule fp32 --lora ink:{strength} --resume -o v.mp4");
        run_in(&pair, "generate --model held.hvd")
            .flags(&flags)
            .succeeds();
        read(&pair.folder.join("v.mp4"))
    };
    let [weak, strong] = [0.5, 2.0].map(video);
    assert!(weak != strong, "--resume kept the old strength");
    let recipe = heterovdiff("inspect --json")
        .arg(pair.folder.join("v.mp4"))
        .prints_json();
    assert!(recipe["loras"][0].get("added").is_none() && recipe["loras"][1]["added"] == true);

    let remake = || {
        run_in(
            &pair,
            "generate --model held.hvd --recipe v.mp4 -o again.mp4",
        )
    };
    remake().flags("--lora ink:0.5").refuses(&["LoRAs"]);
    remake().succeeds();
    assert!(read(&pair.folder.join("again.mp4")) == strong);
}

#[test]
fn static_scales_must_be_calibrated_with_the_loras() {
    let pair = Pair::dcm();
    let calibrated = |flags: &str| {
        run_in(&pair, "calibrate -o scales.hvd --sigmas 1")
            .flags(SPECK)
            .flags(flags)
            .succeeds();
        let file = pair.folder.join("model.hvd");
        std::fs::rename(pair.folder.join("scales.hvd"), &file).unwrap();
        static_scales(&open_with(&file, &[]), 3)
    };
    let plain = calibrated("--model model.hvd");
    assert!(!open_with(&pair.artifact, &loras_of("peft_dora")).is_calibrated());
    let mut generate = run_in(&pair, "generate --model model.hvd --lora ink -o v.mp4");
    generate
        .flags(SPECK)
        .flags("--schedule gpu --static-scales");
    generate.refuses(&["calibrate", "LoRAs"]);
    let adapted = calibrated("--model model.hvd --lora ink");
    assert!(adapted != plain && adapted.iter().all(|&scale| scale > 0.0));
}

#[test]
fn compare_gives_its_artifact_the_same_loras() {
    let pair = Pair::dcm();
    let mut convert = run_in(&pair, "convert --lora ink -o merged.hvd");
    convert.arg(&pair.checkpoint).succeeds();
    // The first release merged LoRAs without listing them.
    let unlisted = with_manifest(&read(&pair.folder.join("merged.hvd")), |manifest| {
        manifest.as_object_mut().unwrap().remove("loras").unwrap();
    });
    pair.folder.write("old.hvd", unlisted);
    for artifact in ["model.hvd", "merged.hvd", "old.hvd"] {
        let mut compare = run_in(&pair, "compare --lora ink --json --sigmas 1,0.9");
        compare.flags("--prompt a --frames 5 --width 48 --height 32");
        compare
            .flag("--model", &pair.checkpoint)
            .flag("--artifact", artifact);
        let error = compare.prints_json()["paths"]["npu"]["latent"].number();
        assert!(error < bounds::LATENT_GPU, "{artifact}: {error}");
    }
    let mut weaker = run_in(
        &pair,
        "compare --lora ink:0.5 --artifact merged.hvd --prompt a",
    );
    weaker
        .flag("--model", &pair.checkpoint)
        .refuses(&["strength [1.0], not [0.5]"]);
    let mut twice = run_in(&pair, "convert merged.hvd --lora ink:0.5 -o twice.hvd");
    twice.warns(&["already holds ink at strength 1"]);
}
