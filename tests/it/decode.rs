//! The decoders on every engine, their bands and their memory, and the `decode` command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use heterovdiff::host::decoder::{self, Backend, GpuDecoder, NpuDecoder, format};
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::npu::Npu;
use heterovdiff::host::{self, Arena, Region};
use heterovdiff::wan::decoder::CpuEngine;
use heterovdiff_layout::decoder::{DecodeError, Engine, Format, Plan};
use heterovdiff_layout::{BlockLayout, BlockShape};
use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB, DECODER_TILED_DB, FP32};
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::metrics::{psnr, relative_l2};
use hexagon_ops::block;
use serde_json::Value;
use tempfile::tempdir;

use crate::npu::BUILT;
use crate::support::{Golden, Run, heterovdiff, tensor, write_tensor};

const WHOLE: usize = usize::MAX;
const MIB: u64 = 1 << 20;
/// 49 frames of 832x480.
const REAL: [usize; 3] = [13, 60, 104];

const CPU: &[&str] = &["--decode-on", "cpu"];
const GPU: &[&str] = &["--decode-on", "gpu"];
const MODEL: &[&str] = &["--decode-on", "npu", "--npu", "model"];
const QEMU: &[&str] = &["--decode-on", "npu", "--npu", "qemu"];

/// `decode` of the golden set's final latent.
fn decode(golden: &Golden) -> Command {
    let mut command = heterovdiff(["decode", "--tensor", "step5.latent", "--latent"]);
    command
        .arg(golden.expected_file())
        .arg("--model")
        .arg(golden.checkpoint());
    command
}

/// The video and the report.
fn video_of(command: &mut Command) -> (Vec<f32>, Value) {
    let folder = tempdir().unwrap();
    let output = folder.path().join("video.safetensors");
    let report = command.args(["--json", "-o"]).arg(&output).prints_json();
    (tensor(&output, "video").1, report)
}

#[track_caller]
fn at_least(bound: f64, what: impl std::fmt::Debug, actual: &[f32], expected: &[f32]) {
    let quality = psnr(actual, expected);
    println!("{what:?}: {quality:.1} dB");
    assert!(quality >= bound, "{what:?}: {quality} dB");
}

fn on_cpu(case: &Case, band_rows: usize) -> Vec<f32> {
    let plan = case.plan(Format::Float, band_rows);
    let mut engine = CpuEngine::new(&plan, case.weights.clone()).unwrap();
    // An arena full of NaN shows any row that a band reads but never wrote.
    for step in plan.steps() {
        engine
            .write(step.target, &vec![0xFF; step.target.len])
            .unwrap();
    }
    case.decode(&plan, &mut engine).unwrap()
}

fn on(backend: &mut dyn Backend, case: &Case, band_rows: usize) -> Vec<f32> {
    let plan = case.plan(format(backend.engine()), band_rows);
    let weights = Region::new(backend.allocator(), "decoder", case.program.weights_len()).unwrap();
    case.store(&mut weights.write().unwrap()).unwrap();
    let mut engine = backend.open(&weights, &plan).unwrap();
    case.decode(&plan, &mut *engine).unwrap()
}

fn npu(backend: &str) -> NpuDecoder {
    if backend == "qemu" {
        LazyLock::force(&BUILT);
    }
    let npu = Npu::open(backend.parse().unwrap()).unwrap();
    NpuDecoder::new(&npu, Arena::new(npu.allocator()))
}

fn gpu() -> GpuDecoder {
    GpuDecoder::new(&Gpu::open(&Default::default()).unwrap())
}

#[test]
fn the_cpu_matches_upstream() {
    for golden in Golden::all() {
        let (video, report) = video_of(decode(&golden).args(CPU));
        assert!(relative_l2(&video, &golden.expected("video")) <= FP32);
        assert_eq!(
            (&report["decode_on"], &report["bands"]),
            (&"cpu".into(), &1.into())
        );
    }
}

#[test]
fn both_engines_match_upstream() {
    for golden in Golden::all() {
        for (flags, bound) in [(MODEL, DECODER_NPU_DB), (GPU, DECODER_GPU_DB)] {
            let (video, _) = video_of(decode(&golden).args(flags));
            at_least(
                bound,
                (&golden.folder, flags),
                &video,
                &golden.expected("video"),
            );
        }
    }
}

#[test]
fn qemu_gives_the_model_s_bits() {
    let case = Case::random(5);
    assert!(on(&mut npu("qemu"), &case, 3) == on(&mut npu("model"), &case, 3));
}

