//! The probes of `heterovdiff bench npu` measure what the cost model means by each rate.

#[path = "../../../src/commands/bench/npu/derive.rs"]
mod derive;

use std::sync::LazyLock;

use heterovdiff_layout::message::{Counters, Measure, RateProbe, Request, RequestBuffer};
use hexagon_ops::hvx_hmx_sys::count::{self, Mode};
use hexagon_ops::hvx_hmx_sys::model::{Vtcm, declare_clean};
use hexagon_ops::probe::Trial;
use hexagon_ops::{Operation, Serial, Workers};

use self::derive::Reading;
use super::meter::Meter;
use super::phase::{Chip, THREADS};
use super::published::RATES;
use super::rates::NpuRates;
use super::recording::Recording;
use crate::disassembly::Library;
use crate::dsp::{self, Arch};

static TRIALS: LazyLock<Vec<Trial>> = LazyLock::new(|| derive::trials(THREADS, false, true));

/// The timed part of each trial of one sample, in the least VTCM that a session may have.
static RECORDINGS: LazyLock<Vec<Recording>> = LazyLock::new(|| {
    let library = Library::read(&dsp::build(Arch::V79).unwrap(), Arch::V79).unwrap();
    let (meter, mut vtcm) = (Meter::new(&library, Default::default()), Vtcm::new(4 << 20));
    let record = |trial: &Trial| {
        let (mut memory, mut parts) = (vec![0; trial.memory_bytes() + 128], Vec::new());
        let clock = || {
            meter.mark(Some(Operation::ALL[0]));
            parts.push(meter.take());
        };
        count::record(Mode::Dry, || {
            meter.mark(Some(Operation::ALL[0]));
            let mut vtcm = vtcm.lock();
            declare_clean(0..usize::MAX);
            trial.run(&mut vtcm, &meter, &mut memory, clock)
        })
        .unwrap();
        parts.swap_remove(1)
    };
    let sample = &TRIALS[..2 * RateProbe::ALL.len()];
    let recordings = sample.iter().map(record).collect();
    assert!(meter.loops().values().all(|found| found.cost.is_ok()));
    recordings
});

/// What a chip's counters show for each trial, with a fixed cost that must cancel.
fn times(rates: NpuRates) -> Vec<Counters> {
    let time = |recording: &Recording| {
        let seconds = recording.seconds(&Chip::new(rates)) + 3e-4;
        Counters {
            cycles: (seconds * rates.core_hertz) as u64,
            microseconds: (seconds * 1e6) as u64,
        }
    };
    let sample: Vec<_> = RECORDINGS.iter().map(time).collect();
    sample.repeat(TRIALS.len() / sample.len())
}

fn readings(times: &[Counters]) -> Vec<Reading> {
    derive::readings(&TRIALS, times, &RATES.central)
}

#[track_caller]
fn assert_recovered(times: &[Counters], rates: NpuRates) {
    let readings = readings(times);
    let named = readings.iter().map(|one| (one.name, one.rate.ok()));
    let _complete: NpuRates = serde_json::from_value(named.collect()).unwrap();
    for Reading { name, of, rate, .. } in readings {
        let (found, expected) = (rate.unwrap(), of(&rates));
        assert!(
            (found / expected - 1.0).abs() < 0.02,
            "{name} is {found}, not {expected}; have the packets of a probe's loop changed?"
        );
    }
}

/// The central chip's doubts, after `edit` has had each timing of `probe` and its number.
fn doubts(probe: RateProbe, edit: impl Fn(u64, u64) -> u64) -> Vec<(&'static str, &'static str)> {
    let mut times = times(RATES.central);
    let own = TRIALS.iter().zip(&mut times);
    for ((_, time), at) in own.filter(|(trial, _)| trial.probe == probe).zip(0..) {
        time.cycles = edit(time.cycles, at);
        time.microseconds = edit(time.microseconds, at);
    }
    let doubt = |one: Reading| Some((one.name, one.rate.err()?));
    readings(&times).into_iter().filter_map(doubt).collect()
}

