//! `cargo xtask device-test`: builds, pushes and runs the checks on a phone, into one report.

mod adb;
pub mod android;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use heterovdiff_files::StagedFile;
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
/// A phone that has no FastRPC must fail, not fall back on the instruction model.
const ON_NPU: &str = "--npu fastrpc";
const BENCH_NPU: &str = "bench npu";
const BENCH_GPU: &str = "bench gpu";
/// Each command and its flags. The GPU comes last, so that its heat and its faults spare the NPU's
/// results, and runs single blocks: a whole trajectory may take it half an hour. Its variants show
/// which kind of kernel suits an Adreno, and which spill.
const COMMANDS: [(&str, &str); 4] = [
    ("doctor", ON_NPU),
    ("selftest", ON_NPU),
    (BENCH_NPU, ON_NPU),
    (BENCH_GPU, "--tokens 20280 --steps 0 --repeats 3 --variants"),
];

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
    /// The report, beside which go those of the two benchmarks [default: target/device-test.json]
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
    let output = args
        .output
        .unwrap_or_else(|| dsp::target_folder().join("device-test.json"));
    StagedFile::create(&output).with_context(|| cannot_write(&output))?;
    let program = args.program.map_or_else(android::build, Ok)?;
    let manifest = sign::prepare(&args.arch, args.signer.as_deref())?;
    test(&adb, &program, manifest, &output, &mut io::stdout())
}

/// The report is written whether or not the checks pass.
fn test(
    adb: &Adb,
    program: &Path,
    manifest: Manifest,
    output: &Path,
    console: &mut dyn Write,
) -> Result<()> {
    push(adb, program, &manifest)?;
    let benchmarks = [BENCH_NPU, BENCH_GPU].map(|command| beside(output, command));
    // An earlier phone's results must not pass for this one's.
    for path in benchmarks.iter().filter(|path| path.exists()) {
        fs::remove_file(path).with_context(|| cannot_write(path))?;
    }
    let run = |(command, flags)| {
        let run = run_on(adb, command, flags)?;
        let verdict = if run.passed { "passed" } else { "FAILED" };
        writeln!(console, "{command}: {verdict}")?;
        eprint!("{}", run.messages);
        if run.passed && [BENCH_NPU, BENCH_GPU].contains(&command) {
            save(&beside(output, command), &run.report, console)?;
        }
        Ok(run)
    };
    let property = |name| Ok((name, adb.run(["shell", &format!("getprop {name}")])?));
    let report = Report {
        device: PROPERTIES
            .into_iter()
            .map(property)
            .collect::<Result<_>>()?,
        manifest,
        runs: COMMANDS.into_iter().map(run).collect::<Result<_>>()?,
        log: adb
            .run(["logcat", "-d", "-s", "adsprpc"])
            .unwrap_or_else(|error| error.to_string()),
    };
    save(output, &report, console)?;
    let [npu, gpu] = benchmarks.map(|path| match path.exists() {
        true => format!(" --rates {}", quoted(&path)),
        false => String::new(),
    });
    if !npu.is_empty() {
        writeln!(console, "To model a video at this phone's rates, run:")?;
        writeln!(
            console,
            "  cargo xtask cost{npu}\n  heterovdiff plan{npu}{gpu}"
        )?;
    }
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

/// Where a benchmark's own report goes: `device-test.json` gives `device-test-npu.json`.
fn beside(output: &Path, command: &str) -> PathBuf {
    let mut name = output.file_stem().unwrap_or_default().to_owned();
    name.push(command.replace("bench ", "-") + ".json");
    output.with_file_name(name)
}

fn save(path: &Path, report: &impl Serialize, console: &mut dyn Write) -> Result<()> {
    let json = serde_json::to_vec_pretty(report)?;
    StagedFile::write_whole(path, &json).with_context(|| cannot_write(path))?;
    Ok(writeln!(console, "wrote {}", path.display())?)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// `path` as one word of a shell.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    match text.contains(|letter: char| !letter.is_alphanumeric() && !"/._-".contains(letter)) {
        true => format!("'{}'", text.replace('\'', r"'\''")),
        false => text.into(),
    }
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

fn run_on(adb: &Adb, command: &'static str, flags: &str) -> Result<Run> {
    let line =
        format!("cd {FOLDER} && HETEROVDIFF_CACHE=cache ./heterovdiff {command} {flags} --json");
    let output = adb.output(["shell", &line])?;
    let report = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
    let passed = output.status.success() && !report.is_null();
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    Ok(Run {
        command,
        passed,
        report,
        messages,
    })
}
