//! `cargo xtask opcode`: runs the V79 library that ships under QEMU.
//!
//! Each packet with an instruction that QEMU lacks is replaced by a jump to a trampoline, where the
//! instruction model carries that instruction out on the registers that the compiler chose.

mod call;
mod fault;
mod image;
mod trampoline;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;

use self::fault::Fault;
use crate::disassembly::Library;
use crate::dsp::toolchain::Build;
use crate::dsp::{self, Arch, LIBRARY, qemu};
use crate::{cargo, execute, llvm};

/// The checks that run other code there than at the default precision.
const OTHER_PRECISIONS: [(&str, &str); 2] = [
    ("int8", "outliers in many,65 queries,block"),
    ("f16", "decoder"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Only build it, and print the folder to give `--npu qemu` in HETEROVDIFF_QEMU
    #[arg(long)]
    build: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if args.build {
        println!("{}", build(None)?.display());
        return Ok(());
    }
    execute(cargo().args(["build", "--quiet"]))?;
    check(&dsp::target_folder().join("debug/heterovdiff"))
}

/// Runs `program`'s self-test on the library as it is, and with each fault.
pub fn check(program: &Path) -> anyhow::Result<()> {
    let folder = build(None)?;
    execute(&mut selftest(program, &folder, "int16"))?;
    for (precision, checks) in OTHER_PRECISIONS {
        execute(selftest(program, &folder, precision).args(["--only", checks]))?;
    }
    for fault in Fault::ALL {
        let mut selftest = selftest(program, &build(Some(fault))?, "f16");
        let output = selftest.args(["--only", "block"]).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(
            !output.status.success() && report.contains(fault.symptom()),
            "the planted {fault:?} was not noticed as it should be:\n{report}"
        );
        let last_line = report.lines().next_back().unwrap_or_default();
        println!("the planted {fault:?} was noticed: {last_line}");
    }
    Ok(())
}

/// Returns the folder of the stand-in, and of a guest that has the patched library inside.
fn build(fault: Option<Fault>) -> anyhow::Result<PathBuf> {
    let shipped = dsp::build(Arch::V79)?;
    let library = Library::read(&shipped, Arch::V79)?;
    let folder = dsp::output_folder(fault.map_or("opcode", |_| "opcode-fault"))?;
    let source = folder.join("image.s");
    std::fs::write(&source, image::assembly(&library, fault)?)?;
    let runtime = Build::new("heterovdiff-opcode", Vec::new()).archive()?;
    qemu::link_guest(&runtime, &[llvm::assemble(&source, Arch::V79)?], &folder)?;
    qemu::install_stand_in(&folder)?;
    // The host looks the file over before it opens a session.
    std::fs::copy(&shipped, folder.join(LIBRARY))?;
    Ok(folder)
}

fn selftest(program: &Path, folder: &Path, precision: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(["selftest", "--npu", "qemu", "--gpu", "none"])
        .args(["--npu-precision", precision])
        .env("HETEROVDIFF_QEMU", folder);
    command
}
