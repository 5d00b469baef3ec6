//! The decoder's kernels, against the FP64 oracle on the same INT8 weights.

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::decoder::{
    Activation, Buffer, Conv, DecodeError, Engine, EngineError, Format, Frames, Input, Op, Plan,
    Program, Step,
};
use heterovdiff_layout::program::Precision;
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::metrics::psnr;
use hexagon_ops::{Error, Npu, decoder};
use hvx_hmx_sys::Tile;
use hvx_hmx_sys::count::{self, Mode, Queued};

use crate::cache::Behind;
use crate::fixture::{Fixture, scale, tiles};

const WHOLE: usize = usize::MAX;
/// What FP16 arithmetic alone leaves, in decibels.
const ARITHMETIC_DB: f64 = 60.0;

struct Kernels<'a, 'b> {
    npu: &'a mut Npu<'b>,
    weights: Vec<u32>,
    banks: Vec<Vec<Tile>>,
    bypasses: bool,
    /// Whether each step has a call of its own, so that none is fused.
    is_stepwise: bool,
}

impl Engine for Kernels<'_, '_> {
    fn write(&mut self, target: Buffer, bytes: &[u8]) -> Result<(), EngineError> {
        cast_slice_mut(&mut self.banks[target.bank])[target.bytes()].copy_from_slice(bytes);
        Ok(())
    }

    fn run(&mut self, steps: &[Step]) -> Result<(), EngineError> {
        let records: Vec<_> = steps.iter().map(Step::to_record).collect();
        let mut banks = Vec::from_iter(self.banks.iter_mut().map(|bank| cast_slice_mut(bank)));
        let (records, weights) = (cast_slice(&records), cast_slice_mut(&mut self.weights));
        if self.is_stepwise {
            let run = |step| decoder::run_step(self.npu, step, weights, &mut banks);
            return Ok(steps.iter().try_for_each(run)?);
        }
        if !self.bypasses {
            return Ok(decoder::run(self.npu, records, weights, &mut banks)?);
        }
        let mut cached = Vec::from_iter(banks.into_iter().map(Behind::new));
        let mut banks = Vec::from_iter(cached.iter_mut().map(Behind::view));
        Ok(decoder::run(
            self.npu,
            records,
            Behind::new(weights).view(),
            &mut banks,
        )?)
    }

    fn read(&mut self, source: Buffer) -> Result<&[u8], EngineError> {
        Ok(&cast_slice(&self.banks[source.bank])[source.bytes()])
    }
}

fn decode(fixture: Fixture, case: &Case, band_rows: usize) -> Result<Vec<f32>, DecodeError> {
    decode_by(fixture, case, band_rows, false)
}

/// Decodes in an arena that is full of NaN.
fn decode_by(
    fixture: Fixture,
    case: &Case,
    band_rows: usize,
    is_stepwise: bool,
) -> Result<Vec<f32>, DecodeError> {
    let plan = case.plan(Format::HalfTiles, band_rows);
    let banks = plan.banks().iter().map(|bytes| tiles(bytes / Tile::BYTES));
    fixture.run(|npu| {
        let mut kernels = Kernels {
            npu,
            weights: case.region(),
            banks: banks.collect(),
            bypasses: fixture.bypasses,
            is_stepwise,
        };
        case.decode(&plan, &mut kernels)
    })
}

#[track_caller]
fn check(fixture: Fixture, case: &Case) -> Vec<f32> {
    let video = decode(fixture, case, WHOLE).unwrap();
    let quality = psnr(&video, &case.expected());
    let (shape, ops) = (case.shape, case.program.ops());
    assert!(
        quality >= ARITHMETIC_DB,
        "{quality} dB on {shape:?} {ops:?}"
    );
    video
}

/// What a decode asks of HMX and DMA.
#[derive(Debug, Default, PartialEq)]
struct Asked {
    half_steps: u64,
    narrow_steps: u64,
    wide_steps: u64,
    bytes: u64,
}

fn counted(decode: impl FnOnce() -> Vec<f32>) -> (Vec<f32>, Asked) {
    let (video, mut asked) = (count::record(Mode::Real, decode), Asked::default());
    for queued in count::take().queued {
        match queued {
            Queued::Hmx(run) => {
                asked.half_steps += run.steps;
                asked.narrow_steps += run.narrow_steps;
                asked.wide_steps += run.wide_steps;
            }
            Queued::Dma(bytes) => asked.bytes += bytes,
            _ => {}
        }
    }
    (video, asked)
}

/// As [`check`].
#[track_caller]
fn check_and_count(precision: Precision, case: &Case) -> Asked {
    counted(|| check(Fixture::default().at(precision), case)).1
}

