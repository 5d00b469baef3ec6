//! `heterovdiff selftest`.

mod gpu;
mod instructions;
mod npu;
mod report;

use anyhow::{Result, ensure};
use heterovdiff::host::gpu::{Gpu, Options};
use heterovdiff::host::npu::{Backend, Npu};
use heterovdiff::host::{Engine, Error};
use heterovdiff_device::{Device, SelfTestOptions};

use self::report::Report;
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
    let mut programs = SelfTestOptions::default();
    programs.only.clone_from(&args.only);
    programs.keys = args.keys.map(|keys| keys as usize);
    let mut report = Report::new(args.only, !args.json);
    match Npu::open(args.npu) {
        Ok(npu) => {
            report.begin(Engine::Npu, npu.describe());
            check_programs(&(*npu).clone().into(), &programs, &mut report);
            npu::check(&npu, &mut report);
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
            check_programs(&gpu.clone().into(), &programs, &mut report);
            gpu::check(&gpu, &mut report);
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

/// Holds programs to FP64, in every operation and form.
fn check_programs(device: &Device, options: &SelfTestOptions, report: &mut Report) {
    device.self_test_with(options, &mut |check| report.add(&check.name, check.into()));
}
