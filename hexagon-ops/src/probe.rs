//! The probes of the NPU's rates: phases like the kernels', with work of known amounts.
//!
//! A probe gives each of HMX, HVX and memory one kind of work, or none. It fills its buffers, runs
//! its rounds between two readings of a clock, and then checks what they left. The host times each
//! at two sizes, so that what does not grow with the size cancels.
//!
//! DMA is timed only on long contiguous copies. Kernels also issue strided ones, which may be slower.

use core::iter::{once, zip};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use heterovdiff_layout::message::RateProbe;
use hvx_hmx_sys::{Bias, Convert, NarrowTile, Tile, Vector, Weights, WideTile, hot, hvx, prefetch};

use crate::arena::Arena;
use crate::exp2::exp2_row;
use crate::fault::any_bits;
use crate::jobs::{Jobs, jobs};
use crate::lead::Lead;
use crate::npu::Threads;
use crate::{Error, Npu, Workers};

/// Steps of a deep product, which is the most that one instruction takes.
pub const DEEP: usize = 32;
/// Steps of a short product, as of attention's scores for heads of 128.
pub const SHORT: usize = 4;
/// Short products in a run.
pub const RUN: usize = 16;
/// Runs in a phase of [`RateProbe::Phases`]. They outlast its jobs a little, as attention's do.
pub const PHASE_RUNS: usize = 5;
/// Vectors of a long row.
pub const LONG_ROW: usize = 1024;
/// Vectors of a short row. With fewer, jobs would queue for the pool's lock, as no kernel's do.
pub const SHORT_ROW: usize = 256;
/// Extracts in a chain.
pub const CHAIN: usize = 257;
/// Bytes of a unit. Even at 70 GB/s, their copy outlasts the deep product beside it.
pub const UNIT_BYTES: usize = 12 << 10;
/// Vector loads of a unit.
pub const LOADS: usize = 1024;
/// Deep products beside those loads. They take about a quarter as long.
pub const BESIDE_LOADS: usize = 2;
/// Bytes that the descriptors of a round share.
const SHARED_BYTES: usize = 32 * UNIT_BYTES;

/// Each element of HMX's operands, so that a deep product adds 1.
const ELEMENT: f32 = 1.0 / 32.0;
/// Those bytes are 0 and 40 in turn, so a deep integer product adds `512 x 40 x 40 = 25 x 2^15` to
/// each halfword's sum. The exponent 1 leaves this of it.
const INTEGER_SUM: u32 = 25;
/// Each value of a row.
const EXPONENT: f32 = 3.0;

/// One timing.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// The work.
    pub probe: RateProbe,
    /// How often it is done.
    pub rounds: usize,
    /// Its units in a round.
    pub size: usize,
    /// The threads that the workers have.
    pub threads: usize,
}

impl Trial {
    /// The ordinary memory that it needs, aligned for a vector.
    #[must_use]
    pub fn memory_bytes(&self) -> usize {
        self.rounds * self.phase().bytes
    }

    /// Calls `clock` before the first round and after the last. Returns whether the results are right.
    /// The cache must hold nothing of `memory`, as for [`Npu::bypassing_cache`].
    ///
    /// # Errors
    /// If VTCM or `memory` is short.
    pub fn run(
        &self,
        vtcm: &mut [u8],
        workers: &dyn Workers,
        memory: &mut [u8],
        mut clock: impl FnMut(),
    ) -> Result<bool, Error> {
        let phase = self.phase();
        let mut npu = Npu::new(vtcm, workers);
        if matches!(
            self.probe,
            RateProbe::BypassingReads | RateProbe::BypassingWrites | RateProbe::Descriptors
        ) {
            npu = npu.bypassing_cache();
        }
        let (threads, mut vtcm) = npu.parts();
        let mut hmx = Products::new(&threads, &mut vtcm, phase.hmx)?;
        let mut hvx = Rows::new(&threads, &mut vtcm, &phase)?;
        let memory = Arena::new(memory).take(self.memory_bytes() / Vector::BYTES)?;
        let mut traffic = Traffic::new(&threads, &mut vtcm, &phase, memory)?;

        clock();
        for round in 0..self.rounds {
            if phase.memory == MemoryWork::PlainLoads {
                traffic.load(&threads, round);
                continue;
            }
            for _ in 0..phase.repeats {
                let traffic = &mut traffic;
                threads.phase(hvx.jobs(), |lead| {
                    traffic.issue(lead, round);
                    hmx.issue(lead);
                });
            }
        }
        clock();

        let is_idle = self.rounds * self.size == 0;
        Ok(is_idle || hmx.check(&threads) && hvx.check(&threads) && traffic.check(&threads))
    }

