//! Decoders with layers that INT8 alone serves badly, and the sample of format version 2.

use std::path::Path;

use heterovdiff::wan::Model;
use heterovdiff::wan::decoder::Decoder;
use heterovdiff_layout::decoder::{ConvWeights, DecodeError, Program};
use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB};
use heterovdiff_reference::{Rng, metrics::psnr};
use serde_json::json;

use super::artifact::unpacked;
use super::files::{WEIGHTS, load};
use super::synthetic::{MICRO, Sizes};
use super::{command, converted};
use crate::support::*;

const LEAST_COSINE: f64 = 0.9999;
const TIME_CONVS: [&str; 2] = [
    "decoder.up_blocks.0.upsamplers.0.time_conv",
    "decoder.up_blocks.1.upsamplers.0.time_conv",
];

/// Whether the weight of this name and shape is that of a temporal convolution.
type Reading = fn(&str, &[usize]) -> bool;

const DOUBLES_THE_FRAMES: Reading = |name, _| name.contains("time_conv");
const SEES_THREE_FRAMES: Reading = |_, shape| shape.len() == 5 && shape[2] == 3;

/// A seeded checkpoint in which one weight of each output channel of those convolutions is 100 times
/// the largest of the rest.
fn with_outliers(is_temporal: Reading) -> Folder {
    edited(&NARROW, is_temporal, |row, at| row[at] = 100.0 * peak(row))
}

fn peak(row: &[f32]) -> f32 {
    row.iter().fold(0.0, |peak, weight| weight.abs().max(peak))
}

/// `edit` gets each output channel's weights, and a seeded place among them. The channel then gets its
/// norm back, so that the picture stays in range.
fn edited(sizes: &Sizes, is_temporal: Reading, edit: fn(&mut [f32], usize)) -> Folder {
    let (folder, _) = sizes.write();
    let (mut tensors, mut rng) = (load(&folder.join("vae")), Rng::new(1));
    for (name, tensor) in &mut tensors {
        if !name.ends_with(".weight") || !is_temporal(name, &tensor.shape) {
            continue;
        }
        let depth = tensor.values.len() / tensor.shape[0];
        for row in tensor.values.chunks_mut(depth) {
            let norm = |row: &[f32]| row.iter().map(|w| w * w).sum::<f32>().sqrt();
            let before = norm(row);
            edit(row, rng.below(depth));
            let shrink = before / norm(row);
            row.iter_mut().for_each(|weight| *weight *= shrink);
        }
    }
    folder.save(&format!("vae/{WEIGHTS}"), &tensors);
    folder
}

const NARROW: Sizes = Sizes {
    vae_dim: 8,
    vae_resnets: 1,
    ..MICRO
};

