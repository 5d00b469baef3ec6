//! Sizes, and values that are not finite.

use std::sync::Arc;

use heterovdiff::host::Unwatched;
use heterovdiff::wan::{Clip, Sampling, read_latent};
use heterovdiff::{Job, Pipeline};

use super::assert_refused;
use super::files::{Tensor, Tensors, load, small_part};
use super::sampling::generate;
use crate::support::*;

#[test]
fn sizes_are_refused_before_loading_with_the_nearest() {
    let folder = Folder::new();
    let cases = [
        ("--frames=0", "the nearest is 1"),
        ("--frames=15", "13 and 17"),
        ("--frames=16", "13 and 17"),
        ("--frames=48", "45 and 49"),
        ("--frames=18446744073709551615", "the nearest is 4093"),
        ("--frames=4093", "at this size is 669"),
        ("--width=854", "848 and 864"),
        ("--height=1080", "1072 and 1088"),
        ("--width=0", "the nearest is 16"),
        ("--height=100000", "the nearest is 4096"),
    ];
    for (flag, nearest) in cases {
        let mut generate = heterovdiff("generate --model absent --prompt=a -o video.y4m");
        assert_refused(generate.arg(flag).current_dir(&folder), &[nearest]);
    }
}

#[test]
fn valid_counts_give_exactly_that_many_frames() {
    let output = Folder::new();
    let video = output.join("video.safetensors");
    for frames in [1, 5, 17] {
        let mut generate = Golden::small().command("generate");
        generate.flag("-o", &video);
        generate.flags("--prompt=a --schedule=fp32 --width=16 --height=32");
        generate.arg(format!("--frames={frames}")).succeeds();
        assert_eq!(tensor(&video, "video").0, [1, 3, frames, 32, 16]);
    }
}

#[test]
fn each_size_in_one_process_equals_a_fresh_run() {
    let model = Arc::new(Golden::small().model());
    let prompt = encoded(&model, "A cat");
    let mut sampling = Sampling::default();
    sampling.steps = Some(2);
    let fresh = || pipeline(Arc::clone(&model));
    let run = |pipeline: &mut Pipeline, clip: Clip| {
        let mut job = Job::new(clip, model.schedule(&sampling).unwrap());
        job.cut = Some(5);
        assert_eq!(pipeline.prepare(&job, &Unwatched).unwrap().no_gpu, None);
        pipeline
            .denoise(&job, &prompt, &clip.noise(1), &Unwatched)
            .unwrap()
    };
    let clips =
        [(5, 48, 32), (17, 48, 32), (5, 32, 48)].map(|(f, w, h)| Clip::new(f, w, h).unwrap());
    let expected = clips.map(|clip| run(&mut fresh(), clip));
    let mut reused = fresh();
    for index in [0, 1, 0, 2] {
        assert!(
            run(&mut reused, clips[index]) == expected[index],
            "{}",
            clips[index]
        );
    }
}

#[test]
fn a_latent_file_must_be_finite_and_of_a_real_size() {
    let folder = Folder::new();
    let read = |tensor| {
        read_latent(
            folder.save(
                "noise.safetensors",
                &Tensors::from([("noise".into(), tensor)]),
            ),
            "noise",
        )
    };
    let (clip, _) = read(Tensor::filled(&[16, 2, 4, 6], 0.5)).unwrap();
    assert_eq!(clip, Clip::new(5, 48, 32).unwrap());
    for (shape, value, reason) in [
        (&[1, 16, 2, 4, 6], f32::NAN, "not finite"),
        (&[1, 16, 2, 3, 6], 0.5, "multiple of 16"),
        (&[1, 16, 0, 4, 6], 0.5, "frames"),
        (&[2, 16, 2, 4, 6], 0.5, "[1, 16, frames"),
    ] {
        let message = read(Tensor::filled(shape, value)).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn an_overflow_on_the_fp32_path_names_its_place() {
    let overflowing = |part: &str, name: &str| {
        let mut tensors = load(&small_part(part));
        tensors.get_mut(name).unwrap().values.fill(f32::MAX);
        tensors
    };
    let model = Folder::checkpoint(&overflowing("transformer", "blocks.2.ffn.net.2.weight"));
    let video = model.join("video.y4m");
    let mut generate = generate(&model, &["prompt"]);
    generate
        .flag("-o", &video)
        .refuses(&["block 2", "not finite"]);

    let encoder = overflowing(
        "text_encoder",
        "encoder.block.1.layer.1.DenseReluDense.wo.weight",
    );
    generate.flag(
        "--text-encoder",
        model.save("encoder.safetensors", &encoder),
    );
    generate.refuses(&["text encoder layer 1", "not finite"]);
    assert!(!video.exists());
}
