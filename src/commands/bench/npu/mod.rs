//! `heterovdiff bench npu`.

mod derive;
mod rates;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use heterovdiff::Precision;
use heterovdiff::host::npu::{Backend, Npu, Timings};
use heterovdiff::host::{Arena, Executor, Region, Unwatched, Weights};
use heterovdiff_layout::message::Counters;
use heterovdiff_layout::wan::{BlockProgram, Sparsity};
use heterovdiff_layout::{BlockLayout, BlockShape};
use heterovdiff_reference::{SyntheticPass, block::FloatBlock};
use hexagon_ops::Operation;
use serde::Serialize;

use self::rates::Rates;
use super::sparsity::{FRAME_TOKENS, grid_of_frames, skipped_share};
use crate::cli::costs::{NpuCosts, block_program};
use crate::cli::engines::NpuFlag;
use crate::cli::rates::NpuRates;

const SMALL_GRID: [usize; 3] = [2, 5, 7];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    npu: NpuFlag,
    /// Tokens of a Wan2.1 1.3B block; 7800, 20280 and 32760 have modelled times, in int16
    #[arg(long, default_value_t = 20_280, value_parser = clap::value_parser!(u32).range(1..=1 << 17))]
    tokens: u32,
    /// A narrow block of 70 tokens and the least probes, which an emulator runs in seconds
    #[arg(long, conflicts_with = "tokens")]
    small: bool,
    /// Time FastWan's block, skipping this share of self-attention; 0.8 has modelled times at 20280 tokens
    #[arg(
        long,
        value_name = "S",
        default_value_t = 0.0,
        allow_negative_numbers = true
    )]
    sparsity: f64,
    /// Runs of the block, of which the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// The cubes of a sparse block: those of frames of 832x480, unless it is small.
    fn cubes(&self) -> Result<Option<Sparsity>> {
        let Some(share) = skipped_share(self.sparsity)? else {
            return Ok(None);
        };
        let frames = grid_of_frames(self.tokens as usize).with_context(|| {
            format!("with --sparsity, --tokens must be whole frames of {FRAME_TOKENS}")
        })?;
        let grid = if self.small { SMALL_GRID } else { frames };
        Ok(Some(Sparsity::new(grid, share)))
    }
}

#[derive(Serialize)]
struct NpuReport {
    version: u32,
    device: String,
    /// That of the block.
    npu_precision: String,
    /// Otherwise the measured times are an emulator's, and say nothing of a phone.
    is_hardware: bool,
    tokens: usize,
    /// Above 0, the block is FastWan's.
    sparsity: f64,
    operations: u64,
    kernels: Vec<KernelTime>,
    /// With its cache upkeep.
    block: Option<KernelTime>,
    /// The block as the host sees it, with the copy of its inputs and the call.
    wall_seconds: Option<f64>,
    /// Why the chip cannot run a block.
    #[serde(skip_serializing_if = "Option::is_none")]
    no_block: Option<String>,
    #[serde(flatten)]
    rates: Rates,
}

#[derive(Serialize)]
struct KernelTime {
    name: &'static str,
    seconds: f64,
    /// Where the DSP has a cycle counter.
    cycles: Option<u64>,
    /// For a V79, where the shape has been modelled. Only the default precision has.
    modelled_seconds: Option<f64>,
}

