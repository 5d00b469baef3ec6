//! `cargo xtask dsp`: builds the DSP library with no Hexagon SDK.

pub mod qemu;
pub mod toolchain;

use std::fmt;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use self::toolchain::Build;
use crate::{execute, root};

/// The file that FastRPC loads on the DSP.
pub const LIBRARY: &str = "libheterovdiff_skel.so";

/// A Hexagon version that the library is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    /// Snapdragon 8 Gen 2
    V73 = 73,
    /// Snapdragon 8 Gen 3
    V75 = 75,
    /// Snapdragon 8 Elite
    V79 = 79,
    /// Snapdragon 8 Elite Gen 5
    V81 = 81,
}

impl Arch {
    pub const ALL: [Self; 4] = [Self::V73, Self::V75, Self::V79, Self::V81];

    /// The compiler's flags for the crates that hold vector code. `hvx-ieee-fp` stays off, since
    /// V79 lacks those instructions.
    pub fn rustflags(self) -> Vec<String> {
        vec![
            format!("-Ctarget-cpu=hexagon{self}"),
            format!("-Ctarget-feature=+hvx{self},+hvx-length128b,+hvx-qfloat"),
            // `cargo xtask cost` takes one trip of a source loop for one of the binary's.
            "-Cllvm-args=-unroll-runtime=false".into(),
            "-Cllvm-args=-unroll-allow-partial=false".into(),
            "-Cllvm-args=-unroll-threshold=1500".into(),
            "-Cllvm-args=-unroll-full-max-count=16".into(),
        ]
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", *self as u32)
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Build only for these versions
    #[arg(long, value_enum, value_delimiter = ',')]
    arch: Vec<Arch>,
    /// Build only what `--npu qemu` needs
    #[arg(long)]
    qemu: bool,
    /// Run Clippy on the code as it is compiled for Hexagon, and build nothing
    #[arg(long)]
    lint: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if args.lint {
        let shipped = Build::new("heterovdiff-skel", Arch::V79.rustflags());
        for build in [shipped, qemu::library(), qemu::guest()] {
            execute(build.cargo("clippy")?.args(["--", "-D", "warnings"]))?;
        }
        return Ok(());
    }
    if std::env::var_os("HEXAGON_SDK_ROOT").is_some() {
        let test = ["test", "--package", "hexagon-sdk-sys", "--", "--ignored"];
        execute(crate::cargo().args(test).stdout(std::io::stderr()))?;
    }
    let everything = args.arch.is_empty() && !args.qemu;
    for &arch in if everything {
        &Arch::ALL
    } else {
        &args.arch[..]
    } {
        println!("{}", build(arch)?.display());
    }
    if everything || args.qemu {
        println!("{}", qemu::build()?.display());
    }
    Ok(())
}

/// Where Cargo puts its outputs.
pub fn target_folder() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The folder for what is built under `name`, such as `v79`.
pub fn output_folder(name: &str) -> anyhow::Result<PathBuf> {
    let folder = target_folder().join("dsp").join(name);
    std::fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Brings the library for `arch` up to date and returns its path.
pub fn build(arch: Arch) -> anyhow::Result<PathBuf> {
    let archive = Build::new("heterovdiff-skel", arch.rustflags()).archive()?;
    let library = output_folder(&arch.to_string())?.join(LIBRARY);
    link_library(&archive, &library)?;
    Ok(library)
}

/// Links `input` into the shape that the DSP's loader takes.
pub fn link_library(input: &Path, library: &Path) -> anyhow::Result<()> {
    toolchain::link(library, |lld| {
        lld.args(["-shared", "-Bsymbolic", "--hash-style=sysv"])
            .args(["-z", "max-page-size=4096", "-z", "norelro"])
            .args(["-z", "separate-loadable-segments", "--no-rosegment"])
            .args([
                "--script=linker/skel.ld",
                "--version-script=linker/exports.map",
            ])
            .args(["--undefined=heterovdiff_skel_handle_invoke"])
            .args(["-soname", LIBRARY])
            .arg(input);
    })
}