    fn phase(&self) -> Phase {
        let (size, all) = (self.size, self.threads);
        // The lead takes no job while HMX holds it.
        let workers = all.saturating_sub(1).max(1);
        let idle = Phase {
            repeats: 1,
            hmx: HmxWork::Deep(0),
            hvx: HvxWork::Loads,
            jobs: 0,
            calls: size,
            memory: MemoryWork::Reads(1),
            bytes: 0,
        };
        let on_hmx = |hmx| Phase { hmx, ..idle };
        let on_hvx = |hvx, jobs| Phase { hvx, jobs, ..idle };
        let copying = |memory| Phase {
            memory,
            bytes: size * UNIT_BYTES,
            ..on_hmx(HmxWork::Deep(size))
        };
        match self.probe {
            RateProbe::Steps => on_hmx(HmxWork::Deep(size)),
            RateProbe::NarrowSteps => on_hmx(HmxWork::Narrow(size)),
            RateProbe::WideSteps => on_hmx(HmxWork::Wide(size)),
            RateProbe::Stores => on_hmx(HmxWork::Runs(size)),
            RateProbe::Biases => on_hmx(HmxWork::BiasedRuns(size)),
            RateProbe::LongRows => on_hvx(HvxWork::Exp2(LONG_ROW), all),
            RateProbe::ShortRows => on_hvx(HvxWork::Exp2(SHORT_ROW), all),
            RateProbe::Jobs => Phase {
                calls: 1,
                ..on_hvx(HvxWork::Exp2(SHORT_ROW), all * size)
            },
            RateProbe::Extracts => on_hvx(HvxWork::Extracts, all),
            RateProbe::Loads => on_hvx(HvxWork::Loads, workers),
            RateProbe::LoadsBesideHmx => Phase {
                hmx: HmxWork::Deep(BESIDE_LOADS * size),
                ..on_hvx(HvxWork::Loads, workers)
            },
            RateProbe::Phases => Phase {
                repeats: size,
                hmx: HmxWork::BiasedRuns(PHASE_RUNS),
                calls: 1,
                ..on_hvx(HvxWork::Exp2(SHORT_ROW), workers)
            },
            RateProbe::Descriptors => Phase {
                memory: MemoryWork::Reads(size + 1),
                bytes: SHARED_BYTES,
                ..idle
            },
            RateProbe::CachedReads | RateProbe::BypassingReads => copying(MemoryWork::Reads(1)),
            RateProbe::CachedWrites | RateProbe::BypassingWrites => copying(MemoryWork::Write),
            RateProbe::PlainLoads => Phase {
                hmx: idle.hmx,
                ..copying(MemoryWork::PlainLoads)
            },
        }
    }
}

