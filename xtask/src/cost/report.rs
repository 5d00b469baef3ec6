//! Every figure of the cost model.

use std::collections::BTreeMap;

use heterovdiff_layout::program::Precision;
use heterovdiff_layout::wan::Sparsity;
use heterovdiff_layout::{Context, Expert};
use hexagon_ops::hvx_hmx_sys::count::{self, Retries};
use hexagon_ops::{Error, Npu, Operation, block};
use serde::Serialize;

use super::backtests::{self, BackTest};
use super::decode::{self, Decoder};
use super::llama::{Form, GGML_PIECE, LLAMA_3_2_1B, PROMPT};
use super::meter::Meter;
use super::packets::{LoopCost, plain_name};
use super::phase::Chip;
use super::published::{RETRIES, UNSEEDED_RETRIES, hmx_peak};
use super::rates::{Cases, NpuRates};
use super::recording::{Cost, Recording, Run};
use super::times::{Networks, Video, dcm_block, fastwan_block};
use super::workloads::{
    self, SMALL, SMALL_TOKENS, VALUES, cast, dequant, exact_cast, exp2, tokens,
};
use crate::disassembly::Library;

/// The lengths of the clips that are modelled, at 832x480.
const FRAMES: [usize; 3] = [17, HEADLINE_FRAMES, 81];
const HEADLINE_FRAMES: usize = 49;
/// The longest prompt, which leaves no padding to collapse.
const CONTEXT_ROWS: usize = Context::MAX_ROWS;

/// Times are those of the central case and the default precision, unless their name says otherwise.
/// FastWan's figures are those of `int8` and TAEHV instead.
#[derive(Serialize)]
pub struct Report {
    pub source: String,
    pub rates: Cases<NpuRates>,
    /// The figures that have targets, and their companions.
    #[serde(flatten)]
    pub figures: BTreeMap<String, f64>,
    pub clips: Vec<Clip>,
    /// Of the headline clip.
    pub block_worst: Run,
    pub block_int8: Run,
    pub decode: Run,
    pub fastwan_block: Run,
    pub fastwan_block_int8: Run,
    pub taehv: Run,
    pub small_block: Run,
    /// Llama's layers on a prompt, and on the token after it.
    pub prefill: Run,
    pub token: Run,
    /// The same prompt as the ggml back end runs it, with the output head.
    pub ggml_prefill: Run,
    pub loops: BTreeMap<String, Loop>,
    pub back_tests: Vec<BackTest>,
    /// The headline clip's times, and the recordings of its central case.
    #[serde(skip)]
    pub video: Cases<Video<f64>>,
    #[serde(skip)]
    pub video_f16: Cases<Video<f64>>,
    #[serde(skip)]
    pub video_int8: Cases<Video<f64>>,
    #[serde(skip)]
    pub recordings: Video<Recording>,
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

#[derive(Serialize)]
pub struct Loop {
    #[serde(flatten)]
    pub cost: LoopCost,
    pub values_per_trip: usize,
    /// In the semantic block of the headline clip.
    pub block_entries: u64,
    pub block_trips: u64,
}

/// Makes each dry run of a clip's work once.
struct Recorder<'a> {
    meter: &'a Meter<'a>,
    /// By expert, frames and the bits of the retry share.
    blocks: BTreeMap<(u32, usize, u64), Recording>,
    decoder: Decoder,
    taehv: Decoder,
}

impl<'a> Recorder<'a> {
    fn new(meter: &'a Meter<'a>) -> anyhow::Result<Self> {
        Ok(Self {
            meter,
            blocks: BTreeMap::new(),
            decoder: Decoder::new(decode::program(96)?),
            taehv: Decoder::new(decode::taehv()?),
        })
    }

    /// The headline clip, with each case's retries.
    fn cases(&mut self) -> anyhow::Result<Cases<Video<Recording>>> {
        let videos = RETRIES.map(|&retries| self.video(retries));
        Ok(Cases::new(videos.best?, videos.central?, videos.worst?))
    }

    fn block(
        &mut self,
        expert: Expert,
        frames: usize,
        retries: Retries,
    ) -> anyhow::Result<Recording> {
        let key = (expert as u32, frames, retries.share.to_bits());
        if !self.blocks.contains_key(&key) {
            let block = self.meter.record(|npu| {
                count::plant_retries(retries);
                workloads::block(npu, dcm_block(), expert, tokens(frames), CONTEXT_ROWS)
            })?;
            self.blocks.insert(key, block);
        }
        Ok(self.blocks[&key].clone())
    }

