//! Which probes to time, and the rates that follow from their times.
//!
//! Each probe runs at two sizes. The difference of its two median times, over that of its work, is
//! the time of one unit, with no fixed cost in it. A rate is what is left of such a time after the
//! parts that the cost model charges under other names.
//!
//! A test of `cargo xtask cost` includes this file. It prices the probes on chips of known rates,
//! with the V79 library's packets, and must get those rates back.

use std::ops::{Add, Div, Mul, Sub};

use heterovdiff_layout::message::{Counters, RateProbe};
use hexagon_ops::probe::{
    BESIDE_LOADS, CHAIN, DEEP, LOADS, LONG_ROW, PHASE_RUNS, RUN, SHORT, SHORT_ROW, Trial,
    UNIT_BYTES,
};

use super::NpuRates;

/// Packets of a V79 for one vector of exp2. Other chips count in these too, as the cost model does.
const EXP2_PACKETS: usize = 5;
/// Packets that the cost model charges for an extract, beside its wait.
const EXTRACT_PACKETS: usize = 2;
/// Timings of each size, of which the median counts.
const SAMPLES: usize = 5;
/// A rate may be this uncertain, as a share of itself or of its published value.
const MOST_NOISE: f64 = 0.25;
/// No chip is so many times faster or slower than the published one.
const FARTHEST: f64 = 100.0;

/// The rounds and the two sizes. The larger takes a V79 some milliseconds.
fn extent(probe: RateProbe) -> (usize, [usize; 2]) {
    use RateProbe::*;
    match probe {
        Steps | NarrowSteps | WideSteps => (32, [256, 1024]),
        Stores | Biases => (32, [64, 256]),
        Loads | LoadsBesideHmx => (32, [32, 128]),
        LongRows | Extracts => (24, [8, 32]),
        ShortRows => (24, [32, 128]),
        Jobs => (512, [2, 6]),
        Phases => (4, [64, 256]),
        // These go through 22 to 68 MiB, which is far more than any cache holds.
        Descriptors => (160, [3, 31]),
        CachedReads | CachedWrites | BypassingReads | BypassingWrites | PlainLoads => {
            (80, [24, 72])
        }
    }
}

/// What to time. The samples of a probe lie apart, so that one disturbance spoils only one.
/// `small` only shows that the probes work.
pub fn trials(threads: usize, small: bool, integers: bool) -> Vec<Trial> {
    let both = |probe| {
        let (rounds, sizes) = if small { (1, [0, 1]) } else { extent(probe) };
        sizes.map(|size| Trial {
            probe,
            rounds,
            size,
            threads,
        })
    };
    let samples = if small { 1 } else { SAMPLES };
    let is_integer = |probe: &_| matches!(probe, RateProbe::NarrowSteps | RateProbe::WideSteps);
    let probes = RateProbe::ALL.into_iter();
    let probes = probes.filter(|probe| integers || !is_integer(probe));
    Vec::from_iter(probes.flat_map(both)).repeat(samples)
}

/// One field of [`NpuRates`], as it was measured.
pub struct Reading {
    pub name: &'static str,
    pub of: fn(&NpuRates) -> f64,
    /// What the times give, whether or not it makes sense.
    pub measured: f64,
    /// What the cost model may use, or why there is nothing.
    pub rate: Result<f64, &'static str>,
    /// Why `rate` is not `measured`.
    pub note: Option<&'static str>,
    /// Of DMA: reads alone, and writes alone.
    pub directions: Option<[f64; 2]>,
}

/// Every rate, from what each of `trials` took.
pub fn readings(trials: &[Trial], times: &[Counters], published: &NpuRates) -> Vec<Reading> {
    use RateProbe::*;
    let has_cycles = times.iter().any(|time| time.cycles > 0);
    let seconds = |probe| unit(trials, times, probe, |time| time.microseconds) / 1_000_000;
    let cycles = |probe| match has_cycles {
        true => unit(trials, times, probe, |time| time.cycles),
        false => seconds(probe) * published.core_hertz,
    };
    macro_rules! reading {
        ($judge:ident $field:ident: $estimate:expr) => {
            Reading::$judge(stringify!($field), |all| all.$field, $estimate, published)
        };
    }

    let mut clock = reading!(positive core_hertz: cycles(LongRows) / seconds(LongRows));
    if !has_cycles {
        (clock.measured, clock.rate) = (f64::NAN, Ok(published.core_hertz));
        clock.note =
            Some("the DSP counts no cycles, so cycles are its time at the published clock");
    }
    let step = cycles(Steps) / DEEP;
    let store = cycles(Stores) / RUN - step * SHORT as f64;
    let packet = (cycles(LongRows) - cycles(ShortRows)) / ((LONG_ROW - SHORT_ROW) * EXP2_PACKETS);
    let extract = cycles(Extracts) / CHAIN - packet * EXTRACT_PACKETS as f64;
    // HMX is busy for a part of the loads' time. They fall behind by their loss, times that part.
    let loss = (cycles(LoadsBesideHmx) - cycles(Loads)) / cycles(Steps) / BESIDE_LOADS;
    let loss = loss.unless(loss.value >= 1.0, "the loads stood still beside HMX");
    let busiest = (seconds(Biases) * PHASE_RUNS as f64).max(seconds(Jobs));
    let plain = seconds(PlainLoads) / UNIT_BYTES - seconds(Loads) / (LOADS * 128);

    let dma = |probes: [RateProbe; 2]| {
        let [reads, writes] = probes.map(|probe| {
            let is_hidden = seconds(probe).value < 1.05 * seconds(Steps).value;
            seconds(probe).unless(is_hidden, "HMX outlasted the copies") / UNIT_BYTES
        });
        let directions = [reads, writes].map(|byte| byte.value.recip());
        (((reads + writes) / 2).recip(), Some(directions))
    };
    let cached = dma([CachedReads, CachedWrites]);
    let bypass = dma([BypassingReads, BypassingWrites]);
    vec![
        clock,
        reading!(positive hmx_step_cycles: step),
        reading!(positive hmx_narrow_step_cycles: cycles(NarrowSteps) / DEEP),
        reading!(positive hmx_wide_step_cycles: cycles(WideSteps) / DEEP),
        reading!(added hmx_store_cycles: store),
        reading!(added hmx_bias_cycles: cycles(Biases) - cycles(Stores)),
        reading!(positive hvx_packet_cycles: packet),
        reading!(added hvx_load_loss: loss),
        reading!(added extract_cycles: extract),
        reading!(added job_cycles: cycles(Jobs) - cycles(ShortRows)),
        reading!(positive barrier_seconds: seconds(Phases) - busiest),
        reading!(added dma_descriptor_seconds: seconds(Descriptors)),
        Reading {
            directions: cached.1,
            ..reading!(positive dma_cached_bytes_per_second: cached.0)
        },
        Reading {
            directions: bypass.1,
            ..reading!(positive dma_bypass_bytes_per_second: bypass.0)
        },
        reading!(positive plain_bytes_per_second: plain.recip()),
    ]
}