/// What a round does.
#[derive(Clone, Copy)]
struct Phase {
    repeats: usize,
    hmx: HmxWork,
    hvx: HvxWork,
    jobs: usize,
    /// How often each job does its work.
    calls: usize,
    memory: MemoryWork,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum HmxWork {
    /// This many deep products, into one store.
    Deep(usize),
    /// The same in integers.
    Narrow(usize),
    /// The same, into two stores.
    Wide(usize),
    /// This many runs of short products.
    Runs(usize),
    /// As `Runs`, each after a bias load.
    BiasedRuns(usize),
}

#[derive(Clone, Copy)]
enum HvxWork {
    /// On this many vectors.
    Exp2(usize),
    Loads,
    Extracts,
}

#[derive(Clone, Copy, PartialEq)]
enum MemoryWork {
    /// By this many descriptors.
    Reads(usize),
    Write,
    PlainLoads,
}

/// HMX's part.
struct Products<'a> {
    work: HmxWork,
    operands: &'a [Tile],
    results: &'a mut [Tile],
    /// With scales of 1 and 2, and for integers.
    biases: &'a [Bias],
}

impl<'a> Products<'a> {
    fn new(threads: &Threads<'_>, vtcm: &mut Arena<'a>, work: HmxWork) -> Result<Self, Error> {
        let operands = vtcm.take::<Tile>(DEEP + RUN * SHORT)?;
        let (results, biases) = (vtcm.take::<Tile>(RUN)?, vtcm.take::<Bias>(3)?);
        Ramp::halves(ELEMENT).fill(threads, cast_slice_mut(operands));
        Ramp::ZERO.fill(threads, cast_slice_mut(results));
        Ramp::ZERO.fill(threads, cast_slice_mut(biases));
        let scales = [
            f16::ONE.to_bits(),
            f16::from_f32_const(2.0).to_bits(),
            1 << 10,
        ];
        for (bias, scale) in zip(&mut *biases, scales) {
            Ramp::words(scale.into()).fill(threads, core::slice::from_mut(&mut bias.low));
        }
        Ok(Self {
            work,
            operands,
            results,
            biases,
        })
    }

    fn issue(&mut self, lead: &mut Lead<'_, '_>) {
        let (weights, activations) = self.operands.split_at(DEEP);
        match self.work {
            HmxWork::Deep(0) | HmxWork::Narrow(0) | HmxWork::Wide(0) => {}
            HmxWork::Narrow(products) => self.integers::<NarrowTile>(lead, products),
            HmxWork::Wide(products) => self.integers::<WideTile>(lead, products),
            HmxWork::Deep(products) => {
                lead.bias(&self.biases[0]);
                for _ in 0..products {
                    lead.accumulate(&activations[..DEEP], weights);
                }
                lead.store(&mut self.results[0]);
            }
            HmxWork::Runs(runs) => {
                lead.bias(&self.biases[0]);
                for _ in 0..runs {
                    lead.products(activations, &weights[..SHORT], self.results);
                }
            }
            HmxWork::BiasedRuns(runs) => {
                for left in (1..=runs).rev() {
                    lead.bias(&self.biases[left % 2]);
                    lead.products(activations, &weights[..SHORT], self.results);
                }
            }
        }
    }

    fn integers<W: Weights>(&mut self, lead: &mut Lead<'_, '_>, products: usize) {
        let (weights, activations) = self.operands.split_at(DEEP);
        lead.integer_bias(0, &self.biases[2]);
        for _ in 0..products {
            lead.accumulate_integers::<W>(&activations[..DEEP], &cast_slice(weights)[..DEEP]);
        }
        for result in &mut self.results[..W::ACCUMULATORS] {
            lead.store_integers(Convert::WrappedHalfwords { keep: false }, result);
        }
    }

    fn check(&self, threads: &Threads<'_>) -> bool {
        const SUM: f32 = SHORT as f32 / DEEP as f32;
        let integers = |products| Ramp::words(products as u32 * INTEGER_SUM * 0x1_0001);
        let (tiles, expected) = match self.work {
            HmxWork::Deep(products) => (1, Ramp::halves(products as f32)),
            HmxWork::Narrow(products) => (1, integers(products)),
            HmxWork::Wide(products) => (2, integers(products)),
            HmxWork::Runs(_) => (RUN, Ramp::halves(SUM)),
            HmxWork::BiasedRuns(_) => (RUN, Ramp::halves(2.0 * SUM)),
        };
        expected.is_in(threads, cast_slice(&self.results[..tiles]))
    }
}

