//! Turns the counts of each phase into time.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, HashMap};

use hexagon_ops::hvx_hmx_sys::count::{self, Counts, Queued};
use hexagon_ops::{Operation, Workers};
use serde::Serialize;

use super::packets::{self, LoopCost};
use super::rates::*;
use crate::disassembly::Library;

macro_rules! sums {
    ($(#[$doc:meta])* $name:ident: $type:ty { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Serialize)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $name {
            fn add(&mut self, other: &Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}

sums! {
    /// What was counted.
    Work: u64 {
        /// In the trips of hot loops.
        loop_packets,
        /// Around hot loops, and HVX instructions outside them.
        other_packets,
        stalls,
        hmx_steps,
        hmx_stores,
        /// Scalar, to issue HMX's work.
        feed_packets,
        dma_bytes,
        plain_bytes,
        jobs,
        barriers,
    }
}

sums! {
    /// Modelled times.
    Seconds: f64 {
        /// With the overlap that the code has.
        overlapped,
        /// With HVX, HMX and DMA taking turns.
        serial,
        hvx,
        hmx,
        memory,
        barriers,
    }
}

/// The cost of one operation, or of several.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Cost {
    pub seconds: Seconds,
    pub work: Work,
}

impl Cost {
    pub fn add(&mut self, other: &Self) {
        self.seconds.add(&other.seconds);
        self.work.add(&other.work);
    }

    /// The busiest unit.
    pub fn bound(&self) -> &'static str {
        let units = [
            (self.seconds.hvx, "HVX"),
            (self.seconds.hmx, "HMX"),
            (self.seconds.memory, "memory"),
            (self.seconds.barriers, "barriers"),
        ];
        let busiest = units.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
        busiest.map_or("", |(_, unit)| unit)
    }
}

/// A hot loop that a dry run has reached.
pub struct HotLoop {
    pub cost: anyhow::Result<LoopCost>,
    pub values_per_trip: usize,
    /// Since they were last collected.
    pub entries: u64,
    pub trips: u64,
}

/// Workers that run nothing in parallel, and work out how long six threads would take.
pub struct Meter<'a> {
    library: &'a Library,
    pub dma_bandwidth: f64,
    /// Whether HMX stands still while the thread issues its next instruction.
    pub late_feed: bool,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    loops: HashMap<&'static str, HotLoop>,
    /// The code of an operation.
    current: Option<u32>,
    operations: BTreeMap<u32, Cost>,
}

impl<'a> Meter<'a> {
    pub fn new(library: &'a Library) -> Self {
        Self {
            library,
            dma_bandwidth: DMA_BANDWIDTH,
            late_feed: false,
            state: RefCell::default(),
        }
    }

    /// The cost of each operation since the last call, by its code.
    pub fn take(&self) -> BTreeMap<u32, Cost> {
        std::mem::take(&mut self.state.borrow_mut().operations)
    }

    pub fn loops(&self) -> RefMut<'_, HashMap<&'static str, HotLoop>> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.loops)
    }

    /// Adds the thread's own work to `cost`, and returns its seconds.
    fn thread(&self, counts: &Counts, cost: &mut Cost) -> f64 {
        let mut work = Work {
            other_packets: counts.loose_instructions * LOOSE_PACKETS,
            stalls: counts.extracts * EXTRACT_PACKETS,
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
        }
        cost.work.add(&work);
        let slots = work.loop_packets + work.other_packets + work.stalls;
        slots as f64 * PACKET + work.plain_bytes as f64 / PLAIN_BANDWIDTH
    }

    /// Adds HMX's and DMA's work to `cost`, and returns when the issuing thread is free again. It
    /// is held for as long as HMX works, so a copy overlaps only the HMX work issued after it.
    fn units(&self, counts: &Counts, cost: &mut Cost) -> f64 {
        let (mut now, mut dma_idle) = (0.0, 0.0);
        for &queued in &counts.queued {
            match queued {
                Queued::Hmx(run) => {
                    let busy = run.steps as f64 * HMX_STEP
                        + run.stores as f64 * HMX_STORE
                        + run.biases as f64 * HMX_BIAS;
                    let packets = run.splits * SPLIT_PACKETS + run.stores * STORE_PACKETS;
                    let feed = packets as f64 * PACKET;
                    let seconds = if self.late_feed {
                        busy + feed
                    } else {
                        busy.max(feed)
                    };
                    cost.work.feed_packets += packets;
                    cost.work.hmx_steps += run.steps;
                    cost.work.hmx_stores += run.stores;
                    cost.seconds.hmx += seconds;
                    now += seconds;
                }
                Queued::Dma(bytes) | Queued::BypassingDma(bytes) => {
                    let seconds = DMA_DESCRIPTOR + bytes as f64 / self.dma_bandwidth;
                    cost.work.dma_bytes += bytes;
                    cost.seconds.memory += seconds;
                    dma_idle = f64::max(dma_idle, now) + seconds;
                }
                _ => now = now.max(dma_idle),
            }
        }
        now.max(dma_idle)
    }

    /// Charges a phase in which the lead does `lead`, and then helps with `jobs`.
    fn charge(&self, lead: &Counts, jobs: impl Iterator<Item = Counts>, barriers: u64) {
        let mut cost = Cost::default();
        let own = self.thread(lead, &mut cost);
        let (mut beside, mut alone) = ([0.0; THREADS], [0.0; THREADS]);
        (beside[0], alone[0]) = (own + self.units(lead, &mut cost), own);
        for job in jobs {
            assert!(job.queued.is_empty(), "a job uses HMX or DMA");
            let seconds = self.thread(&job, &mut cost) + JOB_PACKETS as f64 * PACKET;
            cost.work.jobs += 1;
            give_to_first_idle(&mut beside, seconds);
            give_to_first_idle(&mut alone, seconds);
        }
        cost.work.barriers = barriers;
        let last = |threads: [f64; THREADS]| threads.into_iter().fold(0.0, f64::max);
        let seconds = &mut cost.seconds;
        seconds.hvx = last(alone);
        seconds.barriers = barriers as f64 * BARRIER;
        seconds.overlapped = last(beside) + seconds.barriers;
        seconds.serial = seconds.hvx + seconds.hmx + seconds.memory + seconds.barriers;
        let state = &mut *self.state.borrow_mut();
        match state.current {
            Some(operation) => state.operations.entry(operation).or_default().add(&cost),
            None => assert!(barriers == 0, "a phase belongs to no operation"),
        }
    }

    /// Charges what the lead did on its own between phases.
    fn catch_up(&self) {
        self.charge(&count::take(), std::iter::empty(), 0);
    }
}

fn give_to_first_idle(threads: &mut [f64; THREADS], seconds: f64) {
    if let Some(first) = threads.iter_mut().min_by(|a, b| a.total_cmp(b)) {
        *first += seconds;
    }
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
        self.charge(&lead, jobs, 1);
    }

    fn mark(&self, operation: Option<Operation>) {
        self.catch_up();
        self.state.borrow_mut().current = operation.map(|operation| operation as u32);
    }
}