#[test]
#[ignore = "takes minutes under QEMU"]
fn qemu_matches_upstream() {
    LazyLock::force(&BUILT);
    for golden in Golden::all() {
        let (video, _) = video_of(decode(&golden).args(QEMU));
        at_least(
            DECODER_NPU_DB,
            &golden.folder,
            &video,
            &golden.expected("video"),
        );
    }
}

#[test]
fn an_artifact_decodes_as_its_checkpoint_does() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let artifact = folder.path().join("model.hvd");
    heterovdiff(["convert"])
        .arg(golden.checkpoint())
        .arg("-o")
        .arg(&artifact)
        .succeeds();
    let from_artifact = |flags| {
        let mut command = heterovdiff(["decode", "--tensor", "step5.latent", "--latent"]);
        command
            .arg(golden.expected_file())
            .arg("--model")
            .arg(&artifact);
        video_of(command.args(flags)).0
    };
    assert!(from_artifact(MODEL) == video_of(decode(&golden).args(MODEL)).0);
    at_least(
        DECODER_NPU_DB,
        "INT8 weights",
        &from_artifact(CPU),
        &golden.expected("video"),
    );
}

#[test]
fn the_cpu_matches_the_oracle() {
    for seed in 0..24 {
        let case = Case::random(seed);
        assert!(
            relative_l2(&on_cpu(&case, WHOLE), &case.expected()) <= FP32,
            "seed {seed}"
        );
    }
}

/// The CPU's arena starts full of NaN, and the NPU's holds the decode before.
#[test]
fn pitfall_8_bands_leave_no_seam() {
    let case = Case::new(Case::wan_program(4), [2, 9, 13]);
    let whole = on_cpu(&case, WHOLE);
    for band_rows in [7, 31, 71] {
        at_least(100.0, band_rows, &on_cpu(&case, band_rows), &whole);
    }
    let case = Case::new(Case::wan_program(4), [2, 5, 3]);
    for backend in [&mut npu("model") as &mut dyn Backend, &mut gpu()] {
        let whole = on(backend, &case, WHOLE);
        at_least(
            DECODER_TILED_DB,
            backend.engine(),
            &on(backend, &case, 17),
            &whole,
        );
    }
}

#[test]
fn pitfall_9_streaming_equals_one_pass_and_no_cache_leaks() {
    let case = Case::new(Case::wan_program(4), [3, 2, 2]);
    let streamed = on_cpu(&case, WHOLE);
    assert_eq!(streamed.len(), 3 * 9 * 16 * 16);
    assert!(relative_l2(&streamed, &case.expected()) <= FP32);

    let mut other = case.clone();
    other.latent.reverse();
    let (mut used_npu, mut used_gpu) = (npu("model"), gpu());
    let pairs: [[&mut dyn Backend; 2]; 2] = [
        [&mut used_npu, &mut npu("model")],
        [&mut used_gpu, &mut gpu()],
    ];
    for [used, fresh] in pairs {
        let first = on(used, &other, WHOLE);
        let second = on(used, &case, WHOLE);
        assert!(second == on(fresh, &case, WHOLE) && second != first);
    }
}

fn check_real_width(shape: [usize; 3], backends: &mut [(&mut dyn Backend, f64)]) {
    let case = Case::new(Case::wan_program(96), shape);
    let expected = on_cpu(&case, WHOLE);
    for (backend, bound) in backends {
        let (engine, whole) = (backend.engine(), on(*backend, &case, WHOLE));
        at_least(*bound, (engine, "whole"), &whole, &expected);
        at_least(
            DECODER_TILED_DB,
            (engine, "bands"),
            &on(*backend, &case, 13),
            &whole,
        );
    }
}

#[test]
#[ignore = "takes a minute or two"]
fn the_real_width_matches_fp32() {
    let backends: &mut [(&mut dyn Backend, _)] = &mut [
        (&mut npu("model"), DECODER_NPU_DB),
        (&mut gpu(), DECODER_GPU_DB),
    ];
    check_real_width([3, 3, 5], backends);
}

#[test]
#[ignore = "takes many minutes under QEMU"]
fn the_real_width_matches_fp32_under_qemu() {
    check_real_width([2, 2, 2], &mut [(&mut npu("qemu"), DECODER_NPU_DB)]);
}

