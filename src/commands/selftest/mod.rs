//! `heterovdiff selftest`.

mod instructions;
mod npu;
mod report;

use anyhow::{Result, ensure};
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::{Engine, Error};
use heterovdiff_device::{Device, SelfTestOptions};

use self::report::{Checklist, Outcome};
use crate::cli::engines::{GpuFlag, NpuFlag};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    npu: NpuFlag,
    #[command(flatten)]
    gpu: GpuFlag,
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

pub fn run(args: Args) -> Result<()> {
    let mut programs = SelfTestOptions::default();
    programs.only.clone_from(&args.only);
    programs.keys = args.keys.map(|keys| keys as usize);
    let mut report = Checklist::new(args.only, !args.json);
    match args.npu.open() {
        Ok(npu) => {
            report.begin(Engine::Npu, npu.describe());
            check_programs(&(*npu).clone().into(), &programs, &mut report);
            npu::check(&npu, &mut report);
            instructions::check(&npu, &mut report);
        }
        Err(error) => report.cannot_open(Engine::Npu, &error),
    }
    match Gpu::open(&args.gpu.options()) {
        Ok(gpu) => {
            report.begin(Engine::Gpu, gpu.describe());
            check_programs(&gpu.clone().into(), &programs, &mut report);
            for (name, error) in gpu.self_test() {
                let passed =
                    |error| Outcome::measured(true, error, format!("relative error {error:.2e}"));
                report.run(name, || Ok(passed(error?)));
            }
        }
        Err(error @ Error::Unavailable { .. }) if !args.gpu.is_named() => {
            eprintln!("note: {error}")
        }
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
fn check_programs(device: &Device, options: &SelfTestOptions, report: &mut Checklist) {
    device.self_test_with(options, &mut |check| report.add(&check.name, check.into()));
}