fn case_of(channels: usize, convs: &[Conv], shape: [usize; 3]) -> Case {
    let ops = convs.iter().copied().map(Op::Conv).collect();
    let program = Program::new(channels, Input::SoftClamp { limit: 1e4 }, ops, 0);
    Case::new(program.unwrap(), shape)
}

/// One convolution after a norm and SiLU, and one that mixes its 33 outputs.
fn normed(channels: usize, shape: [usize; 3]) -> Case {
    let mut first = Conv::new(0, [3, 3], channels, 33);
    first.activation = Activation::NormSilu;
    case_of(channels, &[first, Conv::new(1, [1, 1], 33, 3)], shape)
}

#[test]
fn matches_the_oracle_whole_and_in_bands() {
    for (seed, fixture) in (0..12).zip(Fixture::each_rounding().cycle()) {
        let case = Case::random(seed).rounded();
        let whole = check(fixture, &case);
        // Rows that wait for the last band are kept in 16 bits.
        let seams = psnr(&decode(fixture, &case, 3).unwrap(), &whole);
        assert!(seams >= 100.0, "seed {seed}: {seams} dB");
    }
}

#[test]
fn workers_strips_and_panels_change_no_bit() {
    let case = Case::chain(&[([1, 1], 40), ([3, 3], 70), ([1, 1], 3)], [3, 2, 100]).rounded();
    let cramped = [330, 400, 520].map(|kib| Fixture::with_vtcm(kib << 10));
    for (precision, machines) in [(Precision::Int16, 3), (Precision::F16, 0)] {
        let usual = check(Fixture::default().at(precision), &case);
        let machines = Fixture::each_machine().step_by(3).take(machines);
        for fixture in machines.chain(cramped) {
            let found = decode(fixture.at(precision), &case, WHOLE).unwrap();
            assert!(found == usual, "{fixture:?} at {precision:?}");
        }
    }
}

#[test]
fn the_fast_paths_do_less_work() {
    // 2 frames of 5 rows of one column.
    let case = Case::fused([2, 5, 17]).rounded();
    let asked = check_and_count(Precision::Int16, &case);
    // Two tiles of inputs under each tap, on 2 frames and then on 3.
    assert_eq!(asked.wide_steps, 5 * 9 * 2 * (2 + 3));
    assert_eq!(asked.narrow_steps, 5 * 9 * 2 * 3);
    // The first layer, and 2x2 taps of 3 tiles for 2 columns of 10 rows, less the padding.
    assert_eq!(asked.half_steps, 2 * (5 * 2 + (10 * 2 - 2) * 2 * 3 * 2));
    assert_eq!(check_and_count(Precision::Int8, &case), asked);
}

#[test]
fn in_fp16_fusing_saves_copies_and_changes_no_bit() {
    let fixture = Fixture::default().at(Precision::F16);
    for case in [Case::fused([2, 3, 17]), Case::random(2), Case::random(3)] {
        let [(fused, less), (stepwise, more)] = [false, true]
            .map(|is_stepwise| counted(|| decode_by(fixture, &case, 4, is_stepwise).unwrap()));
        assert!(fused == stepwise && less.bytes < more.bytes);
        assert_eq!([less.half_steps, less.wide_steps], [more.half_steps, 0]);
    }
}

#[test]
fn a_folded_upsampling_has_the_same_bits_for_any_bands_and_vtcm() {
    // Columns that double, then some that do not, then the widest that do.
    for (width, activation) in [
        (49, Activation::None),
        (40, Activation::Norm),
        (64, Activation::NormSilu),
    ] {
        let grow = Conv {
            activation,
            upsample: true,
            frames: Frames::Doubled,
            relu: true,
            ..Conv::new(1, [1, 3], 8, 33)
        };
        let convs = [
            Conv::new(0, [1, 1], 8, 8),
            grow,
            Conv::new(2, [1, 1], 33, 3),
        ];
        let case = case_of(8, &convs, [1, 5, width]).rounded();
        let (whole, asked) = counted(|| check(Fixture::default(), &case));
        // Unfolded, the kernel rows that are on the picture would take so many.
        assert!(asked.half_steps < 2 * (10 * 3 - 2) * 3 * 2 * (2 * width as u64).div_ceil(32));
        assert!(decode(Fixture::with_vtcm(100 << 10), &case, WHOLE).unwrap() == whole);
        for band_rows in [1, 3] {
            let seams = psnr(
                &decode(Fixture::default(), &case, band_rows).unwrap(),
                &whole,
            );
            assert!(seams >= 100.0, "{width} wide in {band_rows}: {seams} dB");
        }
    }
}