impl KernelTime {
    fn new(name: &'static str, counters: Counters, modelled_seconds: Option<f64>) -> Self {
        let cycles = Some(counters.cycles).filter(|&cycles| cycles > 0);
        Self {
            name,
            seconds: counters.microseconds as f64 / 1e6,
            cycles,
            modelled_seconds,
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let (costs, sparsity) = (NpuCosts::read()?, args.cubes()?);
    let (shape, tokens, modelled) = if args.small {
        (
            BlockShape::new(2, 64, 160),
            SMALL_GRID.iter().product(),
            Some(costs.small),
        )
    } else {
        let mut blocks = costs.clips.into_iter().map(|clip| clip.semantic);
        let tokens = args.tokens as usize;
        let modelled = blocks.find(|block| block.tokens == tokens);
        (BlockShape::WAN, tokens, modelled)
    };
    let is_fastwan = (tokens, args.sparsity) == (costs.fastwan.tokens, Sparsity::FASTWAN);
    let modelled = sparsity.map_or(modelled, |_| is_fastwan.then_some(costs.fastwan));
    let layout = BlockLayout::with_gate(shape, sparsity.is_some())?;
    let block = block_program(&layout, tokens).with_sparsity(sparsity);
    let npu = args.npu.open()?;
    let modelled = modelled.filter(|_| npu.precision() == Precision::default());
    let is_hardware = npu.backend() == Backend::FastRpc;
    if !is_hardware && !args.small {
        eprintln!(
            "note: this NPU is emulated, so this size may take hours; see --small and --tokens"
        );
    }
    let distrust = match is_hardware {
        true => args.small.then_some("`--small` is too small to measure"),
        false => Some("an emulator's"),
    };
    // Before the block has heated the chip.
    let rates = Rates::measure(&npu, &costs.rates, distrust)?;
    let no_block = npu.check_attention().err().map(|error| error.to_string());
    let (timings, wall_seconds) = match &no_block {
        Some(reason) => {
            eprintln!("warning: {reason}; no block is timed");
            None
        }
        None => Some(measure(&npu, &block, args.repeats.into())?),
    }
    .unzip();
    let total = timings.as_ref().map(Timings::total);
    ensure!(
        total.is_none_or(|total| total.microseconds > 0),
        "this DSP has no clock that the library can read"
    );
    let row = |&operation: &Operation| {
        let modelled = modelled
            .as_ref()
            .and_then(|clip| clip.kernels.get(operation.name()));
        let counters = timings.as_ref()?.of(operation);
        Some(KernelTime::new(
            operation.name(),
            counters,
            modelled.copied(),
        ))
    };
    let report = NpuReport {
        version: 1,
        device: npu.describe(),
        npu_precision: npu.precision().to_string(),
        is_hardware,
        tokens,
        sparsity: args.sparsity,
        operations: block.operations(),
        kernels: Operation::ALL
            .iter()
            .filter_map(row)
            .filter(|row| row.seconds > 0.0)
            .collect(),
        block: total
            .map(|total| KernelTime::new("block", total, modelled.as_ref().map(|clip| clip.block))),
        wall_seconds,
        no_block,
        rates,
    };
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print(&report);
    }
    Ok(())
}

/// The median run of a semantic block with a full prompt, as the cost model has it.
fn measure(npu: &Npu, block: &BlockProgram<'_>, repeats: usize) -> Result<(Timings, f64)> {
    let (allocator, layout) = (npu.allocator(), *block.layout);
    let floats = FloatBlock::synthetic(&layout, 1);
    let weights = Weights::load(&*allocator, layout, 1, |_, region| {
        anyhow::Ok(floats.write(region)?)
    })?;
    let mut pass = SyntheticPass::new(layout.shape(), block.tokens, block.context_rows, 2);
    let hidden = Region::new(&*allocator, "hidden", size_of_val(&pass.hidden[..]))?;
    let mut executor = npu.executor(weights, Arena::new(allocator))?;
    let mut runs = Vec::new();
    for _ in 0..repeats {
        // Another prompt each time, so that its keys and values are not reused.
        pass.context.rotate_left(1);
        hidden.write()?.floats_mut().copy_from_slice(&pass.hidden);
        let started = Instant::now();
        let inputs = pass.inputs(block.expert);
        executor.run_sparse_blocks(0..1, &inputs, block.sparsity, &hidden, &Unwatched)?;
        runs.push((executor.take_timings(), started.elapsed().as_secs_f64()));
    }
    runs.sort_by_key(|(timings, _)| timings.total().microseconds);
    Ok(runs.swap_remove(repeats / 2))
}

fn print(report: &NpuReport) {
    println!("{}", report.device);
    if !report.is_hardware {
        println!("the measured times are an emulator's, and say nothing of a phone");
    }
    println!("\n{}", report.rates);
    let (Some(block), Some(wall_seconds)) = (&report.block, report.wall_seconds) else {
        return;
    };
    println!(
        "{:<36}{:>13}{:>13}{:>10}{:>10}",
        format!("{} tokens", report.tokens),
        "measured ms",
        "modelled ms",
        "ratio",
        "Mcycles"
    );
    let cell = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.3}"));
    for row in report.kernels.iter().chain([block]) {
        let modelled = cell(row.modelled_seconds.map(|seconds| seconds * 1e3));
        let ratio = row.modelled_seconds.map_or("-".into(), |seconds| {
            format!("{:.2}", row.seconds / seconds)
        });
        let cycles = cell(row.cycles.map(|cycles| cycles as f64 / 1e6));
        println!(
            "{:<36}{:>13.3}{modelled:>13}{ratio:>10}{cycles:>10}",
            row.name,
            row.seconds * 1e3
        );
    }
    let rate = report.operations as f64 / block.seconds / 1e9;
    println!("{rate:.1} GFLOP/s; {wall_seconds:.3} s by the host's clock");
}
