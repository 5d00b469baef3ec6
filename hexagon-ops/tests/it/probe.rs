//! The probes of the rates do their work, and notice when it was not done.

use std::cell::Cell;

use hexagon_ops::hvx_hmx_sys::Vector;
use hexagon_ops::hvx_hmx_sys::model::{Settings, Vtcm, declare_clean};
use hexagon_ops::layout::message::RateProbe::{self, *};
use hexagon_ops::probe::Trial;
use hexagon_ops::{Error, Workers};

/// Workers that leave out a part of each phase while the clock runs.
#[derive(Default)]
struct Lazy {
    is_timed: Cell<bool>,
    skips_lead: bool,
    skips_a_job: bool,
}

impl Workers for Lazy {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        if !(self.is_timed.get() && self.skips_lead) {
            lead();
        }
        (usize::from(self.is_timed.get() && self.skips_a_job)..jobs).for_each(job);
    }
}

fn trial(probe: RateProbe) -> Trial {
    Trial {
        probe,
        rounds: 2,
        size: 3,
        threads: 3,
    }
}

fn run(trial: Trial, memory_bytes: usize, workers: &Lazy) -> Result<bool, Error> {
    let mut memory = vec![Vector::zero(); memory_bytes / Vector::BYTES];
    let memory = bytemuck::cast_slice_mut(&mut memory);
    let clock = || workers.is_timed.set(!workers.is_timed.get());
    let mut vtcm = Vtcm::new(2 << 20);
    let mut vtcm = vtcm.lock();
    declare_clean(0..usize::MAX);
    trial.run(&mut vtcm, workers, memory, clock)
}

#[test]
fn each_probe_checks_the_work_of_the_lead_and_of_every_job() {
    for probe in RateProbe::ALL {
        let passes = |skips_lead, skips_a_job| {
            let workers = Lazy {
                skips_lead,
                skips_a_job,
                ..Lazy::default()
            };
            run(trial(probe), trial(probe).memory_bytes(), &workers).unwrap()
        };
        for settings in Settings::roundings() {
            assert!(settings.apply(|| passes(false, false)), "{probe:?}");
        }
        let only_jobs = [LongRows, ShortRows, Jobs, Extracts, Loads, PlainLoads].contains(&probe);
        let has_jobs = only_jobs || [LoadsBesideHmx, Phases].contains(&probe);
        assert_eq!(passes(true, false), only_jobs, "{probe:?}");
        assert_eq!(passes(false, true), !has_jobs, "{probe:?}");
    }
}

#[test]
fn short_memory_is_refused() {
    let trial = trial(CachedWrites);
    let outcome = run(trial, trial.memory_bytes() - 1, &Lazy::default());
    assert!(matches!(outcome, Err(Error::Scratch { .. })), "{outcome:?}");
}