/// The planner lends idle cache slots to the sources of both.
#[test]
fn two_upsamplings_in_a_row_are_both_folded_in_any_bands() {
    let mut ops = [
        Conv::new(0, [1, 1], 8, 8),
        Conv::new(1, [1, 3], 8, 8),
        Conv::new(2, [1, 3], 8, 8),
        Conv::new(3, [3, 3], 8, 3),
    ];
    (ops[1].upsample, ops[2].upsample) = (true, true);
    let case = case_of(8, &ops, [2, 3, 32]).rounded();
    let whole = check(Fixture::default(), &case);
    let seams = psnr(&decode(Fixture::default(), &case, 3).unwrap(), &whole);
    assert!(seams >= 100.0, "{seams} dB");
}

#[test]
fn int8_changes_no_bit_of_a_decode_with_attention() {
    let (first, last) = (Conv::new(0, [1, 1], 8, 32), Conv::new(2, [1, 1], 32, 3));
    let ops = vec![Op::Conv(first), Op::Attention([1; 3]), Op::Conv(last)];
    let program = Program::new(8, Input::SoftClamp { limit: 1e4 }, ops, 0).unwrap();
    let case = Case::new(program, [1, 3, 32]).rounded();
    let [int16, int8] =
        [Precision::Int16, Precision::Int8].map(|it| check(Fixture::default().at(it), &case));
    assert!(int16 == int8);
}

#[test]
fn refined_layers_match_the_oracle_in_pairs_and_step_by_step() {
    for mut case in [Case::fused([2, 3, 17]), Case::random(20), Case::random(29)] {
        case.program = case.program.with_refined(|_| true);
        let case = case.rounded();
        let whole = check(Fixture::default(), &case);
        let [pairs, stepwise] = [false, true]
            .map(|is_stepwise| decode_by(Fixture::default(), &case, 3, is_stepwise).unwrap());
        assert!(psnr(&pairs, &whole) >= 100.0);
        assert!(psnr(&stepwise, &case.expected()) >= ARITHMETIC_DB);
    }
}

#[test]
fn integer_convolutions_have_the_same_bits_for_any_bands() {
    let mut ops = [
        Conv::new(0, [1, 1], 4, 4),
        Conv::new(1, [1, 1], 4, 20),
        Conv::new(2, [2, 3], 20, 40),
        Conv::new(3, [1, 1], 40, 3),
    ];
    (ops[1].upsample, ops[2].activation, ops[2].relu) = (true, Activation::NormSilu, true);
    let case = case_of(4, &ops, [2, 11, 18]).rounded();
    let (whole, asked) = counted(|| check(Fixture::default(), &case));
    assert!(asked.wide_steps > 0);
    for band_rows in [1, 9] {
        let seams = psnr(
            &decode(Fixture::default(), &case, band_rows).unwrap(),
            &whole,
        );
        assert!(seams >= 100.0, "in {band_rows}: {seams} dB");
    }
}

#[test]
fn the_largest_operands_and_sums_stay_in_range() {
    // Just under the most that a range of 32 holds.
    const GAIN: f32 = 1.318;
    let mut case = normed(512, [3, 3, 3]);
    case.weights[0].gain.fill(GAIN);
    // Every weight is 127 or -127, so a pixel of equal channels is aligned with them all.
    for (output, weights) in case.weights[0].matrix.chunks_mut(27 * 512).enumerate() {
        weights.fill([1.0, 1.0, -1.0][output % 3] / (27.0 * 512.0));
    }
    let mut lone = case.clone();
    case.latent.fill(2.0);
    assert!(check_and_count(Precision::Int16, &case.rounded()).wide_steps > 0);
    // All of each pixel's energy is in its first channel.
    lone.latent[27..].fill(0.0);
    scale(&mut lone.weights[0].matrix, 30.0);
    assert!(check_and_count(Precision::Int16, &lone.rounded()).wide_steps > 0);
}

#[test]
fn a_gain_that_would_leave_few_bits_stays_in_fp16() {
    let is_integer = |first: f32, others: f32| {
        let mut case = normed(96, [1, 2, 20]);
        scale(&mut case.weights[0].gain, others);
        case.weights[0].gain[0] = first;
        scale(&mut case.weights[0].matrix, 1.0 / others);
        scale(
            &mut case.weights[1].matrix,
            (others / first).abs().clamp(0.2, 1.0),
        );
        check_and_count(Precision::Int16, &case.rounded()).wide_steps > 0
    };
    assert!(is_integer(-6.0, 1.0) && is_integer(1000.0, 1000.0) && is_integer(0.1, 0.1));
    assert!(!is_integer(50.0, 1.0) && !is_integer(0.01, 0.01));
}

