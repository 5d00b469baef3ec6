//! `heterovdiff selftest`.

mod gpu;
mod instructions;
mod npu;
mod report;

use anyhow::{Result, ensure};
use heterovdiff::host::gpu::{Gpu, Options};
use heterovdiff::host::npu::{Backend, Npu};
use heterovdiff::host::{Engine, Error};
use heterovdiff_reference::attention::{Case, Problem, Shape};

use self::report::{Outcome, Report};
use super::engines::backends;

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {
    /// The NPU, or what stands in for it; auto is FastRPC on a phone and the model elsewhere
    #[arg(long, default_value = "auto", value_parser = backends())]
    npu: Backend,
    /// The OpenCL device, as `doctor` lists it, or none [env: HETEROVDIFF_GPU]
    #[arg(long, value_name = "DEVICE")]
    gpu: Option<String>,
    /// Keys of the attention cases [default: 20280 on hardware, else 700]
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=1 << 17))]
    keys: Option<u32>,
    /// Run only the checks whose names contain one of these
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    let mut report = Report::new(args.only, !args.json);
    let keys = |is_hardware| {
        // 700 values of 100 are enough for their sum to overflow FP16.
        args.keys.unwrap_or(if is_hardware { 20_280 } else { 700 }) as usize
    };
    match Npu::open(args.npu) {
        Ok(npu) => {
            report.begin(Engine::Npu, npu.describe());
            npu::check(&npu, keys(npu.backend() == Backend::FastRpc), &mut report);
            instructions::check(&npu, &mut report);
        }
        Err(error) => report.cannot_open(Engine::Npu, &error),
    }
    let mut options = Options::default();
    let is_wanted = args.gpu.as_ref().is_some_and(|name| name != "none");
    options.device = args.gpu.or(options.device);
    match Gpu::open(&options) {
        Ok(gpu) => {
            report.begin(Engine::Gpu, gpu.describe());
            gpu::check(&gpu, keys(gpu.is_hardware()), &mut report);
        }
        Err(error @ Error::Unavailable { .. }) if !is_wanted => eprintln!("note: {error}"),
        Err(error) => report.cannot_open(Engine::Gpu, &error),
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    }
    let (failures, checks) = (report.failures(), report.checks());
    ensure!(checks > 0, "no check has such a name");
    ensure!(
        failures.is_empty(),
        "{} of {checks} checks failed: {}",
        failures.len(),
        failures.join("; ")
    );
    if !args.json {
        println!("selftest passed");
    }
    Ok(())
}

/// Runs each of attention's conformance cases. The queries are a sample: each sees every key.
fn attention_cases(
    report: &mut Report,
    keys: usize,
    check: impl Fn(Case, &Problem) -> Result<Outcome>,
) {
    let queries = if keys > 4096 { 70 } else { 8 };
    for &case in Case::ALL {
        report.run(&format!("attention, {case:?}, {keys} keys"), || {
            check(case, &case.problem(Shape::new(queries, keys, 1, 128), 7))
        });
    }
}
