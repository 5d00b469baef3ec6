//! `heterovdiff selftest`.

mod instructions;
mod npu;
mod report;

use anyhow::{Result, ensure};
use heterovdiff::Precision;
use heterovdiff::host::gpu::Gpu;
use heterovdiff::host::npu::{Backend, Npu};
use heterovdiff::host::{Engine, Error};
use heterovdiff_device::{Device, SelfTestOptions};

use self::report::{Checklist, Outcome};
use crate::cli::engines::{GpuFlag, NpuBackendFlag, precisions, warn};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    npu: NpuBackendFlag,
    /// The precisions at which the NPU is tested; with f16 alone, its integer mode is not tried
    #[arg(long, value_name = "PRECISION,...", value_delimiter = ',')]
    #[arg(default_value = "int16,int8,f16", value_parser = precisions())]
    npu_precision: Vec<Precision>,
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
    match open_npus(args.npu.backend, &args.npu_precision) {
        Ok(npus) => {
            let first = &npus[0];
            report.begin(Engine::Npu, first.describe());
            for npu in &npus {
                // The heading names the first precision, so only the others' checks do.
                report.suffix = (npu.precision() != first.precision())
                    .then(|| format!(", in {}", npu.precision()));
                check_programs(&npu.0.clone().into(), &programs, &mut report);
                npu::check_products(npu, &mut report);
            }
            report.suffix = None;
            npu::check_elementwise(first, &mut report);
            let tries_integers = args.npu_precision.iter().any(|&one| one != Precision::F16);
            instructions::check(first, tries_integers, &mut report);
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

/// A handle for each precision that the chip really has, of those `asked`.
fn open_npus(backend: Backend, asked: &[Precision]) -> Result<Vec<Npu>, Error> {
    let (session, mut npus) = (Npu::open_at(backend, Precision::F16)?, Vec::<Npu>::new());
    let mut note = None;
    for &precision in asked {
        let npu = Npu(session.with_precision(precision)?);
        note = note.or(npu.precision_note());
        if npus
            .iter()
            .all(|other| other.precision() != npu.precision())
        {
            npus.push(npu);
        }
    }
    warn(note.as_ref());
    Ok(npus)
}

/// Holds programs to FP64, in every operation and form.
fn check_programs(device: &Device, options: &SelfTestOptions, report: &mut Checklist) {
    device.self_test_with(options, &mut |check| report.add(&check.name, check.into()));
}
