//! `heterovdiff doctor`.

mod library;

use std::{env, fs};

use anyhow::{Result, bail};
use heterovdiff::Precision;
use heterovdiff::host::npu::{Backend, Driver, Npu};
use heterovdiff::host::{Error, gpu};
use serde::Serialize;

use crate::cli::engines::{backends, precisions};

/// Variables that decide which libraries load, on either side.
const VARIABLES: [&str; 10] = [
    "LD_LIBRARY_PATH",
    "DSP_LIBRARY_PATH",
    "ADSP_LIBRARY_PATH",
    "HETEROVDIFF_SKEL",
    "HETEROVDIFF_QEMU",
    "HETEROVDIFF_QEMU_DSP",
    "HETEROVDIFF_NPU_TIMEOUT",
    "HETEROVDIFF_NPU_IDLE",
    "HETEROVDIFF_GPU",
    "HETEROVDIFF_GPU_TIMEOUT",
];

#[derive(clap::Args)]
pub struct Args {
    /// The NPU to examine; with auto, a machine that has none is not at fault
    #[arg(long, default_value = "auto", value_parser = backends())]
    npu: Backend,
    /// With f16, the NPU's integer mode is not tried
    #[arg(long, value_name = "PRECISION", default_value_t, value_parser = precisions())]
    npu_precision: Precision,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    step: &'static str,
    state: State,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    Absent,
    Fault,
}

#[derive(Default, Serialize)]
struct Diagnosis {
    findings: Vec<Finding>,
}

impl Diagnosis {
    fn add(&mut self, step: &'static str, state: State, detail: impl ToString) {
        self.findings.push(Finding {
            step,
            state,
            detail: detail.to_string(),
        });
    }

    /// Records a step that later ones depend on.
    fn step<T>(
        &mut self,
        step: &'static str,
        outcome: Result<T, impl ToString>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match outcome {
            Ok(value) => {
                self.add(step, State::Ok, describe(&value));
                Some(value)
            }
            Err(error) => {
                self.add(step, State::Fault, error);
                None
            }
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut report = Diagnosis::default();
    let build = env!("HETEROVDIFF_BUILD_ID");
    let (os, arch) = (env::consts::OS, env::consts::ARCH);
    report.add("program", State::Ok, format!("{build} for {arch} {os}"));
    for name in VARIABLES {
        if let Some(value) = env::var_os(name) {
            let setting = format!("{name}={}", value.display());
            report.add("environment", State::Ok, setting);
        }
    }
    match gpu::devices() {
        Ok(devices) => devices
            .iter()
            .for_each(|device| report.add("OpenCL", State::Ok, device)),
        Err(error @ Error::Unavailable { .. }) => report.add("OpenCL", State::Absent, error),
        Err(error) => report.add("OpenCL", State::Fault, error),
    }
    examine_npu(args.npu, args.npu_precision, &mut report);

    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        for found in &report.findings {
            let state = ["ok", "absent", "FAULT"][found.state as usize];
            println!("{state:<7}{:<13}{}", found.step, found.detail);
        }
    }
    let is_fault = |found: &&Finding| found.state == State::Fault;
    match report.findings.iter().find(is_fault) {
        Some(Finding { step, detail, .. }) => bail!("{step}: {detail}"),
        None => Ok(()),
    }
}

/// A phone gives one code for a missing file, a bad layout and a missing import, so each is ruled
/// out here before the DSP is asked. Stops at the first fault.
fn examine_npu(mut backend: Backend, precision: Precision, report: &mut Diagnosis) -> Option<Npu> {
    match (backend, Driver::load(backend.first_choice())) {
        (Backend::Model, _) => {}
        (Backend::Auto, Err(error)) => {
            report.add(
                "FastRPC",
                State::Absent,
                format!("{error}; the instruction model stands in"),
            );
            backend = Backend::Model;
        }
        (_, driver) => {
            let version = |driver: &Driver| {
                driver
                    .arch()
                    .map_or("of an unknown version".into(), |arch| format!("V{arch}"))
            };
            let driver = report.step("FastRPC", driver, |driver| {
                format!("the DSP is {}", version(driver))
            })?;
            let read = |path| Ok((fs::read(&path)?, path));
            let file = driver
                .find_library()
                .map_err(anyhow::Error::from)
                .and_then(read);
            let (bytes, _) = report.step("file", file, |(_, path)| path.display().to_string())?;
            let layout = library::check_layout(&bytes, driver.arch());
            report.step("layout", layout, |arch| {
                format!("two segments, built for V{arch}")
            })?;
            report.step("imports", library::check_symbols(&bytes), |count| {
                format!("{count}, all weak")
            })?;
        }
    }
    let opened = Npu::open_at(backend, precision);
    let npu = report.step("session", opened, Npu::describe)?;
    if let Err(error) = npu.check_attention() {
        report.add("attention", State::Fault, error);
    }
    if let Some(note) = npu.precision_note() {
        report.add("integer HMX", State::Absent, note);
    }
    Some(npu)
}