#[test]
fn the_probes_give_back_a_chip_s_rates() {
    let slow = NpuRates {
        core_hertz: 1.4e9,
        ..RATES.worst
    };
    for rates in [RATES.best, RATES.central, RATES.worst, slow] {
        let mut times = times(rates);
        assert_recovered(&times, rates);
        // Another process takes the DSP during some of one sample.
        for time in times.iter_mut().take(RECORDINGS.len()).step_by(3) {
            *time += *time;
        }
        assert_recovered(&times, rates);
    }
    let phone: u64 = times(RATES.central).iter().map(|t| t.microseconds).sum();
    assert!((100_000..1_000_000).contains(&phone), "{phone} µs");
}

#[test]
fn a_phone_s_trials_are_valid_requests_and_give_right_results() {
    let mut vtcm = Vtcm::new(4 << 20);
    // A V81 has eight threads.
    for trial in &derive::trials(8, false, true)[..2 * RateProbe::ALL.len()] {
        let request = Request::Measure(Measure {
            probe: trial.probe as u32,
            rounds: trial.rounds as u32,
            size: trial.size as u32,
            threads: trial.threads as u32,
            memory: Default::default(),
        });
        Request::parse(RequestBuffer::new().write(&request).unwrap()).unwrap();
        let once = Trial {
            rounds: 1,
            ..*trial
        };
        let (mut vtcm, mut memory) = (vtcm.lock(), vec![0; once.memory_bytes() + 128]);
        declare_clean(0..usize::MAX);
        let is_right = once.run(&mut vtcm, &Serial, &mut memory, || ());
        assert_eq!(is_right, Ok(true), "{trial:?}");
    }
}

#[test]
fn without_a_cycle_counter_the_published_clock_stands_in() {
    let mut times = times(RATES.central);
    assert_eq!(readings(&times)[0].note, None);
    times.iter_mut().for_each(|time| time.cycles = 0);
    assert_recovered(&times, RATES.central);
    let clock = &readings(&times)[0];
    assert!(clock.measured.is_nan() && clock.note.unwrap().contains("published clock"));
}

#[test]
fn nonsense_is_named_and_gives_no_rate() {
    let flat = "more work took no more time";
    assert_eq!(
        doubts(RateProbe::Stores, |_, _| 7),
        [("hmx_store_cycles", flat), ("hmx_bias_cycles", flat)]
    );
    assert_eq!(
        doubts(RateProbe::Biases, |time, _| time * 4 / 5),
        [("hmx_bias_cycles", "it is negative")]
    );
    assert_eq!(
        doubts(RateProbe::Phases, |time, at| time * (2 + at / 2) / 4),
        [("barrier_seconds", "its timings scatter too much")]
    );
    assert_eq!(
        doubts(RateProbe::Extracts, |time, _| time * 1000),
        [("extract_cycles", "no chip has such a rate")]
    );
    let stopped = vec![Counters::default(); TRIALS.len()];
    assert!(readings(&stopped)[1..].iter().all(|one| one.rate.is_err()));

    let swift = NpuRates {
        dma_bypass_bytes_per_second: 200e9,
        ..RATES.central
    };
    let [.., cached, bypass, _] = &readings(&times(swift))[..] else {
        unreachable!()
    };
    assert_eq!(bypass.rate, Err("HMX outlasted the copies"));
    assert!((cached.directions.unwrap().iter()).all(|rate| (31e9..33e9).contains(rate)));
}

#[test]
fn a_chip_without_integers_lacks_only_their_rates() {
    let trials = derive::trials(THREADS, false, false);
    let all = std::iter::zip(&*TRIALS, times(RATES.central));
    let is_run = |probe| trials.iter().any(|trial| trial.probe == probe);
    let times = Vec::from_iter(all.filter_map(|(trial, time)| is_run(trial.probe).then_some(time)));
    let readings = derive::readings(&trials, &times, &RATES.central);
    let doubts = readings
        .iter()
        .filter_map(|one| Some((one.name, one.rate.err()?)));
    let names = ["hmx_narrow_step_cycles", "hmx_wide_step_cycles"];
    assert!(doubts.eq(names.map(|name| (name, "the NPU does not run in integers"))));
}

#[test]
fn a_cost_that_the_chip_hides_is_zero_and_says_so() {
    let hidden = NpuRates {
        hmx_bias_cycles: -1.0,
        ..RATES.central
    };
    let bias = &readings(&times(hidden))[5];
    assert!(bias.measured < 0.0 && bias.rate == Ok(0.0) && bias.note.is_some());
}
