//! `heterovdiff bench gpu`.

mod clblast;
mod fastwan;
mod measure;
mod report;
mod workload;

use adreno_kernels::Profile;
use heterovdiff::host::gpu::Gpu;
use heterovdiff_layout::{BlockShape, wan::Sparsity};

use super::sparsity::skipped_share;
use crate::cli::engines::GpuFlag;
use measure::Bench;
pub(super) use measure::ceiling;
use report::{Report, Size};

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {
    /// Token counts to measure
    #[arg(long, value_delimiter = ',', default_values_t = [7_800, 20_280, 32_760])]
    tokens: Vec<usize>,
    /// A part of the OpenCL device's name [default: HETEROVDIFF_GPU, or the largest GPU]
    #[arg(long)]
    device: Option<String>,
    /// The limits of the kernel variants [default: those that suit the device]
    #[arg(long, value_enum)]
    profile: Option<Limits>,
    /// Also measure every variant of the profile, beside its modelled DRAM bytes
    #[arg(long)]
    variants: bool,
    /// Runs of each measurement, of which the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Sampling steps of the trajectory, the later half with adapters. FastWan's has 3; 0 leaves both out
    #[arg(long, default_value_t = 6, help_heading = "Model")]
    steps: u16,
    /// Blocks of a sampling step
    #[arg(long, default_value_t = 30, help_heading = "Model", value_parser = clap::value_parser!(u8).range(1..))]
    blocks: u8,
    /// Heads of 128 channels
    #[arg(long, default_value_t = BlockShape::WAN.heads, help_heading = "Model")]
    heads: u32,
    /// Feed-forward width
    #[arg(long, default_value_t = BlockShape::WAN.ffn, help_heading = "Model")]
    ffn: u32,
    /// Rank of the detail expert's adapters
    #[arg(long, default_value_t = 128, help_heading = "Model")]
    rank: u32,
    /// The share of self-attention that FastWan's rows skip; 0 leaves them out
    #[arg(long, value_name = "S", default_value_t = Sparsity::FASTWAN, allow_negative_numbers = true, help_heading = "Model")]
    sparsity: f64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Limits {
    /// 32 accumulators a lane (64 in the GEMM), 32 KiB of local memory, no buffer above 256 MiB
    Adreno,
    /// 64 accumulators a lane, 48 KiB of local memory
    Desktop,
}

/// Runs the command.
pub fn run(args: Args) -> anyhow::Result<()> {
    let shape =
        BlockShape::new(args.heads, BlockShape::WAN.head_dim, args.ffn).with_detail_rank(args.rank);
    let sparsity = skipped_share(args.sparsity)?;
    let layout = workload::layout(shape, sparsity.is_some(), &args.tokens)?;
    let mut options = GpuFlag { gpu: args.device }.options();
    options.profile = args.profile.map(|limits| match limits {
        Limits::Adreno => Profile::Adreno,
        Limits::Desktop => Profile::Desktop,
    });
    let gpu = Gpu::open(&options)?;
    if !gpu.is_hardware() && args.tokens.iter().any(|&tokens| tokens > 2000) {
        eprintln!(
            "note: this device is the CPU, so these sizes may take hours; see --tokens and --steps"
        );
    }
    let blocks = if args.steps == 0 {
        1
    } else {
        args.blocks.into()
    };
    let bench = Bench::new(
        &gpu,
        workload::weights(layout, blocks)?,
        args.repeats.into(),
        sparsity,
    )?;
    let mut report = Report::new(&gpu, bench.ceiling);
    if !args.json {
        print!("{report}");
    }
    for &tokens in &args.tokens {
        let size: Size = bench.size(tokens, args.steps.into(), args.variants)?;
        if !args.json {
            print!("{size}");
        }
        report.sizes.push(size);
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    }
    Ok(())
}
