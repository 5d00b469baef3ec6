//! `cargo xtask device-test`: builds, pushes and runs the checks on a phone, into one report.

mod adb;
pub mod android;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;

use self::adb::Adb;
use crate::dsp::{self, Arch, LIBRARY};
use crate::sign::{self, Manifest};

/// The one folder from which Android's shell may run programs.
const FOLDER: &str = "/data/local/tmp/heterovdiff";
const PROPERTIES: [&str; 3] = [
    "ro.product.model",
    "ro.soc.model",
    "ro.build.version.release",
];
/// A phone that has no FastRPC must fail these, not fall back on the instruction model.
const COMMANDS: [&str; 3] = ["doctor", "selftest", "bench npu"];

#[derive(clap::Args)]
pub struct Args {
    /// Push the library for only these versions
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Arch::ALL)]
    arch: Vec<Arch>,
    /// The phone, as `adb devices` lists it, if there are several
    #[arg(long)]
    serial: Option<String>,
    /// The adb program
    #[arg(long, default_value = "adb", value_name = "FILE")]
    adb: PathBuf,
    /// Push this `heterovdiff` instead of building one with the NDK in ANDROID_NDK_HOME
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
    /// Sign the libraries with this signer, for a device that needs it
    #[arg(long, value_name = "FILE")]
    signer: Option<PathBuf>,
    /// The report [default: target/device-test.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    device: BTreeMap<&'static str, String>,
    manifest: Manifest,
    runs: Vec<Run>,
    /// FastRPC's recent log.
    log: String,
}

#[derive(Serialize)]
struct Run {
    command: &'static str,
    passed: bool,
    /// Its JSON, or null if it printed none.
    report: Value,
    messages: String,
}

pub fn run(args: Args) -> Result<()> {
    // Before minutes of building.
    let adb = Adb::connect(args.adb, args.serial)?;
    let program = args.program.map_or_else(android::build, Ok)?;
    let manifest = sign::prepare(&args.arch, args.signer.as_deref())?;
    let output = args
        .output
        .unwrap_or_else(|| dsp::target_folder().join("device-test.json"));
    test(&adb, &program, manifest, &output)
}

/// The report is written whether or not the checks pass.
fn test(adb: &Adb, program: &Path, manifest: Manifest, output: &Path) -> Result<()> {
    push(adb, program, &manifest)?;
    let property = |name| Ok((name, adb.run(["shell", &format!("getprop {name}")])?));
    let report = Report {
        device: PROPERTIES
            .into_iter()
            .map(property)
            .collect::<Result<_>>()?,
        manifest,
        runs: COMMANDS
            .into_iter()
            .map(|command| run_on(adb, command))
            .collect::<Result<_>>()?,
        log: adb
            .run(["logcat", "-d", "-s", "adsprpc"])
            .unwrap_or_else(|error| error.to_string()),
    };
    fs::write(output, serde_json::to_string_pretty(&report)?)?;
    println!("{}", output.display());
    let failed: Vec<_> = report
        .runs
        .iter()
        .filter(|run| !run.passed)
        .map(|run| run.command)
        .collect();
    ensure!(
        failed.is_empty(),
        "{} failed on the phone; see the report",
        failed.join(", ")
    );
    Ok(())
}

fn push(adb: &Adb, program: &Path, manifest: &Manifest) -> Result<()> {
    // The program would choose an old library for a newer DSP over the ones pushed now.
    adb.run([
        "shell",
        &format!("mkdir -p {FOLDER} && rm -f {FOLDER}/v*/{LIBRARY}"),
    ])?;
    adb.push(program, &format!("{FOLDER}/heterovdiff"))?;
    adb.run(["shell", &format!("chmod 755 {FOLDER}/heterovdiff")])?;
    for entry in &manifest.libraries {
        let folder = format!("{FOLDER}/{}", entry.arch);
        // FastRPC logs the DSP's messages for a program that has such a file on its search path.
        adb.run([
            "shell",
            &format!("mkdir -p {folder} && echo 0x1f > {folder}/heterovdiff.farf"),
        ])?;
        adb.push(&entry.file, &format!("{folder}/{LIBRARY}"))?;
    }
    Ok(())
}

fn run_on(adb: &Adb, command: &'static str) -> Result<Run> {
    let line = format!(
        "cd {FOLDER} && HETEROVDIFF_CACHE=cache ./heterovdiff {command} --npu fastrpc --json"
    );
    let output = adb.output(["shell", &line])?;
    let report = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
    let passed = output.status.success() && !report.is_null();
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    println!("{command}: {}", if passed { "passed" } else { "FAILED" });
    eprint!("{messages}");
    Ok(Run {
        command,
        passed,
        report,
        messages,
    })
}