#[test]
fn the_real_size_keeps_to_its_memory() {
    let program = Case::wan_program(96);
    for format in [Format::HalfTiles, Format::Quantised, Format::Float] {
        let plan = |frames| Plan::new(&program, [frames, REAL[1], REAL[2]], format).unwrap();
        let (usual, longer) = (plan(13), plan(41));
        let growth = (longer.memory() - usual.memory()) as f64 / (161.0 - 49.0) / MIB as f64;
        let extra = usual.operations() as f64 / usual.useful_operations() as f64;
        let (memory, bands) = (usual.memory() / MIB, usual.bands());
        println!(
            "{format:?}: {memory} MiB, {growth:.2} MiB a frame, {bands} bands, work x{extra:.3}"
        );
        assert!(usual.memory() <= 1280 * MIB && growth <= 5.0);
        assert_eq!(usual.video_shape(), [49, 480, 832]);
        assert_eq!((usual.useful_operations() as f64 / 1e12).round(), 167.0);
    }
}

#[test]
fn the_dsp_maps_under_3000_mib_at_the_real_size() {
    let shape = BlockShape::new(12, 128, 8960).with_detail_rank(128);
    let (tokens, context_rows, blocks) = (20_280, 512, 30);
    let program = Case::wan_program(96);
    for limit in [None, Some(u64::MAX)] {
        // The denoiser's scratch and the first bank are one region.
        let plan = decoder::plan(&program, REAL, host::Engine::Npu, limit).unwrap();
        let scratch = block::scratch_bytes(&shape, tokens, context_rows);
        assert!(scratch <= plan.banks()[0]);
        let per_block =
            BlockLayout::new(shape).unwrap().bytes() + block::context_bytes(&shape, context_rows);
        // Two hidden states, the rotary table and the context.
        let floats = (2 * tokens + context_rows) * shape.dim() + tokens * 128;
        let decoder = program.weights_len() + plan.banks().iter().sum::<usize>();
        let mapped = (blocks * per_block + 4 * floats + decoder) >> 20;
        println!("the DSP maps {mapped} MiB");
        assert!(mapped < 3000);
    }
}

#[test]
fn the_npu_decodes_in_the_denoiser_s_arena() {
    let npu = Npu::open("model".parse().unwrap()).unwrap();
    let arena = Arena::new(npu.allocator());
    let scratch = arena.region(0, 64 << 20).unwrap();
    on(
        &mut NpuDecoder::new(&npu, arena.clone()),
        &Case::random(0),
        WHOLE,
    );
    assert_eq!(arena.bytes(), scratch.bytes());
    assert!(
        scratch.read().unwrap()[..4096]
            .iter()
            .any(|&byte| byte != 0)
    );
}

#[test]
fn the_amount_that_a_refusal_names_is_enough() {
    let program = Case::wan_program(96);
    let within = |limit| Plan::within(&program, REAL, Format::HalfTiles, limit);
    let Err(DecodeError::Memory { needed, .. }) = within(100 * MIB) else {
        panic!("49 frames cannot fit 100 MiB");
    };
    println!("the least is {} MiB", needed / MIB);
    assert_eq!(within(needed).unwrap().memory(), needed);
    assert!(within(needed - 1).is_err());
    assert_eq!(within(u64::MAX).unwrap().bands(), 1);
}

#[test]
fn a_memory_limit_makes_bands() {
    let golden = Golden::small();
    let (whole, report) = video_of(decode(&golden).args(CPU));
    let limit = report["memory_bytes"].as_u64().unwrap() * 9 / 10;
    let (banded, report) = video_of(decode(&golden).args(CPU).arg(format!("--memory={limit}B")));
    assert!(
        report["bands"].as_u64().unwrap() > 1 && report["memory_bytes"].as_u64().unwrap() <= limit
    );
    at_least(DECODER_TILED_DB, limit, &banded, &whole);
}