    fn video(&mut self, retries: Retries) -> anyhow::Result<Video<Recording>> {
        Ok(Video {
            block: self.block(Expert::Semantic, HEADLINE_FRAMES, retries)?,
            detail_block: self.block(Expert::Detail, HEADLINE_FRAMES, retries)?,
            decode: self.decoder.record(self.meter, HEADLINE_FRAMES)?,
            fastwan_block: fastwan(self.meter, retries, false)?,
            taehv: self.taehv.record(self.meter, HEADLINE_FRAMES)?,
        })
    }

    fn clip(&mut self, frames: usize, chip: &Chip) -> anyhow::Result<Clip> {
        let [block, detail_block] =
            Expert::ALL.map(|expert| self.block(expert, frames, RETRIES.central));
        let (tokens, block) = (tokens(frames), block?.price(chip));
        let operations = dcm_block().operations(Expert::Semantic, tokens, CONTEXT_ROWS) as f64;
        Ok(Clip {
            frames,
            tokens,
            scratch_bytes: block::range_scratch_bytes(&dcm_block(), tokens, CONTEXT_ROWS),
            share_of_hmx_peak: operations / hmx_peak(&chip.rates) / block.total.seconds.overlapped,
            block,
            detail_block: detail_block?.price(chip),
            decode_seconds: self.decoder.record(self.meter, frames)?.seconds(chip),
        })
    }
}

/// FastWan's block. Its lists are scattered over all cubes, or over `only_full_cubes`, which is
/// about the most that they can cost.
fn fastwan(
    meter: &Meter<'_>,
    retries: Retries,
    only_full_cubes: bool,
) -> anyhow::Result<Recording> {
    let block = fastwan_block();
    let Sparsity { groups, chosen } = block.sparsity.expect("FastWan is sparse");
    let cubes = Vec::from_iter(groups.ranges(block.tokens).map(|cube| cube.len()));
    let among = cubes
        .iter()
        .take_while(|&&size| !only_full_cubes || size == cubes[0]);
    meter.record(|npu| {
        count::plant_retries(retries);
        let heads = block.layout.shape().heads as usize;
        workloads::plant_lists(heads, cubes.len(), chosen, among.count());
        workloads::both_parts(npu, &block)
    })
}

fn llama(meter: &Meter<'_>, form: Form, tokens: usize, keys: usize) -> anyhow::Result<Recording> {
    meter.record(|npu| LLAMA_3_2_1B.run(npu, form, tokens, keys))
}

/// The prompt in pieces, of which the last gives logits.
fn ggml_prefill(meter: &Meter<'_>) -> anyhow::Result<Recording> {
    let (mut all, mut form) = (Recording::default(), Form::GGML);
    for keys in (GGML_PIECE..=PROMPT).step_by(GGML_PIECE) {
        form.has_head = keys == PROMPT;
        all.add(&llama(meter, form, GGML_PIECE, keys)?, 1);
    }
    Ok(all)
}

fn seconds(videos: &Cases<Video<Recording>>, chips: &Cases<Chip>) -> Cases<Video<f64>> {
    Cases::new(
        videos.best.map(|part| part.seconds(&chips.best)),
        videos.central.map(|part| part.seconds(&chips.central)),
        videos.worst.map(|part| part.seconds(&chips.worst)),
    )
}

impl Clip {
    pub fn self_attention(&self) -> &Cost {
        let mut kernels = self.block.kernels.iter();
        let attention = kernels.find(|kernel| kernel.operation == Operation::SelfAttention);
        &attention.expect("a block has self-attention").cost
    }
}

