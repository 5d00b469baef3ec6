//! A DSP with a cache that is not coherent, and with faults planted under the dispatcher.

#![allow(unsafe_code)]

use std::borrow::{Borrow, BorrowMut};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use heterovdiff_device::Backend;
use heterovdiff_device::npu::link::{Link, lock};
use heterovdiff_layout::message::{Counters, Map};
use heterovdiff_skel::{Crash, Failure, Platform, Resources, Task};
use hexagon_ops::Workers;
use hvx_hmx_sys::model::CachedRegion;

use super::*;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    NoUpkeepBefore,
    NoUpkeepAfter,
    PanicInJob,
    PanicInLead,
}

struct Cached {
    machine: Machine,
    regions: BTreeMap<i32, CachedRegion>,
    fault: Arc<Mutex<Option<Fault>>>,
    has_run: bool,
    /// Lines on which the cache and memory disagreed as a kernel began, or as a region was dropped.
    stale_lines: Arc<Mutex<usize>>,
}

impl Borrow<Machine> for Cached {
    fn borrow(&self) -> &Machine {
        &self.machine
    }
}

impl BorrowMut<Machine> for Cached {
    fn borrow_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }
}

// SAFETY: each view has its region's length, and lasts until `unmap`.
unsafe impl Platform for Cached {
    fn start(&mut self, most_threads: u32) -> Result<Resources, Failure> {
        self.machine.start(most_threads)
    }

    fn map(&mut self, map: Map) -> Result<NonNull<u8>, Failure> {
        // SAFETY: the machine vouches for the pages, and the host waits during a request.
        let region = unsafe { CachedRegion::new(self.machine.map(map)?, map.bytes as usize) };
        Ok(self.regions.entry(map.region).or_insert(region).view())
    }

    fn unmap(&mut self, region: i32) {
        if let Some(mut region) = self.regions.remove(&region) {
            *lock(&self.stale_lines) += region.stale_lines();
        }
    }

    fn clean_caches(&mut self) -> Result<(), Failure> {
        let skipped = if std::mem::take(&mut self.has_run) {
            Fault::NoUpkeepAfter
        } else {
            Fault::NoUpkeepBefore
        };
        if *lock(&self.fault) != Some(skipped) {
            self.regions.values_mut().for_each(CachedRegion::flush);
            self.regions.values_mut().for_each(CachedRegion::invalidate);
        }
        Ok(())
    }

    fn lead(&mut self, task: &mut Task<'_>) -> Result<(), Failure> {
        self.has_run = true;
        let stale = self.regions.values_mut().map(CachedRegion::stale_lines);
        *lock(&self.stale_lines) += stale.sum::<usize>();
        let fault = *lock(&self.fault);
        self.machine
            .lead(&mut |vtcm, workers| task(vtcm, &Planted(workers, fault)))
    }

    fn crashed(&self) -> Option<Crash> {
        self.machine.crashed()
    }

    fn counters() -> Counters {
        Machine::counters()
    }
}

struct Planted<'a>(&'a dyn Workers, Option<Fault>);

impl Workers for Planted<'_> {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        let Self(workers, fault) = *self;
        let job = |index| {
            assert!(fault != Some(Fault::PanicInJob), "planted");
            job(index);
        };
        workers.run(jobs, &job, &mut || {
            assert!(fault != Some(Fault::PanicInLead), "planted");
            lead();
        });
    }
}

/// The fault begins once the session has started.
fn faulty(planted: Option<Fault>, stale_lines: Arc<Mutex<usize>>) -> Npu {
    let (machine, fault) = (Machine::new(4, MODEL_VTCM_BYTES), Arc::default());
    let cached = Cached {
        machine,
        regions: BTreeMap::new(),
        fault: Arc::clone(&fault),
        has_run: false,
        stale_lines,
    };
    let link = Link::new(Model::new(cached));
    let npu = session::Npu::start(
        link,
        Arc::new(Memfd),
        Backend::Model,
        None,
        Precision::default(),
    )
    .unwrap();
    *lock(&fault) = planted;
    Npu(npu)
}

#[test]
fn the_upkeep_on_both_sides_of_a_request_leaves_no_stale_line_of_a_pinned_region() {
    let results = |npu: Npu| [1.0, 2.0].map(|value| npu.cast(&[value; 64]).unwrap());
    let is_stale = |fault| {
        let stale_lines = Arc::default();
        // DMA bypasses the cache, so even those lines change no result.
        assert!(results(faulty(fault, Arc::clone(&stale_lines))) == results(model()));
        *lock(&stale_lines) > 0
    };
    assert!(!is_stale(None));
    assert!(is_stale(Some(Fault::NoUpkeepBefore)) && is_stale(Some(Fault::NoUpkeepAfter)));
}

#[test]
fn a_panic_names_its_operation_and_ends_the_session() {
    for fault in [Fault::PanicInJob, Fault::PanicInLead] {
        let (mut executor, pass) = (
            executor(&faulty(Some(fault), Arc::default())),
            pass(33, 5, 1),
        );
        let mut error = || run(&mut executor, &pass, Expert::Detail).unwrap_err();
        let first = "the NPU failed: running block 0: context projection panicked: planted";
        assert_eq!(error().to_string(), first);
        assert!(error().to_string().contains("panicked: planted"));
    }
}
