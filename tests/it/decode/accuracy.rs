//! Each engine against upstream and the FP32 path, whole and in bands.

use std::sync::LazyLock;

use heterovdiff::host::decoder::{Backend, GpuDecoder, NpuDecoder};
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::{Arena, npu::Npu};
use heterovdiff::wan::decoder::CpuEngine;
use heterovdiff_layout::decoder::{Engine, Format};
use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB, DECODER_TILED_DB, FP32};
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::metrics::relative_l2;

use super::{CPU, GPU, MODEL, QEMU, WHOLE, at_least, decode, on, video_of};
use crate::npu::BUILT;
use crate::support::*;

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

/// An engine's decoder, and the least PSNR that it must reach.
type Bounded = (Box<dyn Backend>, f64);

fn both_engines() -> Vec<Bounded> {
    let npu = Box::new(npu("model"));
    vec![(npu, DECODER_NPU_DB), (Box::new(gpu()), DECODER_GPU_DB)]
}

#[test]
fn the_cpu_matches_upstream() {
    for golden in Golden::all() {
        let (video, report) = video_of(decode(&golden).flags(CPU));
        assert_close("the video", &video, &golden.expected("video"));
        assert_eq!(report["decode_on"], "cpu");
        assert_eq!(report["bands"], 1);
    }
}

fn check_upstream(flags: &str, bound: f64) {
    for golden in Golden::all() {
        let (video, _) = video_of(decode(&golden).flags(flags));
        let expected = golden.expected("video");
        at_least(bound, (&golden.folder, flags), &video, &expected);
    }
}

#[test]
fn both_engines_match_upstream() {
    check_upstream(MODEL, DECODER_NPU_DB);
    check_upstream(GPU, DECODER_GPU_DB);
}

#[test]
fn qemu_gives_the_instruction_model_s_bits() {
    let case = Case::random(5);
    assert!(on(&mut npu("qemu"), &case, 3) == on(&mut npu("model"), &case, 3));
}

#[test]
#[ignore = "takes minutes under QEMU"]
fn qemu_matches_upstream() {
    LazyLock::force(&BUILT);
    check_upstream(QEMU, DECODER_NPU_DB);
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

/// Every option of a convolution meets a remainder.
#[test]
fn any_convolution_can_be_refined() {
    let mut engines = both_engines();
    for seed in 0..8 {
        let mut case = Case::random(seed);
        case.shape[2] = case.shape[2].min(17);
        case.program = case.program.with_refined(|_| true);
        let case = Case::new(case.program, case.shape);
        let expected = on_cpu(&case.clone().rounded(), WHOLE);
        at_least(80.0, seed, &expected, &on_cpu(&case, WHOLE));
        // Each new shape costs the GPU a compilation.
        for (backend, bound) in engines.iter_mut().take(if seed < 2 { 2 } else { 1 }) {
            let [whole, banded] = [WHOLE, 3].map(|rows| on(&mut **backend, &case, rows));
            at_least(*bound, (seed, backend.engine()), &whole, &expected);
            at_least(DECODER_TILED_DB, seed, &banded, &whole);
        }
    }
}

/// The CPU's arena starts full of NaN, and the NPU's holds the decode before.
#[test]
fn bands_leave_no_seam() {
    let case = Case::new(Case::wan_program(4), [2, 9, 13]);
    let whole = on_cpu(&case, WHOLE);
    for band_rows in [7, 31, 71] {
        at_least(100.0, band_rows, &on_cpu(&case, band_rows), &whole);
    }
    let case = Case::new(Case::wan_program(4), [2, 5, 3]);
    for (mut backend, _) in both_engines() {
        let [whole, banded] = [WHOLE, 17].map(|rows| on(&mut *backend, &case, rows));
        at_least(DECODER_TILED_DB, backend.engine(), &banded, &whole);
    }
}

#[test]
fn streaming_equals_one_pass_and_no_cache_leaks() {
    let case = Case::new(Case::wan_program(4), [3, 2, 2]);
    let streamed = on_cpu(&case, WHOLE);
    assert_eq!(streamed.len(), 3 * 9 * 16 * 16);
    assert!(relative_l2(&streamed, &case.expected()) <= FP32);
    check_second_clip(&case);
}

fn check_second_clip(case: &Case) {
    let mut other = case.clone();
    other.latent.reverse();
    for ((mut used, _), (mut fresh, _)) in both_engines().into_iter().zip(both_engines()) {
        let first = on(&mut *used, &other, WHOLE);
        let second = on(&mut *used, case, WHOLE);
        assert!(second == on(&mut *fresh, case, WHOLE) && second != first);
    }
}

/// The golden set's decoder on its final latent.
fn golden_case(golden: &Golden) -> Case {
    let vae = golden.model().decoder().unwrap();
    let (shape, latent) = tensor(&golden.expected_file(), "step5.latent");
    let mut case = Case::new(vae.program().clone(), *shape.last_chunk().unwrap());
    case.weights = vae.fp32_weights().unwrap();
    case.latent = latent;
    case
}

#[test]
fn the_golden_sets_show_no_seam_and_no_leak() {
    for golden in Golden::all() {
        let case = golden_case(&golden);
        check_whole_and_bands(&case, &golden.expected("video"), 37, both_engines());
        check_second_clip(&case);
    }
}

fn check_whole_and_bands(case: &Case, expected: &[f32], band_rows: usize, backends: Vec<Bounded>) {
    for (mut backend, bound) in backends {
        let (engine, whole) = (backend.engine(), on(&mut *backend, case, WHOLE));
        at_least(bound, (engine, "whole"), &whole, expected);
        at_least(
            DECODER_TILED_DB,
            (engine, "bands"),
            &on(&mut *backend, case, band_rows),
            &whole,
        );
    }
}

fn check_real_width(shape: [usize; 3], backends: Vec<Bounded>) {
    let case = Case::new(Case::wan_program(96), shape);
    check_whole_and_bands(&case, &on_cpu(&case, WHOLE), 13, backends);
}

#[test]
#[ignore = "takes a minute or two"]
fn the_real_width_matches_fp32() {
    check_real_width([3, 3, 5], both_engines());
    check_second_clip(&Case::new(Case::wan_program(96), [3, 3, 5]));
}

#[test]
#[ignore = "takes many minutes under QEMU"]
fn the_real_width_matches_fp32_under_qemu() {
    check_real_width([2, 2, 2], vec![(Box::new(npu("qemu")), DECODER_NPU_DB)]);
}