/// HVX's part.
struct Rows<'a> {
    work: HvxWork,
    calls: usize,
    input: &'a [Vector],
    /// `width` vectors for each job.
    outputs: &'a mut [Vector],
    width: usize,
}

impl<'a> Rows<'a> {
    fn new(threads: &Threads<'_>, vtcm: &mut Arena<'a>, phase: &Phase) -> Result<Self, Error> {
        let (inputs, width) = match phase.hvx {
            HvxWork::Exp2(row) => (row, row),
            HvxWork::Loads | HvxWork::Extracts => (LOADS, 1),
        };
        let (input, outputs) = (vtcm.take(inputs)?, vtcm.take(phase.jobs * width)?);
        Ramp::halves(EXPONENT).fill(threads, input);
        Ramp::ZERO.fill(threads, outputs);
        Ok(Self {
            work: phase.hvx,
            calls: phase.calls,
            input,
            outputs,
            width,
        })
    }

    fn jobs(&mut self) -> impl Jobs {
        let (work, calls, input) = (self.work, self.calls, self.input);
        jobs(self.outputs.chunks_mut(self.width), move |output| {
            let calls = 0..calls;
            match work {
                HvxWork::Exp2(_) => calls.for_each(|_| exp2_row(input, output)),
                HvxWork::Loads => output[0] = calls.fold(input[0], |sum, _| add_all(sum, input)),
                HvxWork::Extracts => output[0] = hvx::v_vsplat_r(calls.fold(0, |at, _| chase(at))),
            }
        })
    }

    fn check(&self, threads: &Threads<'_>) -> bool {
        let expected = match self.work {
            HvxWork::Exp2(_) => Ramp::halves(8.0),
            HvxWork::Loads => {
                let terms = (1 + self.calls * LOADS) as u32;
                Ramp::words(Ramp::halves(EXPONENT).first.wrapping_mul(terms))
            }
            HvxWork::Extracts => Ramp::words((self.calls * CHAIN * 4 % Vector::BYTES) as u32),
        };
        expected.is_in(threads, self.outputs)
    }
}

/// A load in every packet.
#[inline(never)]
fn add_all(mut sum: Vector, input: &[Vector]) -> Vector {
    for eight in hot!(8 * 64, input.as_chunks::<8>().0) {
        sum = eight.iter().copied().fold(sum, hvx::vw_vadd_vwvw);
    }
    sum
}

/// Each word gives the place of the next, so each extract is waited for, as a kernel's is.
#[inline(never)]
fn chase(at: i32) -> i32 {
    const RING: Vector = {
        let (mut places, mut lane) = ([0; 32], 0);
        while lane < 31 {
            places[lane] = 4 * (lane as i32 + 1);
            lane += 1;
        }
        Vector::from_lanes(places)
    };
    (0..CHAIN).fold(at, |at, _| hvx::r_vextract_vr(RING, at))
}

/// Memory's part. Each round has its own piece of `memory`, so none finds it in a cache.
struct Traffic<'a> {
    work: MemoryWork,
    memory: &'a mut [Vector],
    /// In VTCM, and as long as a piece.
    buffer: &'a mut [Vector],
}

impl<'a> Traffic<'a> {
    const DATA: Ramp = Ramp {
        first: 0x1234_5678,
        step: 0x0001_0003,
    };

    fn new(
        threads: &Threads<'_>,
        vtcm: &mut Arena<'a>,
        phase: &Phase,
        memory: &'a mut [Vector],
    ) -> Result<Self, Error> {
        let buffer = vtcm.take(phase.bytes / Vector::BYTES)?;
        let [outside, inside] = match phase.memory {
            MemoryWork::Write => [Ramp::ZERO, Self::DATA],
            _ => [Self::DATA, Ramp::ZERO],
        };
        outside.fill(threads, buffer);
        for piece in memory.chunks_mut(buffer.len().max(1)) {
            threads.phase((), |lead| copy(lead, buffer, piece));
        }
        inside.fill(threads, buffer);
        Ok(Self {
            work: phase.memory,
            memory,
            buffer,
        })
    }

