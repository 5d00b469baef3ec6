//! What a dry run asked for, and what that costs on a chip.

use std::collections::BTreeMap;

use hexagon_ops::Operation;
use serde::Serialize;

use super::phase::{Chip, Phase, Seconds};
use super::rates::NpuRates;

macro_rules! work {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// What was counted.
        #[derive(Clone, Copy, Debug, Default, Serialize)]
        pub struct Work {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl Work {
            pub fn add(&mut self, other: &Self, times: u64) {
                $(self.$field += times * other.$field;)*
            }
        }
    };
}

work! {
    /// In the trips of hot loops.
    loop_packets,
    /// Around hot loops, HVX instructions outside them, and the scalar work that kernels declare.
    other_packets,
    stalls,
    /// By HVX, in the functions of hot loops.
    loads,
    extracts,
    /// In FP16.
    hmx_steps,
    hmx_narrow_steps,
    hmx_wide_steps,
    hmx_stores,
    hmx_biases,
    /// Scalar, to issue HMX's work.
    feed_packets,
    dma_bytes,
    /// Those of them that go through the cache.
    cached_dma_bytes,
    plain_bytes,
    jobs,
    barriers,
}

impl Work {
    /// With the packets that extracts wait for.
    pub fn all_stalls(&self, rates: &NpuRates) -> f64 {
        self.stalls as f64 + self.extracts as f64 * rates.extract_cycles / rates.hvx_packet_cycles
    }
}

/// The work of each operation, by its code.
#[derive(Clone, Default)]
pub struct Recording(BTreeMap<u32, Recorded>);

#[derive(Clone, Default)]
struct Recorded {
    work: Work,
    /// With how often each came.
    phases: BTreeMap<Phase, u64>,
}

/// A workload's cost, in all and by operation.
#[derive(Serialize)]
pub struct Run {
    #[serde(flatten)]
    pub total: Cost,
    pub bound: &'static str,
    pub kernels: Vec<Kernel>,
}

#[derive(Serialize)]
pub struct Kernel {
    #[serde(skip)]
    pub operation: Operation,
    pub name: &'static str,
    #[serde(flatten)]
    pub cost: Cost,
    pub bound: &'static str,
}

/// The cost of one operation, or of several.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Cost {
    pub seconds: Seconds,
    pub work: Work,
}

impl Cost {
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

impl Recording {
    pub fn push(&mut self, operation: Operation, phase: Phase, work: &Work) {
        let own = self.0.entry(operation as u32).or_default();
        own.work.add(work, 1);
        if phase != Phase::default() {
            *own.phases.entry(phase).or_default() += 1;
        }
    }

    pub fn add(&mut self, other: &Self, times: u64) {
        for (&code, other) in &other.0 {
            let own = self.0.entry(code).or_default();
            own.work.add(&other.work, times);
            for (phase, count) in &other.phases {
                *own.phases.entry(phase.clone()).or_default() += times * count;
            }
        }
    }

    /// Each distinct phase of an operation, with how often it came.
    pub fn phases(&self) -> impl Iterator<Item = (&Phase, u64)> {
        let phases = self.0.values().flat_map(|own| &own.phases);
        phases.map(|(phase, &repeats)| (phase, repeats))
    }

    pub fn price(&self, chip: &Chip) -> Run {
        let mut total = Cost::default();
        let kernels = self.0.iter().map(|(&code, Recorded { work, phases })| {
            let mut seconds = Seconds::default();
            for (phase, &count) in phases {
                seconds.add(&chip.price(phase), count as f64);
            }
            total.seconds.add(&seconds, 1.0);
            total.work.add(work, 1);
            let (operation, work) = (Operation::ALL[code as usize], *work);
            let cost = Cost { seconds, work };
            Kernel {
                operation,
                name: operation.name(),
                bound: cost.bound(),
                cost,
            }
        });
        let kernels = kernels.collect();
        Run {
            bound: total.bound(),
            total,
            kernels,
        }
    }

    /// With the overlap that the code has.
    pub fn seconds(&self, chip: &Chip) -> f64 {
        self.price(chip).total.seconds.overlapped
    }
}
