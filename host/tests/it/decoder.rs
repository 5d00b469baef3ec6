//! The decoder on the GPU, against the FP64 oracle.

use std::sync::LazyLock;

use adreno_kernels::decoder::Tiling;
use heterovdiff_host::decoder::{Backend, GpuDecoder, format};
use heterovdiff_host::gpu::{Gpu, Options};
use heterovdiff_host::{Engine, Region};
use heterovdiff_layout::decoder::{DecodeError, Format};
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::{bounds, metrics::psnr};

const WHOLE: usize = usize::MAX;

fn gpu() -> GpuDecoder {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::open(&Options::default()).unwrap());
    GpuDecoder::new(&GPU)
}

fn weights(case: &Case, backend: &dyn Backend) -> Region {
    let region = Region::new(backend.allocator(), "decoder", case.program.weights_len()).unwrap();
    case.store(&mut region.write().unwrap()).unwrap();
    region
}

fn decode(
    case: &Case,
    backend: &mut dyn Backend,
    band_rows: usize,
) -> Result<Vec<f32>, DecodeError> {
    let (plan, weights) = (
        case.plan(format(backend.engine()), band_rows),
        weights(case, backend),
    );
    let mut engine = backend.open(&weights, &plan).unwrap();
    case.decode(&plan, &mut *engine)
}

#[test]
fn gpu_matches_the_oracle_whole_and_in_bands() {
    let mut gpu = gpu();
    for seed in 0..16 {
        let case = Case::random(seed).rounded();
        let whole = decode(&case, &mut gpu, WHOLE).unwrap();
        let quality = psnr(&whole, &case.expected());
        assert!(
            quality >= bounds::DECODER_GPU_DB,
            "seed {seed}: {quality} dB"
        );
        // Rows that wait for the last band are kept in 16 bits.
        let seams = psnr(&decode(&case, &mut gpu, 3).unwrap(), &whole);
        assert!(seams >= 100.0, "seed {seed}: {seams} dB");
    }
}

#[test]
fn every_gpu_tiling_gives_the_same_bits() {
    let case = Case::random(3);
    let usual = decode(&case, &mut gpu(), WHOLE).unwrap();
    for &tiling in Tiling::ALL {
        let video = decode(&case, &mut gpu().with_tiling(tiling), WHOLE).unwrap();
        assert!(video == usual, "{tiling}");
    }
}

#[test]
fn gpu_names_an_overflow() {
    let mut case = Case::random(0);
    case.weights[0].bias[0] = 1e5;
    let message = decode(&case, &mut gpu(), WHOLE).unwrap_err().to_string();
    assert!(
        message.contains("latent frame 0") && message.contains("decoder convolution"),
        "{message}"
    );
}

#[test]
fn a_plan_for_another_engine_is_refused() {
    let (case, mut gpu) = (Case::random(0), gpu());
    let weights = weights(&case, &gpu);
    let refusal = gpu
        .open(&weights, &case.plan(Format::Float, WHOLE))
        .err()
        .unwrap();
    assert_eq!(
        refusal.to_string(),
        format!("this plan is not for the {}", Engine::Gpu)
    );
}
