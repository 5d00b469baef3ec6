//! What a phase of a kernel asks of the NPU, and how long that takes at given rates.
//!
//! `cargo xtask cost` includes this file, so it and `heterovdiff plan` price a phase alike.

use serde::{Deserialize, Serialize};

use super::rates::NpuRates;

/// A V79's threads with an HVX context. One of them, the lead, also issues HMX and DMA work.
pub const THREADS: usize = 6;

/// The lead does its own work and issues the units', and then helps the workers with the jobs.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Phase {
    pub lead: Code,
    pub issued: Vec<Issued>,
    /// In order, each with how often it comes in a row.
    pub jobs: Vec<(u32, Code)>,
    /// None for what the lead does between two phases.
    pub barriers: u64,
}

/// What one thread runs. It is stored as an array, to keep the embedded phases small.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "[u64; 4]")]
pub struct Code {
    /// Packets and stalls.
    pub slots: u64,
    /// HVX loads in those packets.
    pub loads: u64,
    pub extracts: u64,
    pub plain_bytes: u64,
}

impl From<Code> for [u64; 4] {
    fn from(code: Code) -> Self {
        [code.slots, code.loads, code.extracts, code.plain_bytes]
    }
}

/// Work for a unit that runs beside the threads.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Issued {
    Hmx {
        /// In FP16.
        steps: u64,
        #[serde(default)]
        narrow_steps: u64,
        #[serde(default)]
        wide_steps: u64,
        stores: u64,
        biases: u64,
        /// The lead's packets, to issue them.
        feed: u64,
    },
    Dma {
        descriptors: u64,
        bytes: u64,
        bypasses: bool,
    },
    DmaWait,
}

/// Modelled times.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Seconds {
    /// With the overlap that the code has.
    pub overlapped: f64,
    /// With HVX, HMX and DMA taking turns.
    pub serial: f64,
    pub hvx: f64,
    pub hmx: f64,
    pub memory: f64,
    pub barriers: f64,
}

impl Seconds {
    pub fn add(&mut self, other: &Self, times: f64) {
        self.overlapped += times * other.overlapped;
        self.serial += times * other.serial;
        self.hvx += times * other.hvx;
        self.hmx += times * other.hmx;
        self.memory += times * other.memory;
        self.barriers += times * other.barriers;
    }
}

/// The NPU that phases are priced for.
#[derive(Clone, Copy)]
pub struct Chip {
    pub rates: NpuRates,
    pub threads: usize,
    /// Whether HMX stands still while the lead issues its next instruction.
    pub late_feed: bool,
}

impl Chip {
    pub fn new(rates: NpuRates) -> Self {
        Self {
            rates,
            threads: THREADS,
            late_feed: false,
        }
    }

    pub fn price(&self, phase: &Phase) -> Seconds {
        let mut seconds = Seconds::default();
        let own = self.code(&phase.lead, 0.0);
        let (hmx_idle, lead_free) = self.units(&phase.issued, own, &mut seconds);
        seconds.hvx = self.jobs(&phase.jobs, own, 0.0);
        seconds.barriers = phase.barriers as f64 * self.rates.barrier_seconds;
        seconds.overlapped = self.jobs(&phase.jobs, lead_free, hmx_idle) + seconds.barriers;
        seconds.serial = seconds.hvx + seconds.hmx + seconds.memory + seconds.barriers;
        seconds
    }

    /// The seconds of `code` when loads lose `load_loss` of their throughput.
    fn code(&self, code: &Code, load_loss: f64) -> f64 {
        let rates = &self.rates;
        let slots = code.slots as f64 + code.loads as f64 * load_loss / (1.0 - load_loss);
        let cycles = slots * rates.hvx_packet_cycles + code.extracts as f64 * rates.extract_cycles;
        cycles / rates.core_hertz + code.plain_bytes as f64 / rates.plain_bytes_per_second
    }

    /// Adds the units' busy times to `seconds`, and returns when HMX is done and when the lead is.
    /// The lead is held for as long as HMX works, so a copy overlaps only what is issued after it.
    fn units(&self, issued: &[Issued], mut now: f64, seconds: &mut Seconds) -> (f64, f64) {
        let rates = &self.rates;
        let (mut hmx_idle, mut dma_idle) = (0.0, 0.0);
        for &issued in issued {
            match issued {
                Issued::Hmx {
                    steps,
                    narrow_steps,
                    wide_steps,
                    stores,
                    biases,
                    feed,
                } => {
                    let busy = steps as f64 * rates.hmx_step_cycles
                        + narrow_steps as f64 * rates.hmx_narrow_step_cycles
                        + wide_steps as f64 * rates.hmx_wide_step_cycles
                        + stores as f64 * rates.hmx_store_cycles
                        + biases as f64 * rates.hmx_bias_cycles;
                    let feed = feed as f64 * rates.hvx_packet_cycles;
                    let cycles = match self.late_feed {
                        true => busy + feed,
                        false => busy.max(feed),
                    };
                    seconds.hmx += cycles / rates.core_hertz;
                    now += cycles / rates.core_hertz;
                    hmx_idle = now;
                }
                Issued::Dma {
                    descriptors,
                    bytes,
                    bypasses,
                } => {
                    let rate = match bypasses {
                        true => rates.dma_bypass_bytes_per_second,
                        false => rates.dma_cached_bytes_per_second,
                    };
                    let busy =
                        descriptors as f64 * rates.dma_descriptor_seconds + bytes as f64 / rate;
                    seconds.memory += busy;
                    dma_idle = f64::max(dma_idle, now) + busy;
                }
                Issued::DmaWait => now = now.max(dma_idle),
            }
        }
        (hmx_idle, now.max(dma_idle))
    }

    /// When the last thread is done. Each job goes to the first idle one, and its loads are slow
    /// until `hmx_idle`.
    fn jobs(&self, jobs: &[(u32, Code)], lead_free: f64, hmx_idle: f64) -> f64 {
        let mut threads = vec![0.0; self.threads];
        threads[0] = lead_free;
        let taking = self.rates.job_cycles / self.rates.core_hertz;
        for (repeats, job) in jobs {
            let alone = taking + self.code(job, 0.0);
            let beside = taking + self.code(job, self.rates.hvx_load_loss);
            for _ in 0..*repeats {
                if let Some(now) = threads.iter_mut().min_by(|a, b| a.total_cmp(b)) {
                    *now += match (hmx_idle - *now).max(0.0) {
                        slow if slow >= beside => beside,
                        slow => slow + (1.0 - slow / beside) * alone,
                    };
                }
            }
        }
        threads.into_iter().fold(0.0, f64::max)
    }
}
