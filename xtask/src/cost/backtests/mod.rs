//! Others' measurements of silicon, beside what the pricing code gives for the same work.

mod peers;

use serde::Serialize;

use super::phase::{Chip, Code, Issued, Phase};
use super::published::RATES;

#[derive(Serialize)]
pub struct BackTest {
    /// With its unit, and a link that the evidence page defines.
    pub name: &'static str,
    /// Whether the model was made without this measurement.
    pub standing: &'static str,
    pub measured: f64,
    pub modelled: f64,
    /// Why the two are more than 15% apart, if they are.
    pub miss: Option<&'static str>,
}

impl BackTest {
    fn independent(name: &'static str, measured: f64, modelled: f64) -> Self {
        Self {
            name,
            standing: "Independent",
            measured,
            modelled,
            miss: None,
        }
    }

    fn source(name: &'static str, measured: f64, modelled: f64) -> Self {
        Self {
            standing: "A rate's source",
            ..Self::independent(name, measured, modelled)
        }
    }

    fn misses(self, because: &'static str) -> Self {
        Self {
            miss: Some(because),
            ..self
        }
    }

    pub fn difference(&self) -> f64 {
        self.modelled / self.measured - 1.0
    }
}

/// The peers' loops are not ours, and their issuing is taken to be hidden.
fn hmx(steps: u64, stores: u64, biases: u64) -> Issued {
    Issued::Hmx {
        steps,
        narrow_steps: 0,
        wide_steps: 0,
        stores,
        biases,
        feed: 0,
    }
}

fn integers(narrow_steps: u64, wide_steps: u64, stores: u64, biases: u64) -> Issued {
    Issued::Hmx {
        steps: 0,
        narrow_steps,
        wide_steps,
        stores,
        biases,
        feed: 0,
    }
}

fn dma(descriptors: u64, bytes: u64, bypasses: bool) -> Issued {
    Issued::Dma {
        descriptors,
        bytes,
        bypasses,
    }
}

fn seconds(chip: &Chip, issued: &[Issued], jobs: &[(u32, Code)], barriers: u64) -> f64 {
    let phase = Phase {
        issued: issued.into(),
        jobs: jobs.into(),
        barriers,
        ..Phase::default()
    };
    chip.price(&phase).overlapped
}

const CHEAP_PLANES: &str = "A plane is priced as a 16-bit store is, but adds only 5 to 10 cycles there. \
                            The central step is also 5% slower than TileLang's.";

fn units(chip: &Chip) -> Vec<BackTest> {
    let cycles = |work| seconds(chip, &[work], &[], 0) * chip.rates.core_hertz;
    let copy = |descriptors, bytes, bypasses| {
        bytes as f64 / seconds(chip, &[dma(descriptors, bytes, bypasses)], &[], 0) / 1e9
    };
    // HMX has a thread of its own there. The loads outlast it a little, so that they end the phase.
    let loads_beside_hmx = |threads: u32| {
        let (mut chip, loads) = (*chip, 1 << 20);
        chip.threads = 1 + threads as usize;
        let job = Code {
            slots: loads,
            loads,
            ..Code::default()
        };
        let slow = chip.rates.hvx_packet_cycles / (1.0 - chip.rates.hvx_load_loss);
        let steps = (0.999 * loads as f64 * slow / chip.rates.hmx_step_cycles) as u64;
        let seconds = seconds(&chip, &[hmx(steps, 0, 0)], &[(threads, job)], 0);
        f64::from(threads) * loads as f64 * 128.0 / seconds / 1e9
    };
    vec![
        BackTest::independent(
            "[TileLang]: a GEMM of 256x256x2048 in VTCM, cycles a step",
            8.29,
            cycles(hmx(4096, 64, 1)) / 4096.0,
        ),
        BackTest::source(
            "[EXP-0310]: HMX on 3 MiB of each operand, cycles a step",
            8.16,
            cycles(hmx(1536, 1, 0)) / 1536.0,
        ),
        BackTest::source(
            "[cdsp_peak]: a bias load, 64 steps and a store, cycles",
            596.9,
            cycles(hmx(64, 1, 1)),
        ),
        BackTest::independent(
            "[TileLang]: a narrow GEMM of 256x256x2048 to four planes, cycles for 32x32x32",
            3.65,
            cycles(integers(2048, 0, 128, 4)) / 4096.0,
        )
        .misses(CHEAP_PLANES),
        BackTest::independent(
            "[TileLang]: the same of 128x256x8192",
            3.56,
            cycles(integers(4096, 0, 64, 4)) / 8192.0,
        ),
        BackTest::independent(
            "[TileLang]: 64 wide steps and two planes of each half, cycles for 32x32x32",
            2.17,
            cycles(integers(0, 64, 4, 0)) / 256.0,
        )
        .misses(CHEAP_PLANES),
        BackTest::source(
            "[cdsp_peak]: 16 narrow steps and a 16-bit store, cycles",
            136.2,
            cycles(integers(16, 0, 1, 0)),
        ),
        BackTest::independent(
            "[cdsp_peak]: one integer step and a 16-bit store, cycles",
            43.7,
            cycles(integers(1, 0, 1, 0)),
        )
        .misses(
            "That loop calls a function and clears the accumulator for each tile, which takes 27 \
             cycles even with an 8-bit store. But a store may also cost more after a short \
             product, as attention's are; the worst case allows for that.",
        ),
        BackTest::independent(
            "[EXP-0310]: DMA of 8 MiB through the cache, GB/s",
            37.61,
            copy(8, 8 << 20, false),
        )
        .misses("That is a probe on an idle DSP. The central rate is an application's."),
        BackTest::independent(
            "[EXP-0310]: the same past the cache, GB/s",
            63.33,
            copy(8, 8 << 20, true),
        ),
        BackTest::source(
            "[nntrainer]: DMA of 21 MiB through the cache, GB/s",
            32.45,
            copy(10, 21 << 20, false),
        ),
        BackTest::source(
            "[EXP-0311]: six threads' loads beside HMX, GB/s",
            491.9,
            loads_beside_hmx(6),
        ),
        BackTest::independent("[EXP-0311]: one thread's, GB/s", 74.0, loads_beside_hmx(1)),
    ]
}

/// At the central published rates.
pub fn all() -> Vec<BackTest> {
    let chip = Chip::new(RATES.central);
    let mut tests = units(&chip);
    tests.extend(peers::attention(&chip));
    tests.extend(peers::gemms(&chip));
    tests
}

#[test]
fn each_is_within_15_percent_or_says_why_not() {
    for test in all() {
        let (name, difference) = (test.name, test.difference());
        let is_close = difference.abs() <= 0.15;
        assert_eq!(is_close, test.miss.is_none(), "{name}: {difference:+.3}");
    }
}
