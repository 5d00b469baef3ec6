//! The decoder's kernels, against the FP64 oracle on the same INT8 weights.

use adreno_kernels::decoder::{BANKS, Launched, Steps, Tiling};
use adreno_kernels::{DotProduct, Kernels, Profile};
use heterovdiff_layout::decoder::{DecodeError, Format, MAX_BATCH, Plan, Step};
use heterovdiff_reference::bounds::DECODER_GPU_DB;
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::metrics::psnr;

use crate::oclgrind::grind;
use crate::support::{adreno, launcher};

const WHOLE: usize = usize::MAX;

fn decode_with(
    case: &Case,
    band_rows: usize,
    adjust: impl FnOnce(&mut Kernels) -> Option<Tiling>,
) -> Result<Vec<f32>, DecodeError> {
    let (launcher, plan) = (launcher(), case.plan(Format::Quantised, band_rows));
    let mut kernels = launcher.likely_kernels();
    let weights = launcher.upload(&case.region()).unwrap();
    let tiling = adjust(&mut kernels);
    let launched = Launched::new(launcher, &kernels, &plan, weights).unwrap();
    case.decode(&plan, &mut launched.with_tiling(tiling))
}

fn decode(case: &Case, band_rows: usize) -> Vec<f32> {
    decode_with(case, band_rows, |_| None).unwrap()
}

#[test]
fn matches_the_oracle_whole_and_in_bands() {
    for seed in 0..16 {
        let case = Case::random(seed).rounded();
        let whole = decode(&case, WHOLE);
        let quality = psnr(&whole, &case.expected());
        assert!(quality >= DECODER_GPU_DB, "seed {seed}: {quality} dB");
        // Rows that wait for the last band are kept in 16 bits.
        let seams = psnr(&decode(&case, 3), &whole);
        assert!(seams >= 100.0, "seed {seed}: {seams} dB");
    }
}

#[test]
fn every_tiling_gives_the_same_bits() {
    // 70 channels take a tiling's widest form, and 3 its narrowest.
    let case = Case::chain(&[([1, 1], 70), ([2, 3], 70), ([1, 1], 3)], [2, 2, 35]);
    let usual = decode(&case, WHOLE);
    for &tiling in Tiling::ALL {
        let video = decode_with(&case, WHOLE, |_| Some(tiling)).unwrap();
        assert!(video == usual, "{tiling}");
    }
}

#[test]
fn the_start_up_check_refuses_kernels_that_do_not_build() {
    let (mut launcher, mut kernels) = (launcher(), Kernels::for_cpu());
    let (tiling, _) = launcher.check_decoder(&kernels).unwrap();
    assert_eq!(tiling, Tiling::of(&kernels));
    let has = launcher.device().dot_products();
    let lacking = DotProduct::ALL.iter().find(|dot| !has.contains(dot));
    kernels.dot = *lacking.unwrap();
    let refusal = launcher.check_decoder(&kernels).unwrap_err().to_string();
    assert!(refusal.contains("the decoder's tiling"), "{refusal}");
}

#[test]
fn an_overflow_is_named() {
    let mut case = Case::random(0);
    case.weights[0].bias[0] = 1e5;
    let message = decode_with(&case, WHOLE, |_| None).unwrap_err().to_string();
    assert!(
        message.contains("latent frame 0") && message.contains("decoder convolution"),
        "{message}"
    );
}

#[test]
fn the_real_size_keeps_to_adreno_s_limits() {
    let plan = Plan::new(&Case::wan_program(96), [13, 60, 104], Format::Quantised).unwrap();
    let kernels = adreno();
    assert!(Tiling::of(&kernels).fits(Profile::Adreno));
    let steps: Vec<Step> = plan.steps().copied().collect();
    let mut operations = 0;
    for batch in steps.chunks(MAX_BATCH) {
        let batch = Steps::new(batch).plan(&kernels).unwrap();
        assert!(batch.scratch_bytes() < 32 << 20);
        let limit = Profile::Adreno.buffer_bytes();
        assert!(batch.buffers().iter().all(|need| need.bytes <= limit));
        operations += batch.operations();
    }
    assert_eq!(operations, plan.operations());
}

#[test]
fn large_clips_have_banks_enough() {
    for latent in [[21, 136, 240], [13, 180, 320]] {
        let plan = Plan::new(&Case::wan_program(96), latent, Format::Quantised).unwrap();
        let banks = plan.banks();
        assert!(banks.len() <= BANKS.len(), "{latent:?}: {banks:?}");
    }
}

#[test]
fn oclgrind_finds_no_fault() {
    assert_eq!(grind("decoder::under_oclgrind"), "");
}

#[test]
#[ignore = "`oclgrind_finds_no_fault` runs it, and supplies Qualcomm's dot product"]
fn under_oclgrind() {
    let case = Case::chain(&[([1, 1], 33), ([2, 3], 3)], [2, 2, 3]).rounded();
    let adreno = Tiling::of(&Kernels::new(Profile::Adreno, DotProduct::Qualcomm));
    let direct = Tiling::of(&Kernels::for_cpu());
    let runs = [
        (direct, DotProduct::Plain),
        (direct, DotProduct::Qualcomm),
        (adreno, DotProduct::Qualcomm),
    ];
    let videos = runs.map(|(tiling, dot)| {
        let adjust = |kernels: &mut Kernels| {
            kernels.dot = dot;
            Some(tiling)
        };
        decode_with(&case, WHOLE, adjust).unwrap()
    });
    assert!(psnr(&videos[0], &case.expected()) >= DECODER_GPU_DB);
    assert!(videos.iter().all(|video| *video == videos[0]));

    // Attention on padded channels, upsampling, a residual and bands.
    let is_small = |case: &Case| case.shape == [1, 2, 2] && case.program.weights_len() < 100 << 10;
    let case = (0..).map(Case::random).find(is_small).unwrap().rounded();
    assert!(psnr(&decode(&case, 3), &case.expected()) >= DECODER_GPU_DB);
}