#[test]
fn an_integer_convolution_takes_large_biases_and_refuses_what_fp16_does() {
    let mut case = normed(8, [1, 2, 5]);
    scale(&mut case.weights[0].bias, 5e4);
    scale(&mut case.weights[1].matrix, 2e-5);
    assert!(check_and_count(Precision::Int16, &case.rounded()).wide_steps > 0);
    let plant: [fn(&mut Case); 3] = [
        |case| scale(&mut case.weights[0].matrix, 1e6),
        |case| case.weights[0].bias[32] = 7e4,
        |case| case.weights[0].matrix[0] = 1e30,
    ];
    for plant in plant {
        let mut case = normed(8, [1, 2, 5]);
        plant(&mut case);
        let [integer, half] = [Precision::Int16, Precision::F16].map(|precision| {
            let outcome = decode(Fixture::default().at(precision), &case, WHOLE);
            outcome.unwrap_err().to_string()
        });
        assert_eq!(integer, half);
    }
}

#[test]
fn bypassing_a_cache_that_holds_only_nan_changes_no_bit() {
    let cases = (0..5).map(Case::random).chain([Case::fused([2, 3, 17])]);
    for case in cases {
        let decode = |fixture| decode(fixture, &case, WHOLE).unwrap();
        assert!(decode(Fixture::bypassing()) == decode(Fixture::default()));
    }
}

#[test]
fn the_widest_convolution_fits_4_mib() {
    let case = Case::chain(&[([1, 1], 512), ([3, 3], 96), ([1, 1], 3)], [3, 1, 2]).rounded();
    check(Fixture::with_vtcm(4 << 20), &case);
}

#[test]
fn the_documented_widths_fit_vtcm() {
    let program = Case::wan_program(96);
    let weights = vec![0_u32; program.weights_len() / 4];
    for (vtcm, width) in [(4 << 20, 3584), (8 << 20, 4096)] {
        let plan = Plan::new(&program, [2, 1, width / 8], Format::HalfTiles).unwrap();
        // Zero pages, which a dry run never touches.
        let mut pages = vec![0; plan.banks()[0] + Tile::BYTES];
        let padding = pages.as_ptr().align_offset(Tile::BYTES);
        let banks = &mut [&mut pages[padding..]];
        Fixture::with_vtcm(vtcm).run(|npu| {
            for step in plan.steps() {
                let run = || decoder::run_step(npu, step, cast_slice(&weights), banks);
                count::record(Mode::Dry, run).unwrap();
            }
            let records = Vec::from_iter(plan.steps().map(Step::to_record));
            let run = || decoder::run(npu, cast_slice(&records), cast_slice(&weights), banks);
            count::record(Mode::Dry, run).unwrap();
        });
    }
}

#[test]
fn the_norm_takes_tiny_huge_and_empty_pixels() {
    let mut case = Case::chain(&[([1, 1], 3)], [1, 1, 40]).rounded();
    for (index, value) in case.latent.iter_mut().enumerate() {
        *value *= [0.0, 1e-3, 1.0, 5e3][index % 4];
    }
    // Far into both tails of SiLU.
    case.weights[0].gain[..2].copy_from_slice(&[12.0, -6.0]);
    scale(&mut case.weights[0].matrix, 0.25);
    check(Fixture::default(), &case.rounded());
}

#[test]
fn an_overflow_is_named() {
    let mut case = Case::chain(&[([1, 3], 8), ([1, 1], 3)], [2, 2, 5]).rounded();
    scale(&mut case.weights[0].matrix, 1e6);
    let error = decode(Fixture::default(), &case, WHOLE).unwrap_err();
    for words in ["latent frame 0", "convolution: a value overflowed"] {
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_damaged_record_is_refused() {
    let case = Case::random(1);
    let (plan, weights) = (case.plan(Format::HalfTiles, WHOLE), case.region());
    let mut bank = tiles(plan.banks()[0] / Tile::BYTES);
    Fixture::default().run(|npu| {
        let mut is_refused = |record: &[u8]| {
            let banks = &mut [cast_slice_mut(&mut bank)];
            let outcome = decoder::run(npu, record, cast_slice(&weights), banks);
            matches!(outcome, Err(Error::Layout(_)))
        };
        for step in plan.steps().take(5) {
            // Rows, width, the target's place and the kind.
            for word in 1..7 {
                let mut record = step.to_record();
                record[word] = u32::MAX - 127;
                assert!(is_refused(cast_slice(&record)), "word {word} of {step:?}");
            }
        }
        assert!(is_refused(&[0; 100]));
    });
}
