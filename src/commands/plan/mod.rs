//! `heterovdiff plan`.

mod energy;
mod modelled;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use heterovdiff::host::plan::{Plan, Rates};
use heterovdiff_layout::program::Precision;
use serde_json::{Value, json};

use self::energy::WithinWatts;
pub use self::modelled::Modelled;
use crate::cli::costs::Networks;
use crate::cli::engines::precisions;
use crate::cli::power::parse_watts;

/// The flags that replace the modelled rates.
const GIVEN_RATES: [&str; 8] = [
    "blocks",
    "gpu",
    "npu",
    "decode",
    "decode_gpu",
    "gpu_detail",
    "npu_detail",
    "detail_from",
];

/// Times are seconds, measured while both engines run.
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// Block executions in a video: the steps times the blocks of the stack
    #[arg(long, value_name = "B", default_value_t = 180, requires = "gpu")]
    blocks: usize,
    /// Seconds of a block on the GPU; without rates, the modelled ones of a Snapdragon 8 Elite
    #[arg(long, value_name = "S", requires = "npu")]
    gpu: Option<f64>,
    /// Seconds of a block on the NPU
    #[arg(long, value_name = "S", requires = "gpu")]
    npu: Option<f64>,
    /// Seconds of the decoder on the NPU
    #[arg(long, value_name = "S", default_value_t = 0.0, requires = "gpu")]
    decode: f64,
    /// Seconds of the decoder on the GPU, which lets the planner put it there
    #[arg(long, value_name = "S", requires = "gpu")]
    decode_gpu: Option<f64>,
    /// Seconds of a detail block on the GPU [default: as --gpu]
    #[arg(long, value_name = "S", requires = "gpu")]
    gpu_detail: Option<f64>,
    /// Seconds of a detail block on the NPU [default: as --npu]
    #[arg(long, value_name = "S", requires = "gpu")]
    npu_detail: Option<f64>,
    /// The first block execution of the detail expert [default: half of --blocks]
    #[arg(long, value_name = "K", requires = "gpu")]
    detail_from: Option<usize>,
    /// Model the times from a phone's report of `bench npu --json`; give it again for that of `bench gpu --json`
    #[arg(long = "rates", value_name = "REPORT", conflicts_with_all = GIVEN_RATES)]
    reports: Vec<PathBuf>,
    /// Model the times at this precision of the NPU [default: int16]
    #[arg(long, value_name = "PRECISION", value_parser = precisions(), conflicts_with = "reports", conflicts_with_all = GIVEN_RATES)]
    npu_precision: Option<Precision>,
    /// Model FastWan2.1 at its trained sparsity, in place of DCM-Wan2.1
    #[arg(long, conflicts_with_all = GIVEN_RATES)]
    fastwan: bool,
    /// Model TAEHV as the decoder, in place of the VAE
    #[arg(long, conflicts_with_all = GIVEN_RATES)]
    taehv: bool,
    /// Also bound the modelled period by energy, for a phone that sheds this much heat: 4 to 6 without a cooler
    #[arg(long, value_name = "W", value_parser = parse_watts, conflicts_with_all = GIVEN_RATES)]
    watts: Option<f64>,
    /// Seconds in a video that the engines wait for the CPU, from `bench generate` [default: 0 with --gpu, else an H100 host's]
    #[arg(long, value_name = "S")]
    cpu: Option<f64>,
    /// Move the cut so that no video takes longer than this
    #[arg(long, value_name = "S")]
    deadline: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    fn rates(&self) -> Option<Rates> {
        let (gpu, npu) = self.gpu.zip(self.npu)?;
        let mut rates = Rates::new(self.blocks, gpu, npu, self.decode);
        rates.detail_from = self.detail_from.unwrap_or(self.blocks / 2);
        rates.gpu.decode = self.decode_gpu;
        rates.gpu.detail_block = self.gpu_detail.unwrap_or(gpu);
        rates.npu.detail_block = self.npu_detail.unwrap_or(npu);
        Some(rates)
    }
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        args.deadline != Some(0.0),
        "a deadline must be a positive number of seconds"
    );
    ensure!(
        (args.cpu).is_none_or(|seconds| seconds >= 0.0 && seconds.is_finite()),
        "--cpu must be zero or a positive number of seconds"
    );
    let Some(rates) = args.rates() else {
        return print_modelled(&args);
    };
    let planned = Planned::new(rates, args.cpu.unwrap_or(0.0), args.deadline)?;
    match args.json {
        true => println!("{:#}", planned.to_json()),
        false => planned.print(),
    }
    Ok(())
}

