//! `heterovdiff doctor`.

mod library;

use std::{env, fs};

use anyhow::{Result, bail};
use heterovdiff::host::npu::{Backend, Driver, Npu};
use heterovdiff::host::{Error, gpu};
use serde::Serialize;

use super::engines::backends;

/// Variables that decide which libraries load, on either side.
const VARIABLES: [&str; 8] = [
    "LD_LIBRARY_PATH",
    "DSP_LIBRARY_PATH",
    "ADSP_LIBRARY_PATH",
    "HETEROVDIFF_SKEL",
    "HETEROVDIFF_QEMU",
    "HETEROVDIFF_QEMU_DSP",
    "HETEROVDIFF_NPU_TIMEOUT",
    "HETEROVDIFF_GPU",
];

/// The command's arguments.
#[derive(clap::Args)]
pub struct Args {
    /// The NPU to examine; with auto, a machine that has none is not at fault
    #[arg(long, default_value = "auto", value_parser = backends())]
    npu: Backend,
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
struct Report {
    findings: Vec<Finding>,
}

impl Report {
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

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    let mut report = Report::default();
    let (build, os, arch) = (
        env!("HETEROVDIFF_BUILD_ID"),
        env::consts::OS,
        env::consts::ARCH,
    );
    report.add("program", State::Ok, format!("{build} for {arch} {os}"));
    for (name, value) in VARIABLES
        .iter()
        .filter_map(|name| Some((name, env::var_os(name)?)))
    {
        report.add(
            "environment",
            State::Ok,
            format!("{name}={}", value.display()),
        );
    }
    match gpu::devices() {
        Ok(devices) => devices
            .iter()
            .for_each(|device| report.add("OpenCL", State::Ok, device)),
        Err(error @ Error::Unavailable { .. }) => report.add("OpenCL", State::Absent, error),
        Err(error) => report.add("OpenCL", State::Fault, error),
    }
    examine_npu(args.npu, &mut report);

    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        for Finding {
            step,
            state,
            detail,
        } in &report.findings
        {
            println!(
                "{:<7}{step:<13}{detail}",
                ["ok", "absent", "FAULT"][*state as usize]
            );
        }
    }
    match report
        .findings
        .iter()
        .find(|found| found.state == State::Fault)
    {
        Some(Finding { step, detail, .. }) => bail!("{step}: {detail}"),
        None => Ok(()),
    }
}

/// A phone gives one code for a missing file, a bad layout and a missing import, so each is ruled
/// out here before the DSP is asked. Stops at the first fault.
fn examine_npu(mut backend: Backend, report: &mut Report) -> Option<Npu> {
    match (backend, Driver::load(backend.first_choice())) {
        (Backend::Model, _) => {}
        (Backend::Auto, Err(error)) => {
            report.add(
                "FastRPC",
                State::Absent,
                format!("{error}; the model stands in"),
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
    report.step("session", Npu::open(backend), Npu::describe)
}
