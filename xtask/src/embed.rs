//! `cargo xtask embed`: the kernels as a static library for someone else's skel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::disassembly::Library;
use crate::dsp::toolchain::{self, Build};
use crate::dsp::{self, Arch};
use crate::{audit, execute, llvm, root};

const PACKAGE: &str = "hexagon-ops-c";
const ARCHIVE: &str = "libheterovdiff_kernels.a";
/// The archive's header, from the workspace's folder.
pub const HEADER: &str = "hexagon-ops-c/include/heterovdiff_kernels.h";

/// The stack that `docs/npu-c.md` asks for, on the calling thread and on each worker.
const STACK_BYTES: u32 = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// Build only for these versions
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Arch::ALL)]
    arch: Vec<Arch>,
    /// Also audit each library inside a skel written in C, and run that C code under QEMU
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if args.check {
        return check(&args.arch);
    }
    for arch in args.arch {
        println!("{}", archive(arch)?.display());
    }
    println!("{}", root().join(HEADER).display());
    Ok(())
}

/// Brings the static library for `arch` up to date and returns its path.
pub fn archive(arch: Arch) -> anyhow::Result<PathBuf> {
    let archive = dsp::output_folder(&arch.to_string())?.join(ARCHIVE);
    fs::copy(Build::new(PACKAGE, arch.rustflags()).archive()?, &archive)?;
    Ok(archive)
}

/// Audits the library for each of `versions`, and runs the C example.
pub fn check(versions: &[Arch]) -> anyhow::Result<()> {
    let folder = dsp::output_folder("embed")?;
    run_example(&folder)?;
    for &arch in versions {
        let skel = folder.join(format!("libexample_{arch}.so"));
        let inputs = [compile("kernels", arch, &folder)?, archive(arch)?];
        toolchain::link(&skel, |lld| {
            // Nothing may be missing but `abort`, which the DSP's image has.
            lld.args(["-shared", "-Bsymbolic", "--script=linker/skel.ld"])
                .args(["-z", "defs", "--defsym=abort=0"])
                .args(inputs);
        })?;
        audit::embedded(&Library::read(&skel, arch)?, "run_kernels", STACK_BYTES)?;
    }
    Ok(())
}

fn run_example(folder: &Path) -> anyhow::Result<()> {
    let mut modelled = Build::new(PACKAGE, Arch::V73.rustflags());
    modelled.cargo_args = vec!["--features=qemu".into()];
    let inputs = [
        compile("qemu", Arch::V73, folder)?,
        compile("kernels", Arch::V73, folder)?,
        modelled.archive()?,
    ];
    let program = folder.join("example");
    toolchain::link(&program, |lld| {
        lld.arg("-static").args(inputs);
    })?;
    execute(
        Command::new("qemu-hexagon")
            .args(["-cpu", "v67"])
            .arg(program),
    )
}

/// Compiles one file of the example into `folder`.
fn compile(name: &str, arch: Arch, folder: &Path) -> anyhow::Result<PathBuf> {
    let (package, object) = (
        root().join(PACKAGE),
        folder.join(format!("{name}-{arch}.o")),
    );
    execute(
        llvm::tool("clang")?
            .args(["--target=hexagon", &format!("-m{arch}"), "-G0", "-fPIC"])
            .args([
                "-std=c11",
                "-ffreestanding",
                "-O2",
                "-Wall",
                "-Wextra",
                "-Werror",
            ])
            .arg("-I")
            .arg(package.join("include"))
            .arg("-c")
            .arg(package.join(format!("examples/{name}.c")))
            .arg("-o")
            .arg(&object),
    )?;
    Ok(object)
}
