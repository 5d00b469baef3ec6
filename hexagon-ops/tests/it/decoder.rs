//! The decoder's kernels, against the FP64 oracle on the same INT8 weights.

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_layout::decoder::{Buffer, DecodeError, Engine, EngineError, Format, Plan, Step};
use heterovdiff_reference::decoder::Case;
use heterovdiff_reference::metrics::psnr;
use hexagon_ops::{Error, Npu, decoder};
use hvx_hmx_sys::Tile;
use hvx_hmx_sys::count::{self, Mode};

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

/// Decodes in an arena that is full of NaN.
fn decode(fixture: Fixture, case: &Case, band_rows: usize) -> Result<Vec<f32>, DecodeError> {
    let plan = case.plan(Format::HalfTiles, band_rows);
    let banks = plan.banks().iter().map(|bytes| tiles(bytes / Tile::BYTES));
    fixture.run(|npu| {
        let mut kernels = Kernels {
            npu,
            weights: case.region(),
            banks: banks.collect(),
            bypasses: fixture.bypasses,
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
    let usual = check(Fixture::default(), &case);
    let cramped = [330, 400, 520].map(|kib| Fixture::with_vtcm(kib << 10));
    for fixture in Fixture::each_machine().step_by(3).chain(cramped) {
        let found = decode(fixture, &case, WHOLE).unwrap();
        assert!(found == usual, "{fixture:?}");
    }
}

#[test]
fn bypassing_a_cache_that_holds_only_nan_changes_no_bit() {
    for case in (0..6).map(|seed| Case::random(seed).rounded()) {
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