impl Report {
    pub fn new(library: &Library, rates: Cases<NpuRates>, source: String) -> anyhow::Result<Self> {
        let meter = &Meter::new(library, Precision::default());
        let chips = rates.map(|&rates| Chip::new(rates));
        let chip = &chips.central;
        let mut recorder = Recorder::new(meter)?;
        recorder.block(Expert::Semantic, HEADLINE_FRAMES, RETRIES.central)?;
        let uses: BTreeMap<_, _> = (meter.loops().iter())
            .map(|(&name, found)| (name, (found.entries, found.trips)))
            .collect();
        let videos = recorder.cases()?;
        let clips = FRAMES.iter().map(|&frames| recorder.clip(frames, chip));
        let small_block = meter.record(|npu| {
            workloads::block(npu, SMALL, Expert::Semantic, SMALL_TOKENS, CONTEXT_ROWS)
        })?;
        let [f16_meter, int8_meter] =
            &[Precision::F16, Precision::Int8].map(|at| Meter::new(library, at));
        let (f16, int8) = (
            Recorder::new(f16_meter)?.cases()?,
            Recorder::new(int8_meter)?.cases()?,
        );
        let mut report = Self {
            source,
            rates,
            figures: BTreeMap::new(),
            clips: clips.collect::<Result<_, _>>()?,
            block_worst: videos.worst.block.price(&chips.worst),
            block_int8: int8.central.block.price(chip),
            small_block: small_block.price(chip),
            decode: videos.central.decode.price(chip),
            fastwan_block: videos.central.fastwan_block.price(chip),
            fastwan_block_int8: int8.central.fastwan_block.price(chip),
            taehv: videos.central.taehv.price(chip),
            prefill: llama(meter, Form::OWN, PROMPT, PROMPT)?.price(chip),
            token: llama(meter, Form::OWN, 1, PROMPT + 1)?.price(chip),
            ggml_prefill: ggml_prefill(meter)?.price(chip),
            loops: BTreeMap::new(),
            back_tests: backtests::all(),
            video: seconds(&videos, &chips),
            video_f16: seconds(&f16, &chips),
            video_int8: seconds(&int8, &chips),
            recordings: videos.central,
            problems: Vec::new(),
        };
        report.add_ranges();
        report.add_doubts(chip);
        report.add_block_figures();
        let full_cubes = fastwan(int8_meter, RETRIES.central, true)?;
        let unseeded = fastwan(int8_meter, UNSEEDED_RETRIES, false)?;
        report.add_fastwan_figures([&int8.central.fastwan_block, &full_cubes, &unseeded], chip);
        report.add_llama_figures();
        report.add_ggml_figures(meter, chip)?;
        report.add_elementwise_figures(meter, chip)?;
        report.add_loops(meter, &uses);
        report.add_loops(f16_meter, &BTreeMap::new());
        report.add_loops(int8_meter, &BTreeMap::new());
        Ok(report)
    }

    pub fn headline(&self) -> &Clip {
        let mut clips = self.clips.iter();
        let found = clips.find(|clip| clip.frames == HEADLINE_FRAMES);
        found.expect("it is one of `FRAMES`")
    }

    fn add(&mut self, key: impl Into<String>, value: f64) {
        self.figures.insert(key.into(), value);
    }

    fn add_ranges(&mut self) {
        let Cases {
            best,
            central,
            worst,
        } = self.video;
        for (case, times) in [
            ("_best", best),
            ("", central),
            ("_worst", worst),
            ("_f16", self.video_f16.central),
            ("_int8", self.video_int8.central),
            ("_int8_worst", self.video_int8.worst),
        ] {
            self.add(format!("block_seconds{case}"), times.block);
            self.add(format!("detail_block_seconds{case}"), times.detail_block);
            self.add(format!("decode_seconds{case}"), times.decode);
            self.add(
                format!("video_seconds{case}"),
                times.of(Networks::default()),
            );
        }
    }

    /// The headline times if one doubtful assumption is wrong.
    fn add_doubts(&mut self, chip: &Chip) {
        let (mut slow, mut late) = (*chip, *chip);
        slow.rates.dma_cached_bytes_per_second /= 2.0;
        slow.rates.dma_bypass_bytes_per_second /= 2.0;
        late.late_feed = true;
        let Video { block, decode, .. } = &self.recordings;
        for (key, value) in [
            ("block_seconds_at_half_dma", block.seconds(&slow)),
            ("block_seconds_with_late_feed", block.seconds(&late)),
            ("decode_seconds_with_late_feed", decode.seconds(&late)),
        ] {
            self.add(key, value);
        }
    }

    fn add_block_figures(&mut self) {
        let clip = self.headline();
        let work = clip.self_attention().work;
        let vectors = clip.tokens.pow(2) as f64 * f64::from(dcm_block().heads) / 64.0;
        let packets = (work.loop_packets + work.other_packets) as f64;
        let shares = self.clips.iter().map(|clip| clip.share_of_hmx_peak);
        for (key, value) in [
            ("softmax_packets_per_64", packets / vectors),
            (
                "softmax_stalls_per_64",
                work.all_stalls(&self.rates.central) / vectors,
            ),
            ("block_seconds_serial", clip.block.total.seconds.serial),
            ("least_share_of_hmx_peak", shares.fold(1.0, f64::min)),
        ] {
            self.add(key, value);
        }
    }