    fn issue<'p>(&'p mut self, lead: &mut Lead<'_, 'p>, round: usize) {
        let len = self.buffer.len();
        let piece = &mut self.memory[round * len..][..len];
        match self.work {
            _ if len == 0 => {}
            MemoryWork::Reads(descriptors) => {
                let each = len.div_ceil(descriptors);
                for (from, to) in zip(piece.chunks(each), self.buffer.chunks_mut(each)) {
                    copy(lead, from, to);
                }
            }
            MemoryWork::Write => copy(lead, self.buffer, piece),
            MemoryWork::PlainLoads => {}
        }
    }

    /// Adds the round's piece to the buffer's first vector, while the cache fetches a part ahead.
    fn load(&mut self, threads: &Threads<'_>, round: usize) {
        let len = self.buffer.len();
        let parts = self.memory[round * len..][..len].chunks(LOADS);
        let job = jobs(self.buffer.iter_mut().take(1), |sum| {
            let mut ahead = parts.clone().map(prefetch);
            ahead.next();
            for part in parts.clone() {
                ahead.next();
                *sum = add_all(*sum, part);
            }
        });
        threads.phase(job, |_| ());
    }

    fn check(&mut self, threads: &Threads<'_>) -> bool {
        let len = self.buffer.len();
        match self.work {
            MemoryWork::Reads(_) => Self::DATA.is_in(threads, self.buffer),
            MemoryWork::Write => self.memory.chunks(len).all(|piece| {
                Ramp::ZERO.fill(threads, self.buffer);
                threads.phase((), |lead| copy(lead, piece, self.buffer));
                Self::DATA.is_in(threads, self.buffer)
            }),
            MemoryWork::PlainLoads => {
                let lane = Self::DATA.values().take(len).fold(0, u32::wrapping_add);
                let sum = lane.wrapping_mul((self.memory.len() / len) as u32);
                Ramp::words(sum).is_in(threads, &self.buffer[..1])
            }
        }
    }
}

fn copy<'p>(lead: &mut Lead<'_, 'p>, from: &'p [Vector], to: &'p mut [Vector]) {
    lead.copy::<Vector, Vector>(from.into(), to.into());
}

/// Vectors of equal words, each vector's `step` above those of the one before.
#[derive(Clone, Copy)]
struct Ramp {
    first: u32,
    step: u32,
}

impl Ramp {
    const ZERO: Self = Self::words(0);

    const fn words(first: u32) -> Self {
        Self { first, step: 0 }
    }

    const fn halves(value: f32) -> Self {
        Self::words(f16::from_f32_const(value).to_bits() as u32 * 0x1_0001)
    }

    fn values(self) -> impl Iterator<Item = u32> {
        (0..).map(move |at| self.first.wrapping_add(self.step.wrapping_mul(at)))
    }

    #[inline(never)]
    fn fill(self, threads: &Threads<'_>, vectors: &mut [Vector]) {
        let job = jobs(once(vectors), |vectors| {
            for (vector, word) in zip(vectors, self.values()) {
                *vector = Vector::splat_w(word);
            }
        });
        threads.phase(job, |_| ());
    }

    #[inline(never)]
    fn is_in(self, threads: &Threads<'_>, vectors: &[Vector]) -> bool {
        let is_equal = AtomicBool::new(false);
        let job = jobs(once(vectors), |vectors| {
            let mut wrong = Vector::zero();
            for (&vector, word) in zip(vectors, self.values()) {
                wrong = hvx::v_vor_vv(wrong, hvx::v_vxor_vv(vector, Vector::splat_w(word)));
            }
            is_equal.store(any_bits(wrong) == 0, Relaxed);
        });
        threads.phase(job, |_| ());
        is_equal.into_inner()
    }
}