impl Reading {
    /// A cost that the chip may hide altogether.
    fn added(
        name: &'static str,
        of: fn(&NpuRates) -> f64,
        estimate: Estimate,
        published: &NpuRates,
    ) -> Self {
        let (Estimate { value, noise, .. }, expected) = (estimate, of(published));
        let scale = value.abs().max(expected);
        let judged = estimate
            .unless(noise > MOST_NOISE * scale, "its timings scatter too much")
            .unless(value < -MOST_NOISE * expected, "it is negative")
            .unless(
                !(..FARTHEST * expected).contains(&value),
                "no chip has such a rate",
            );
        let is_nil = value < 0.0 && judged.doubt.is_none();
        Self {
            name,
            of,
            measured: value,
            rate: judged.doubt.map_or(Ok(value.max(0.0)), Err),
            note: is_nil.then_some("too small to measure, so taken as 0"),
            directions: None,
        }
    }

    fn positive(
        name: &'static str,
        of: fn(&NpuRates) -> f64,
        estimate: Estimate,
        published: &NpuRates,
    ) -> Self {
        let is_tiny = estimate.value < of(published) / FARTHEST;
        let estimate = estimate.unless(is_tiny, "no chip has such a rate");
        Self::added(name, of, estimate, published)
    }
}

/// What one unit of `probe` takes, in ticks of `counter`.
fn unit(
    trials: &[Trial],
    times: &[Counters],
    probe: RateProbe,
    counter: fn(&Counters) -> u64,
) -> Estimate {
    let own = || std::iter::zip(trials, times).filter(|(trial, _)| trial.probe == probe);
    let units = |trial: &Trial| trial.rounds * trial.size;
    let all = || own().map(|(trial, _)| units(trial));
    let [least, most] = [all().min(), all().max()].map(Option::unwrap_or_default);
    let ticks = |wanted| {
        let samples = own().filter(|(trial, _)| units(trial) == wanted);
        let samples: Vec<_> = samples.map(|(_, time)| counter(time) as f64).collect();
        let value = median(samples.iter().copied());
        Estimate {
            value,
            noise: median(samples.iter().map(|sample| (sample - value).abs())).max(0.5),
            doubt: None,
        }
    };
    let (long, short) = (ticks(most), ticks(least));
    let more = (long - short).unless(own().count() == 0, "the NPU does not run in integers");
    let more = more.unless(long.value == 0.0, "the clock did not advance");
    // The descriptors' bytes do not grow, so their time need not.
    let is_flat = more.value <= 0.0 && probe != RateProbe::Descriptors;
    more.unless(is_flat, "more work took no more time") / (most - least)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// A value, how far off it may be, and the first reason to distrust what it was made from.
#[derive(Clone, Copy)]
struct Estimate {
    value: f64,
    noise: f64,
    doubt: Option<&'static str>,
}

impl Estimate {
    fn unless(mut self, is_wrong: bool, why: &'static str) -> Self {
        self.doubt = self.doubt.or(is_wrong.then_some(why));
        self
    }

    fn max(self, other: Self) -> Self {
        let doubt = self.doubt.or(other.doubt);
        let larger = std::cmp::max_by(self, other, |a, b| a.value.total_cmp(&b.value));
        Self { doubt, ..larger }
    }

    fn recip(self) -> Self {
        Self {
            value: self.value.recip(),
            noise: self.noise / self.value.powi(2),
            ..self
        }
    }
}

impl Add for Estimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            noise: self.noise.hypot(other.noise),
            doubt: self.doubt.or(other.doubt),
        }
    }
}

impl Sub for Estimate {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f64> for Estimate {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            value: self.value * factor,
            noise: self.noise * factor.abs(),
            ..self
        }
    }
}

impl Div<usize> for Estimate {
    type Output = Self;

    fn div(self, count: usize) -> Self {
        self * (1.0 / count as f64)
    }
}

impl Div for Estimate {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        let value = self.value / other.value;
        Self {
            value,
            noise: self.noise.hypot(value * other.noise) / other.value.abs(),
            doubt: self.doubt.or(other.doubt),
        }
    }
}