    /// The recordings are in `int8`: the central case, then two doubts.
    fn add_fastwan_figures(&mut self, [block, full_cubes, unseeded]: [&Recording; 3], chip: &Chip) {
        let [with_vae, with_taehv] = [false, true].map(|is_taehv| Networks {
            is_fastwan: true,
            is_taehv,
        });
        let (int8, int16) = (self.video_int8, self.video.central);
        for (case, times) in [
            ("", int8.central),
            ("_best", int8.best),
            ("_worst", int8.worst),
            ("_int16", int16),
            ("_f16", self.video_f16.central),
        ] {
            self.add(format!("fastwan_block_seconds{case}"), times.fastwan_block);
            self.add(format!("fastwan_video_seconds{case}"), times.of(with_taehv));
        }
        let late = Chip {
            late_feed: true,
            ..*chip
        };
        for (key, value) in [
            ("fastwan_block_seconds_full_cubes", full_cubes.seconds(chip)),
            ("fastwan_block_seconds_unseeded", unseeded.seconds(chip)),
            ("fastwan_block_seconds_with_late_feed", block.seconds(&late)),
            ("fastwan_video_seconds_vae", int8.central.of(with_vae)),
            ("fastwan_video_seconds_int16_vae", int16.of(with_vae)),
            ("taehv_seconds", int16.taehv),
        ] {
            self.add(key, value);
        }
    }

    fn add_llama_figures(&mut self) {
        let [prefill, token] = [&self.prefill, &self.token].map(|run| run.total.seconds.overlapped);
        let rate = LLAMA_3_2_1B.prefill_operations(PROMPT) / prefill;
        let share = rate / hmx_peak(&self.rates.central);
        self.add("prefill_seconds", prefill);
        self.add("prefill_share_of_peak", share);
        self.add("token_seconds", token);
    }

    /// Rates are in tokens a second.
    fn add_ggml_figures(&mut self, meter: &Meter, chip: &Chip) -> anyhow::Result<()> {
        let prefill = self.ggml_prefill.total.seconds.overlapped;
        self.add("ggml_prefill_rate", PROMPT as f64 / prefill);
        let mut resident = Form::GGML;
        resident.has_plain_cache = false;
        for keys in [1024, 4096] {
            let token = |form| llama(meter, form, 1, keys).map(|token| token.seconds(chip));
            let (plain, resident) = (token(Form::GGML)?, token(resident)?);
            self.add(format!("ggml_decode_rate_{keys}"), plain.recip());
            self.add(format!("ggml_tiling_share_{keys}"), 1.0 - resident / plain);
        }
        // Each block of 32 weights also has an FP16 scale.
        for (name, bits) in [("q4_0", 4.5), ("q8_0", 8.5)] {
            let bytes = LLAMA_3_2_1B.weights() as f64 * bits / 8.0;
            let rate = chip.rates.dma_bypass_bytes_per_second / bytes;
            self.add(format!("ggml_decode_ceiling_{name}"), rate);
        }
        Ok(())
    }

    fn add_elementwise_figures(&mut self, meter: &Meter, chip: &Chip) -> anyhow::Result<()> {
        let mut add = |name: &str, kernel: fn(&mut Npu<'_>) -> Result<(), Error>| {
            let work = meter.record(kernel)?.price(chip).total.work;
            let vectors = VALUES as f64 / 64.0;
            let (packets, stalls) = (work.loop_packets as f64, work.all_stalls(&chip.rates));
            self.add(format!("{name}_packets_per_64"), packets / vectors);
            self.add(format!("{name}_stalls_per_64"), stalls / vectors);
            anyhow::Ok(())
        };
        add("exp2", exp2)?;
        add("cast", cast)?;
        add("exact_cast", exact_cast)?;
        add("dequant", dequant)
    }

    /// `uses` has each loop's entries and trips in the headline block.
    fn add_loops(&mut self, meter: &Meter, uses: &BTreeMap<&str, (u64, u64)>) {
        for (function, found) in meter.loops().drain() {
            let name = plain_name(function);
            let name = name.trim_start_matches("hexagon_ops::");
            let (block_entries, block_trips) = uses.get(function).copied().unwrap_or_default();
            match found.cost {
                Err(error) => self.problems.push(format!("{name}: {error}")),
                Ok(cost) => {
                    let known = self.loops.entry(name.into()).or_insert(Loop {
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
        self.problems.sort();
        self.problems.dedup();
    }
}
