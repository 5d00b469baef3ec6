//! `cargo xtask embed`: the kernels as a static library for someone else's skel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;

use crate::disassembly::Library;
use crate::dsp::toolchain::{self, Build};
use crate::dsp::{self, Arch};
use crate::{audit, compat, execute, llvm, root};

const PACKAGE: &str = "hexagon-ops-c";
const ARCHIVE: &str = "libheterovdiff_kernels.a";
/// The archive's header, from the workspace's folder.
pub const HEADER: &str = "hexagon-ops/c/include/heterovdiff_kernels.h";
const EXAMPLE: &str = "hexagon-ops/c/examples/kernels.c";
/// Calls a program's `run_kernels` under QEMU.
const QEMU_ENTRY: &str = "hexagon-ops/c/examples/qemu.c";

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
    seal(&Build::new(PACKAGE, arch.rustflags()), &archive)?;
    Ok(archive)
}

/// Writes `archive` with only the C interface global. Rust's archives also define `memcpy`, `expf`
/// and the like, which would replace the DSP's tuned ones throughout the caller's skel.
fn seal(build: &Build<'_>, archive: &Path) -> anyhow::Result<()> {
    let (built, folder) = (build.archive()?, tempfile::tempdir()?);
    let (object, sealed) = (folder.path().join("kernels.o"), folder.path().join(ARCHIVE));
    toolchain::link(&object, |lld| {
        lld.args(["--relocatable", "--no-gc-sections", "--whole-archive"])
            .arg(built);
    })?;
    execute(
        llvm::tool("llvm-objcopy")?
            .args(["--wildcard", "--keep-global-symbol=hvd_*"])
            .args(["--remove-section=.llvmbc", "--remove-section=.llvmcmd"])
            .arg(&object),
    )?;
    execute(llvm::tool("llvm-ar")?.arg("rcs").arg(&sealed).arg(&object))?;
    fs::copy(sealed, archive)?;
    Ok(())
}

/// Fails unless `archive` defines only the C interface, and needs only `abort`.
fn check_symbols(archive: &Path) -> anyhow::Result<()> {
    let mut nm = llvm::tool("llvm-nm")?;
    let listing = llvm::output(nm.args(["--extern-only", "--print-file-name"]).arg(archive))?;
    let is_stray = |line: &&str| !line.contains(" T hvd_") && !line.ends_with(" U abort");
    let strays: Vec<_> = listing.lines().filter(is_stray).collect();
    ensure!(strays.is_empty(), "stray symbols:\n{}", strays.join("\n"));
    Ok(())
}

/// Audits the library for each of `versions`, and runs the C programs.
pub fn check(versions: &[Arch]) -> anyhow::Result<()> {
    let folder = dsp::output_folder("embed")?;
    run_programs(&folder)?;
    for &arch in versions {
        let skel = folder.join(format!("libexample_{arch}.so"));
        let inputs = [compile(EXAMPLE, arch, &folder)?, archive(arch)?];
        check_symbols(&inputs[1])?;
        toolchain::link(&skel, |lld| {
            // The DSP's image or the compiler's runtime has these. The library calls only `abort`.
            lld.args(["-shared", "-Bsymbolic", "--script=linker/skel.ld"])
                .args(["-z", "defs", "--defsym=abort=0"])
                .args(["--defsym=memcpy=0", "--defsym=memset=0"])
                .arg("--defsym=__hexagon_memcpy_likely_aligned_min32bytes_mult8bytes=0")
                .args(inputs);
        })?;
        let library = Library::read(&skel, arch)?;
        // The example keeps to FP16, so it does not reach the integer known answer.
        for entry in ["run_kernels", "hvd_set_precision"] {
            audit::embedded(&library, entry, STACK_BYTES)?;
        }
    }
    Ok(())
}

fn run_programs(folder: &Path) -> anyhow::Result<()> {
    let mut modelled = Build::new(PACKAGE, Arch::V73.rustflags());
    modelled.cargo_args = vec!["--features=qemu".into()];
    let archive = folder.join(ARCHIVE);
    seal(&modelled, &archive)?;
    let entry = compile(QEMU_ENTRY, Arch::V73, folder)?;
    for source in [EXAMPLE, compat::C_PROGRAM] {
        let (object, program) = (compile(source, Arch::V73, folder)?, folder.join("example"));
        toolchain::link(&program, |lld| {
            lld.arg("-static").args([&entry, &object, &archive]);
        })?;
        let mut qemu = Command::new("qemu-hexagon");
        execute(qemu.args(["-cpu", "v67"]).arg(program))?;
    }
    Ok(())
}

/// Compiles one C file of the workspace into `folder`.
fn compile(source: &str, arch: Arch, folder: &Path) -> anyhow::Result<PathBuf> {
    let object = folder.join(format!("{}-{arch}.o", source.replace('/', "-")));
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
            .arg(root().join("hexagon-ops/c/include"))
            .arg("-c")
            .arg(root().join(source))
            .arg("-o")
            .arg(&object),
    )?;
    Ok(object)
}