fn print_modelled(args: &Args) -> Result<()> {
    let precision = args.npu_precision.unwrap_or_default();
    let networks = Networks {
        is_fastwan: args.fastwan,
        is_taehv: args.taehv,
    };
    let modelled = Modelled::new(&args.reports, args.cpu, precision, networks)?;
    let planned = Planned::new(modelled.rates, modelled.cpu, args.deadline)?;
    let slow = Plan::best(&with_cpu(modelled.slow_gpu, modelled.cpu), args.deadline)?;
    let whole = with_cpu(planned.rates, planned.cpu);
    let within = |watts| WithinWatts::new(watts, (networks, &whole), planned.plan, args.deadline);
    let within = args.watts.map(within);
    if args.json {
        let mut json = planned.to_json();
        modelled.describe(&mut json, args.deadline)?;
        json["with_the_papers_gpu"] = json!(slow);
        if let Some(within) = within {
            json["within_watts"] = json!(within);
        }
        println!("{json:#}");
        return Ok(());
    }
    modelled.print_npu_alone();
    planned.print();
    modelled.print_range(args.deadline)?;
    println!(
        "With a GPU no faster than the paper's: cut {}, period {:.1} s",
        slow.cut, slow.period
    );
    within.iter().for_each(WithinWatts::print);
    println!("Assumptions:");
    let of_power = within.iter().flat_map(|within| &within.assumptions);
    for assumption in modelled.assumptions.iter().chain(of_power) {
        println!("- {assumption}");
    }
    Ok(())
}

/// Most of the CPU's `seconds` in a video pass between sampling steps, so each block takes a share.
fn with_cpu(mut rates: Rates, seconds: f64) -> Rates {
    let share = seconds / rates.blocks as f64;
    for engine in [&mut rates.gpu, &mut rates.npu] {
        engine.block += share;
        engine.detail_block += share;
    }
    rates
}

struct Planned {
    /// The engines' own.
    rates: Rates,
    cpu: f64,
    deadline: Option<f64>,
    plan: Plan,
    npu_only: Plan,
}

impl Planned {
    fn new(rates: Rates, cpu: f64, deadline: Option<f64>) -> Result<Self> {
        rates.validate()?;
        let whole = with_cpu(rates, cpu);
        Ok(Self {
            plan: Plan::best(&whole, deadline)?,
            npu_only: Plan::at(&whole, 0, heterovdiff::host::Engine::Npu),
            rates,
            cpu,
            deadline,
        })
    }

    fn gain(&self) -> f64 {
        self.npu_only.period / self.plan.period
    }

    fn to_json(&self) -> Value {
        let mut json = json!(self.plan);
        json["videos_per_hour"] = json!(3600.0 / self.plan.period);
        json["gain"] = json!(self.gain());
        json["meets_deadline"] = json!(self.plan.meets(self.deadline));
        json["rates"] = json!(self.rates);
        json["cpu_seconds"] = json!(self.cpu);
        json
    }

    fn print(&self) {
        let Plan {
            cut,
            decode_on,
            period,
            latency,
            gpu_seconds,
            npu_seconds,
            ..
        } = self.plan;
        let (blocks, hourly) = (self.rates.blocks, 3600.0 / period);
        println!("cut      {cut} of {blocks} blocks on the GPU, the decoder on the {decode_on}");
        println!("period   {period:.1} s, or {hourly:.1} videos an hour");
        println!("stages   GPU {gpu_seconds:.1} s, NPU {npu_seconds:.1} s");
        if self.cpu > 0.0 {
            let (cpu, gpu) = (self.cpu, self.cpu * cut as f64 / blocks as f64);
            println!(
                "waits    of those, GPU {gpu:.1} s and NPU {:.1} s for the CPU",
                cpu - gpu
            );
        }
        println!("latency  {latency:.1} s");
        println!(
            "gain     {:.2}x over the NPU alone at these rates",
            self.gain()
        );
        if !self.plan.meets(self.deadline) {
            println!("no cut meets the deadline; this one comes nearest");
        }
    }
}
