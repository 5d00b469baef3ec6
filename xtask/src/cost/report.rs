//! Every figure of the cost model.

use std::collections::BTreeMap;

use heterovdiff_layout::{Context, Expert};
use hexagon_ops::hvx_hmx_sys::count::Mode;
use hexagon_ops::{Error, Npu, Operation, block};
use serde::Serialize;

use super::decode::Decoder;
use super::llama::{LLAMA_3_2_1B, PROMPT};
use super::meter::{Cost, Meter};
use super::packets::{LoopCost, plain_name};
use super::rates::{DMA_BANDWIDTH, HMX_PEAK};
use super::times::dcm_block;
use super::workloads::{
    self, SMALL, SMALL_TOKENS, VALUES, cast, dequant, exact_cast, exp2, tokens,
};
use crate::disassembly::Library;

/// The lengths of the clips that are modelled, at 832x480.
const FRAMES: [usize; 3] = [17, HEADLINE_FRAMES, 81];
const HEADLINE_FRAMES: usize = 49;
/// The longest prompt, which leaves no padding to collapse.
const CONTEXT_ROWS: usize = Context::MAX_ROWS;

#[derive(Serialize)]
pub struct Report {
    pub source: &'static str,
    /// The figures that have targets, and their companions.
    #[serde(flatten)]
    pub figures: BTreeMap<&'static str, f64>,
    pub clips: Vec<Clip>,
    /// Of the headline clip.
    pub decode: Run,
    pub small_block: Run,
    /// Llama's layers on a prompt, and on the token after it.
    pub prefill: Run,
    pub token: Run,
    pub loops: BTreeMap<String, Loop>,
    /// Hot loops whose packets could not be counted, so that the figures are too low.
    #[serde(skip)]
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct Clip {
    pub frames: usize,
    pub tokens: usize,
    pub scratch_bytes: usize,
    /// The semantic block's useful operations over what HMX could do in its time.
    pub share_of_hmx_peak: f64,
    pub block: Run,
    pub detail_block: Run,
    pub decode_seconds: f64,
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

#[derive(Serialize)]
pub struct Loop {
    #[serde(flatten)]
    pub cost: LoopCost,
    pub values_per_trip: usize,
    /// In the semantic block of the headline clip.
    pub block_entries: u64,
    pub block_trips: u64,
}

impl Run {
    pub fn new(operations: BTreeMap<u32, Cost>) -> Self {
        let mut total = Cost::default();
        let kernels = operations.into_iter().map(|(code, cost)| {
            total.add(&cost);
            let operation = Operation::ALL[code as usize];
            Kernel {
                operation,
                name: operation.name(),
                bound: cost.bound(),
                cost,
            }
        });
        let kernels = kernels.collect();
        Self {
            bound: total.bound(),
            total,
            kernels,
        }
    }

    fn of<E: Into<anyhow::Error>>(
        meter: &Meter,
        kernel: impl FnOnce(&mut Npu<'_>) -> Result<(), E>,
    ) -> anyhow::Result<Self> {
        workloads::counted(Mode::Dry, meter, kernel)?;
        Ok(Self::new(meter.take()))
    }

    fn llama(meter: &Meter, tokens: usize, keys: usize) -> anyhow::Result<Self> {
        Self::of(meter, |npu| LLAMA_3_2_1B.run(npu, tokens, keys))
    }

    fn block(meter: &Meter, expert: Expert, frames: usize) -> anyhow::Result<Self> {
        Self::of(meter, |npu| {
            workloads::block(npu, dcm_block(), expert, tokens(frames), CONTEXT_ROWS)
        })
    }
}

impl Clip {
    fn new(
        meter: &Meter,
        decoder: &mut Decoder,
        frames: usize,
        block: Run,
    ) -> anyhow::Result<Self> {
        let tokens = tokens(frames);
        let operations = dcm_block().operations(Expert::Semantic, tokens, CONTEXT_ROWS) as f64;
        Ok(Self {
            frames,
            tokens,
            scratch_bytes: block::range_scratch_bytes(&dcm_block(), tokens, CONTEXT_ROWS),
            share_of_hmx_peak: operations / HMX_PEAK / block.total.seconds.overlapped,
            block,
            detail_block: Run::block(meter, Expert::Detail, frames)?,
            decode_seconds: decoder.cost(meter, frames)?.total.seconds.overlapped,
        })
    }
}

impl Report {
    pub fn new(library: &Library) -> anyhow::Result<Self> {
        let mut meter = Meter::new(library);
        let mut headline = Some(Run::block(&meter, Expert::Semantic, HEADLINE_FRAMES)?);
        let uses: BTreeMap<_, _> = (meter.loops().iter())
            .map(|(&name, found)| (name, (found.entries, found.trips)))
            .collect();
        let mut decoder = Decoder::default();
        let mut report = Self {
            source: "modelled from the V79 library's packets and a dry run; never checked on silicon",
            figures: BTreeMap::new(),
            clips: Vec::new(),
            small_block: Run::of(&meter, |npu| {
                workloads::block(npu, SMALL, Expert::Semantic, SMALL_TOKENS, CONTEXT_ROWS)
            })?,
            decode: decoder.cost(&meter, HEADLINE_FRAMES)?,
            prefill: Run::llama(&meter, PROMPT, PROMPT)?,
            token: Run::llama(&meter, 1, PROMPT + 1)?,
            loops: BTreeMap::new(),
            problems: Vec::new(),
        };
        for frames in FRAMES {
            let block = match headline.take_if(|_| frames == HEADLINE_FRAMES) {
                Some(block) => block,
                None => Run::block(&meter, Expert::Semantic, frames)?,
            };
            let clip = Clip::new(&meter, &mut decoder, frames, block)?;
            report.clips.push(clip);
        }
        report.add_block_figures();
        report.add_llama_figures();
        report.add_elementwise_figures(&meter)?;
        report.add_pessimistic_figures(&mut meter)?;

        for (function, found) in meter.loops().drain() {
            let name = plain_name(function);
            let name = name.trim_start_matches("hexagon_ops::");
            let (block_entries, block_trips) = uses.get(function).copied().unwrap_or_default();
            match found.cost {
                Err(error) => report.problems.push(format!("{name}: {error}")),
                Ok(cost) => {
                    let known = report.loops.entry(name.into()).or_insert(Loop {
                        cost,
                        values_per_trip: found.values_per_trip,
                        block_entries: 0,
                        block_trips: 0,
                    });
                    known.block_entries += block_entries;
                    known.block_trips += block_trips;
                }
            }
        }
        report.problems.sort();
        Ok(report)
    }

    fn add_elementwise_figures(&mut self, meter: &Meter) -> anyhow::Result<()> {
        let mut add = |keys: [&'static str; 2], kernel: fn(&mut Npu<'_>) -> Result<(), Error>| {
            let work = Run::of(meter, kernel)?.total.work;
            let per_64 =
                [work.loop_packets, work.stalls].map(|count| count as f64 * 64.0 / VALUES as f64);
            self.figures.extend(keys.into_iter().zip(per_64));
            anyhow::Ok(())
        };
        add(["exp2_packets_per_64", "exp2_stalls_per_64"], exp2)?;
        add(["cast_packets_per_64", "cast_stalls_per_64"], cast)?;
        add(
            ["exact_cast_packets_per_64", "exact_cast_stalls_per_64"],
            exact_cast,
        )?;
        add(["dequant_packets_per_64", "dequant_stalls_per_64"], dequant)
    }

    pub fn headline(&self) -> &Clip {
        let mut clips = self.clips.iter();
        let found = clips.find(|clip| clip.frames == HEADLINE_FRAMES);
        found.expect("it is one of `FRAMES`")
    }

    /// The headline times if one doubtful assumption is wrong.
    fn add_pessimistic_figures(&mut self, meter: &mut Meter) -> anyhow::Result<()> {
        let mut add = |key, run: Run| self.figures.insert(key, run.total.seconds.overlapped);
        let block = |meter: &Meter| Run::block(meter, Expert::Semantic, HEADLINE_FRAMES);
        meter.dma_bandwidth = DMA_BANDWIDTH / 2.0;
        add("block_seconds_at_half_dma", block(meter)?);
        (meter.dma_bandwidth, meter.late_feed) = (DMA_BANDWIDTH, true);
        add("block_seconds_with_late_feed", block(meter)?);
        let decode = Decoder::default().cost(meter, HEADLINE_FRAMES)?;
        add("decode_seconds_with_late_feed", decode);
        Ok(())
    }

    fn add_llama_figures(&mut self) {
        let [prefill, token] = [&self.prefill, &self.token].map(|run| run.total.seconds.overlapped);
        let share = LLAMA_3_2_1B.prefill_operations(PROMPT) / HMX_PEAK / prefill;
        self.figures.extend([
            ("prefill_seconds", prefill),
            ("prefill_share_of_peak", share),
            ("token_seconds", token),
        ]);
    }

    fn add_block_figures(&mut self) {
        let clip = self.headline();
        let [block, detail] = [&clip.block, &clip.detail_block].map(|run| run.total.seconds);
        let mut kernels = clip.block.kernels.iter();
        let attention = kernels.find(|kernel| kernel.operation == Operation::SelfAttention);
        let work = attention.expect("a block has self-attention").cost.work;
        let vectors = clip.tokens.pow(2) as f64 * f64::from(dcm_block().heads) / 64.0;
        let packets = (work.loop_packets + work.other_packets) as f64;
        let shares = self.clips.iter().map(|clip| clip.share_of_hmx_peak);
        let figures = [
            ("softmax_packets_per_64", packets / vectors),
            ("softmax_stalls_per_64", work.stalls as f64 / vectors),
            ("block_seconds", block.overlapped),
            ("block_seconds_serial", block.serial),
            ("detail_block_seconds", detail.overlapped),
            ("decode_seconds", self.decode.total.seconds.overlapped),
            ("least_share_of_hmx_peak", shares.fold(1.0, f64::min)),
        ];
        self.figures.extend(figures);
    }
}
