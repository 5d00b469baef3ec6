//! `cargo xtask opcode`: runs the V79 library that ships under QEMU.
//!
//! Each packet with an instruction that QEMU lacks is replaced by a jump to a trampoline, where the
//! model carries that instruction out on the registers that the compiler chose.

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

#[derive(clap::Args)]
pub struct Args {
    /// Only build it, and print the folder to give `--npu qemu` in HETEROVDIFF_QEMU
    #[arg(long)]
    build: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let shipped = dsp::build(Arch::V79)?;
    let library = Library::read(&shipped, Arch::V79)?;
    let runtime = Build::new("heterovdiff-opcode", Vec::new()).archive()?;
    let build = |fault: Option<Fault>| -> anyhow::Result<PathBuf> {
        let folder = dsp::output_folder(fault.map_or("opcode", |_| "opcode-fault"))?;
        let source = folder.join("image.s");
        std::fs::write(&source, image::assembly(&library, fault)?)?;
        qemu::link_guest(&runtime, &[llvm::assemble(&source, Arch::V79)?], &folder)?;
        qemu::install_stand_in(&folder)?;
        std::fs::copy(&shipped, folder.join(LIBRARY))?;
        Ok(folder)
    };

    let folder = build(None)?;
    if args.build {
        println!("{}", folder.display());
        return Ok(());
    }
    execute(&mut selftest(&folder))?;
    for fault in Fault::ALL {
        let output = selftest(&build(Some(fault))?).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(
            !output.status.success() && report.contains(fault.symptom()),
            "the planted {fault:?} was not noticed as it should be:\n{report}"
        );
        println!("the planted {fault:?} was noticed");
    }
    Ok(())
}

fn selftest(folder: &Path) -> Command {
    let mut command = cargo();
    command
        .args(["run", "--quiet", "--", "selftest"])
        .args(["--npu", "qemu", "--gpu", "none"])
        .env("HETEROVDIFF_QEMU", folder);
    command
}
