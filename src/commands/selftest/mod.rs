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

/// The length at which attention's bounds are stated. The GPU needs it: keys that share a scale with
/// a dominant one are lost, and in a short sequence they are a large part of the tail.
const KEYS: usize = 20_280;
/// Quick to emulate, and enough values of 100 for their sum to overflow FP16.
const FEW_KEYS: usize = 700;

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {
    /// The NPU, or what stands in for it; auto is FastRPC on a phone and the model elsewhere
    #[arg(long, default_value = "auto", value_parser = backends())]
    npu: Backend,
    /// The OpenCL device, as `doctor` lists it, or none [env: HETEROVDIFF_GPU]
    #[arg(long, value_name = "DEVICE")]
    gpu: Option<String>,
    /// Keys of the attention cases [default: 20280, or 700 on an emulated NPU]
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
    let keys = |otherwise| args.keys.map_or(otherwise, |keys| keys as usize);
    match Npu::open(args.npu) {
        Ok(npu) => {
            report.begin(Engine::Npu, npu.describe());
            let is_emulated = npu.backend() != Backend::FastRpc;
            npu::check(
                &npu,
                keys(if is_emulated { FEW_KEYS } else { KEYS }),
                &mut report,
            );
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
            gpu::check(&gpu, keys(KEYS), &mut report);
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
    for &case in Case::ALL {
        // With large scores a few keys decide each query, so a small sample's error is noisy.
        let is_noisy = case == Case::LargeScores && keys > FEW_KEYS;
        let queries = if is_noisy { 256 } else { 8 };
        report.run(&format!("attention, {case:?}, {keys} keys"), || {
            check(case, &case.problem(Shape::new(queries, keys, 1, 128), 7))
        });
    }
}
