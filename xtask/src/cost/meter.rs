//! Records a dry run as its distinct phases, which can then be priced at any rates.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;

use heterovdiff_layout::program::Precision;
use hexagon_ops::hvx_hmx_sys::count::{self, Counts, Mode, Queued};
use hexagon_ops::{Npu, Operation, Workers};

use super::packets::{self, LoopCost};
use super::phase::{Code, Issued, Phase};
use super::published::{
    CALL_PACKETS, CHOICE_PACKETS, LOOSE_PACKETS, POLL_PACKETS, SPLIT_PACKETS, STORE_PACKETS,
};
use super::recording::{Recording, Work};
use super::workloads;
use crate::disassembly::Library;

/// A hot loop that a dry run has reached.
pub struct HotLoop {
    pub cost: anyhow::Result<LoopCost>,
    pub values_per_trip: usize,
    /// Since they were last collected.
    pub entries: u64,
    pub trips: u64,
}

/// Workers that run nothing in parallel, and note what each thread would do.
pub struct Meter<'a> {
    library: &'a Library,
    pub precision: Precision,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    loops: HashMap<&'static str, HotLoop>,
    current: Option<Operation>,
    recording: Recording,
}

impl<'a> Meter<'a> {
    pub fn new(library: &'a Library, precision: Precision) -> Self {
        Self {
            library,
            precision,
            state: RefCell::default(),
        }
    }

    /// A dry run of `kernel`.
    pub fn record<E: Into<anyhow::Error>>(
        &self,
        kernel: impl FnOnce(&mut Npu<'_>) -> Result<(), E>,
    ) -> anyhow::Result<Recording> {
        workloads::counted(Mode::Dry, self.precision, self, kernel)?;
        Ok(self.take())
    }

    /// What has run since the last call.
    pub fn take(&self) -> Recording {
        std::mem::take(&mut self.state.borrow_mut().recording)
    }

    pub fn loops(&self) -> RefMut<'_, HashMap<&'static str, HotLoop>> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.loops)
    }

    /// A thread's own work, which is also added to `total`.
    fn code(&self, counts: &Counts, total: &mut Work) -> Code {
        let mut work = Work {
            other_packets: counts.loose_instructions * LOOSE_PACKETS + counts.scalar_packets,
            extracts: counts.extracts,
            plain_bytes: counts.plain_bytes,
            ..Work::default()
        };
        let mut loops = self.loops();
        for used in &counts.loops {
            let known = loops.entry(used.function).or_insert_with(|| HotLoop {
                cost: packets::find(self.library, used.function),
                values_per_trip: used.values_per_trip,
                entries: 0,
                trips: 0,
            });
            known.entries += used.entries;
            known.trips += used.trips;
            let LoopCost { trip, entry } = known.cost.as_ref().copied().unwrap_or_default();
            work.loop_packets += used.trips * trip.packets;
            work.other_packets += used.entries * (entry.packets + CALL_PACKETS);
            work.stalls += used.trips * trip.stalls + used.entries * entry.stalls;
            work.loads += used.trips * trip.loads + used.entries * entry.loads;
        }
        total.add(&work, 1);
        Code {
            slots: work.loop_packets + work.other_packets + work.stalls,
            loads: work.loads,
            extracts: work.extracts,
            plain_bytes: work.plain_bytes,
        }
    }

    /// Notes a phase in which the lead does `lead`, and then helps with `jobs`.
    fn note(&self, lead: &Counts, jobs: impl Iterator<Item = Counts>, barriers: u64) {
        let mut work = Work {
            barriers,
            ..Work::default()
        };
        let mut phase = Phase {
            lead: self.code(lead, &mut work),
            issued: issued(&lead.queued, &mut work),
            jobs: Vec::new(),
            barriers,
        };
        for job in jobs {
            assert!(job.queued.is_empty(), "a job uses HMX or DMA");
            work.jobs += 1;
            let job = self.code(&job, &mut work);
            match phase.jobs.last_mut() {
                Some((repeats, last)) if *last == job => *repeats += 1,
                _ => phase.jobs.push((1, job)),
            }
        }
        let state = &mut *self.state.borrow_mut();
        match state.current {
            Some(operation) => state.recording.push(operation, phase, &work),
            None => assert!(barriers == 0, "a phase belongs to no operation"),
        }
    }

    /// Notes what the lead did on its own between phases.
    fn catch_up(&self) {
        self.note(&count::take(), std::iter::empty(), 0);
    }
}

/// HMX's and DMA's work, which is also added to `work`. Copies of one kind in a row become one.
fn issued(queued: &[Queued], work: &mut Work) -> Vec<Issued> {
    let mut issued = Vec::new();
    for &queued in queued {
        match queued {
            Queued::Hmx(run) => {
                let feed = run.splits * SPLIT_PACKETS
                    + run.choices * CHOICE_PACKETS
                    + run.stores * STORE_PACKETS
                    + run.polls * POLL_PACKETS;
                work.feed_packets += feed;
                work.hmx_steps += run.steps;
                work.hmx_narrow_steps += run.narrow_steps;
                work.hmx_wide_steps += run.wide_steps;
                work.hmx_stores += run.stores;
                work.hmx_biases += run.biases;
                issued.push(Issued::Hmx {
                    steps: run.steps,
                    narrow_steps: run.narrow_steps,
                    wide_steps: run.wide_steps,
                    stores: run.stores,
                    biases: run.biases,
                    feed,
                });
            }
            Queued::Dma(more) | Queued::BypassingDma(more) => {
                let bypassing = matches!(queued, Queued::BypassingDma(_));
                work.dma_bytes += more;
                work.cached_dma_bytes += if bypassing { 0 } else { more };
                match issued.last_mut() {
                    Some(Issued::Dma {
                        descriptors,
                        bytes,
                        bypasses,
                    }) if *bypasses == bypassing => {
                        *descriptors += 1;
                        *bytes += more;
                    }
                    _ => issued.push(Issued::Dma {
                        descriptors: 1,
                        bytes: more,
                        bypasses: bypassing,
                    }),
                }
            }
            Queued::DmaWait => issued.push(Issued::DmaWait),
            _ => unimplemented!("the cost of {queued:?}"),
        }
    }
    // Every phase ends by waiting.
    issued.pop_if(|last| *last == Issued::DmaWait);
    issued
}

impl Workers for Meter<'_> {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        self.catch_up();
        lead();
        let lead = count::take();
        let jobs = (0..jobs).map(|index| {
            job(index);
            count::take()
        });
        self.note(&lead, jobs, 1);
    }

    fn mark(&self, operation: Option<Operation>) {
        self.catch_up();
        self.state.borrow_mut().current = operation;
    }
}