/// The lowest cosine of any layer in the bytes that the NPU and the GPU read.
fn worst_cosine(stored: &Decoder, exact: &Decoder) -> f64 {
    let mut words = vec![0_u32; stored.program().weights_len() / 4];
    let region = bytemuck::cast_slice_mut(&mut words);
    stored.fill_weights(region).unwrap();
    let dot = |a: &ConvWeights, b: &ConvWeights| -> f64 {
        let pairs = a.matrix.iter().zip(&b.matrix);
        pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    let layers = stored.program().load_weights(region).unwrap().into_iter();
    let layers = layers.zip(exact.fp32_weights().unwrap());
    let layers = layers.filter(|(_, exact)| !exact.matrix.is_empty());
    let cosines = layers.map(|(a, b)| dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt());
    cosines.min_by(f64::total_cmp).unwrap()
}

#[test]
fn every_layer_keeps_its_cosine_beside_outliers() {
    for (reading, refined) in [(DOUBLES_THE_FRAMES, 2), (SEES_THREE_FRAMES, 16)] {
        let checkpoint = with_outliers(reading);
        let file = checkpoint.join("model.hvd");
        command(&[&"convert", &checkpoint, &"-o", &file]).prints(&TIME_CONVS);
        let report = command(&[&"inspect", &file, &"--json"]).prints_json();
        assert_eq!(report["format_version"], 2);
        assert_eq!(report["refined_layers"].items().len(), refined);
        assert!(converted(&[&file]) == read(&file));

        let open = |path: &Path| Model::open(path).unwrap().decoder().unwrap();
        let exact = open(&checkpoint);
        let [plain, direct, stored] = [&open(&checkpoint).unrefined(), &exact, &open(&file)]
            .map(|decoder| worst_cosine(decoder, &exact));
        println!("{refined} layers refined: the worst cosine goes from {plain} to {stored}");
        assert!(plain < LEAST_COSINE && stored >= LEAST_COSINE && direct == stored);
    }
}

/// Trained convolutions have such tails, and refining them all would double the decode.
#[test]
fn layers_that_only_just_miss_the_cosine_stay_as_they_are() {
    let checkpoint = edited(&NARROW, SEES_THREE_FRAMES, |row, at| {
        row[at] = 5.0 * peak(row)
    });
    let decoder = Model::open(&checkpoint).unwrap().decoder().unwrap();
    let cosine = worst_cosine(&decoder, &decoder);
    assert!((0.9995..LEAST_COSINE).contains(&cosine), "{cosine}");
    assert!(decoder.program().refined().is_empty());
}

fn decoded(model: &Path, engine: &str) -> Vec<f32> {
    let folder = Folder::new();
    let [latent, video] = ["latent.safetensors", "video.safetensors"].map(|name| folder.join(name));
    let values = Rng::new(2).gaussians(16 * 2 * 2 * 2, 0.0, 1.0);
    write_tensor(&latent, "latent", &[1, 16, 2, 2, 2], &values);
    command(&[&"decode", &"--model", &model, &"--latent", &latent])
        .flags(&format!("--npu model --decode-on {engine} -o"))
        .arg(&video)
        .succeeds();
    tensor(&video, "video").1
}

/// The artifact of a checkpoint whose weights are INT8 already.
fn with_plain_int8(checkpoint: &Folder) -> Vec<u8> {
    let mut tensors = load(&checkpoint.join("vae"));
    let weights = tensors.iter_mut();
    for (_, tensor) in
        weights.filter(|(name, _)| name.ends_with(".weight") && name.starts_with("decoder"))
    {
        let depth = tensor.values.len() / tensor.shape[0];
        for row in tensor.values.chunks_mut(depth) {
            let scale = peak(row) / 127.0;
            row.iter_mut()
                .for_each(|w| *w = (*w / scale).round() * scale);
        }
    }
    let vae = checkpoint.save("plain.safetensors", &tensors);
    converted(&[checkpoint, &"--vae", &vae])
}

#[test]
fn each_engine_gains_from_refined_layers() {
    let checkpoint = with_outliers(SEES_THREE_FRAMES);
    let plain = checkpoint.write("plain.hvd", with_plain_int8(&checkpoint));
    let refined = checkpoint.write("refined.hvd", converted(&[&checkpoint]));
    let exact = decoded(&checkpoint, "cpu");
    for (engine, bound) in [
        ("cpu", DECODER_NPU_DB),
        ("npu", DECODER_NPU_DB),
        ("gpu", DECODER_GPU_DB),
    ] {
        let [before, after] = [&plain, &refined].map(|file| psnr(&decoded(file, engine), &exact));
        println!("{engine}: {before:.1} dB, and {after:.1} dB refined");
        assert!(after >= bound && after > before + 3.0, "{engine}");
    }
}

/// Its VAE is that of `tests/golden/version-2.hvd.gz`, whose denoiser is all zeros.
fn source_of_version_2() -> Folder {
    let sizes = Sizes {
        blocks: 1,
        vae_dim: 2,
        ..NARROW
    };
    // With so few weights, only the worst rounding needs more bits.
    edited(&sizes, DOUBLES_THE_FRAMES, |row, at| {
        row.iter_mut().for_each(|weight| *weight = weight.signum());
        row[at] = 260.0;
    })
}

/// That file is never regenerated: every later release must open it.
#[test]
fn a_version_2_artifact_still_gives_its_checkpoints_frames() {
    let checkpoint = source_of_version_2();
    let file = checkpoint.write("old.hvd", unpacked("tests/golden/version-2.hvd.gz"));
    let report = command(&[&"inspect", &file, &"--json"]).prints_json();
    assert_eq!(report["format_version"], 2);
    assert_eq!(report["refined_layers"], json!(TIME_CONVS));
    let [stored, exact] = [&*file, &checkpoint].map(|path| Model::open(path).unwrap().decoder());
    assert!(worst_cosine(&stored.unwrap(), &exact.unwrap()) >= LEAST_COSINE);
    let on_cpu = decoded(&file, "cpu");
    assert!(psnr(&decoded(&file, "npu"), &on_cpu) >= DECODER_NPU_DB);
    // With as few as two channels, the layers that are plain INT8 cost more than usual.
    assert!(psnr(&on_cpu, &decoded(&checkpoint, "cpu")) >= 35.0);
}

#[test]
fn a_stored_program_states_the_version_that_it_needs() {
    let plain = Decoder::open(taehv()).unwrap().program().clone();
    let refined = plain.clone().with_refined(|op| op == 1);
    let with_version = |program: &Program, version| {
        let mut bytes = program.to_bytes();
        bytes[4] = version;
        Program::from_bytes(&bytes)
    };
    assert_eq!([plain.to_bytes()[4], refined.to_bytes()[4]], [1, 2]);
    assert_eq!(with_version(&refined, 2).unwrap(), refined);
    assert!(matches!(
        with_version(&refined, 1),
        Err(DecodeError::Program(_))
    ));
    assert!(matches!(
        with_version(&plain, 3),
        Err(DecodeError::Version(3))
    ));
}

#[test]
fn a_recipe_says_whether_layers_were_refined() {
    let checkpoint = with_outliers(DOUBLES_THE_FRAMES);
    let generate = |line: &str| {
        let mut generate = command(&[&"generate", &"-q", &"--model", &checkpoint]);
        generate.flag("--embeds", Golden::small().expected_file());
        generate
            .current_dir(&checkpoint)
            .flags(line)
            .exits_with(&[0])
    };
    let video = |name: &str| checkpoint.join(name).with_extension("safetensors");
    let flags = "--frames 5 --width 16 --height 16 --steps 1 --schedule npu --decode-on npu";
    generate(&format!("{flags} --npu-precision f16 -o new.safetensors"));
    // As it was written before any layer was refined.
    let (key, mut bytes) = (br#"\"refined\":true,"#, read(&video("new")));
    let at = bytes.windows(key.len()).position(|found| found == key);
    bytes[at.unwrap()..][..key.len()].fill(b' ');
    checkpoint.write("old.safetensors", bytes);
    for (name, is_refined) in [("new", true), ("old", false)] {
        let [_, notices] = generate(&format!("--recipe {name}.safetensors -o again.safetensors"));
        let [first, again] = ["new", "again"].map(|name| tensor(&video(name), "video").1);
        assert_eq!(first == again, is_refined, "{notices}");
    }
}