#[test]
fn pitfall_10_a_job_is_refused_early_and_a_failure_keeps_the_latent() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let output = folder.path().join("clip.safetensors");
    let generate = || {
        let mut command = golden.generate();
        command.args(["--schedule", "fp32", "-o"]).arg(&output);
        command
    };
    generate()
        .args(["--memory", "100K"])
        .refuses(&["needs at least", "MiB"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);

    // FP32 holds this bias, and the NPU's FP16 does not.
    let broken = tempdir().unwrap();
    let vae = broken.path().join("vae.safetensors");
    let mut bytes = fs::read(
        golden
            .checkpoint()
            .join("vae/diffusion_pytorch_model.safetensors"),
    )
    .unwrap();
    let bias = safetensors::SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensor("decoder.conv_in.bias")
        .unwrap()
        .data()
        .as_ptr_range();
    let bias = bias.start.addr() - bytes.as_ptr().addr()..bias.end.addr() - bytes.as_ptr().addr();
    bytes[bias].fill(0x7B);
    fs::write(&vae, bytes).unwrap();
    let kept = folder.path().join("clip.latent.safetensors");
    generate()
        .args(MODEL)
        .arg("--vae")
        .arg(&vae)
        .refuses(&["decoder", kept.to_str().unwrap()]);
    assert!(!output.exists());

    let mut again = heterovdiff(["decode", "--model"]);
    let (video, _) = video_of(
        again
            .arg(golden.checkpoint())
            .args(CPU)
            .arg("--latent")
            .arg(&kept),
    );
    assert!(relative_l2(&video, &golden.expected("video")) <= FP32);
}

/// The file that `make.py` beside it writes: the weights, a latent and PyTorch's video.
fn taehv() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/taehv/taehv.safetensors")
}

#[test]
fn taehv_matches_pytorch() {
    let expected = tensor(&taehv(), "video").1;
    let video = |flags| {
        let mut command = heterovdiff(["decode", "--taehv"]);
        video_of(
            command
                .arg(taehv())
                .arg("--latent")
                .arg(taehv())
                .args(flags),
        )
        .0
    };
    assert!(relative_l2(&video(CPU), &expected) <= FP32);
    at_least(DECODER_NPU_DB, "NPU", &video(MODEL), &expected);
    at_least(DECODER_GPU_DB, "GPU", &video(GPU), &expected);
}

#[test]
fn a_preview_is_the_fast_decode() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let path = |name: &str| folder.path().join(name);
    let mut generate = golden.generate();
    generate
        .args(["--schedule", "fp32", "--preview"])
        .arg(taehv());
    generate
        .arg("--save-latent")
        .arg(path("latent.safetensors"));
    generate.arg("-o").arg(path("full.mp4")).succeeds();
    let mut fast = heterovdiff(["decode", "--taehv"]);
    fast.arg(taehv())
        .args(CPU)
        .arg("--latent")
        .arg(path("latent.safetensors"));
    fast.arg("-o").arg(path("fast.mp4")).succeeds();
    let [preview, fast, full] =
        ["full.preview.mp4", "fast.mp4", "full.mp4"].map(|name| fs::read(path(name)).unwrap());
    assert!(preview == fast && preview != full);
}

#[test]
fn bad_input_is_refused_and_leaves_no_file() {
    let (golden, folder) = (Golden::small(), tempdir().unwrap());
    let (latent, output) = (
        folder.path().join("latent.safetensors"),
        folder.path().join("out.y4m"),
    );
    let command = |shape: &[usize], value: f32, output: &Path| {
        write_tensor(
            &latent,
            "latent",
            shape,
            &vec![value; shape.iter().product()],
        );
        let mut command = heterovdiff(["decode", "--model"]);
        command
            .arg(golden.checkpoint())
            .arg("--latent")
            .arg(&latent)
            .arg("-o")
            .arg(output);
        command
    };
    let usual = [1, 16, 1, 2, 2];
    command(&[1, 4, 1, 2, 2], 0.0, &output).refuses(&["[1, 4, 1, 2, 2]"]);
    command(&usual, f32::NAN, &output).refuses(&["not finite"]);
    command(&usual, 1e9, &output)
        .args(MODEL)
        .refuses(&["too large"]);
    command(&usual, 0.0, &latent).refuses(&["is an input"]);
    command(&usual, 0.0, &output)
        .args(["--memory", "800"])
        .refuses(&["unit"]);
    command(&usual, 0.0, &output)
        .args(["--memory", "1K"])
        .refuses(&["needs at least"]);
    command(&usual, 0.0, &output)
        .args(GPU)
        .args(["--gpu", "none"])
        .refuses(&["no GPU"]);
    command(&usual, 0.0, &output)
        .arg("--taehv")
        .arg(&latent)
        .refuses(&["neither"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn the_benchmark_checks_its_answer() {
    let size = [
        "--frames",
        "1",
        "--width",
        "16",
        "--height",
        "16",
        "--base-dim",
        "8",
    ];
    let mut bench = heterovdiff(["bench", "decode", "--json", "--repeats", "1"]);
    let measured = &bench.args(size).prints_json()["tilings"][0];
    assert!(measured["psnr_db"].as_f64().unwrap() >= DECODER_GPU_DB);
}
