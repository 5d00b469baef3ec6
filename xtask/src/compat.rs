//! The promise to the users of release 490fede: `tests/compat` against today's build.
//!
//! Each checker then meets a planted rename, which it must notice. `embed.rs` runs the same C
//! program on the DSP's static library.

use std::fs;
use std::process::Command;

use anyhow::{Context, ensure};

use crate::dsp::target_folder;
use crate::{cargo, execute, llvm, root};

/// The release's C program, from the workspace's folder.
pub const C_PROGRAM: &str = "tests/compat/c/kernels.c";

pub fn check() -> anyhow::Result<()> {
    // With the whole workspace's features, so that nothing is compiled again for the tests.
    let targets = ["--quiet", "--workspace", "--test", "compat"];
    execute(cargo().arg("build").args(targets).arg("--bin=heterovdiff"))?;
    execute(cargo().arg("test").args(targets))?;

    // Other steps run these examples, which so count as programs of the release.
    let mut digests = Command::new("sha256sum");
    digests.args([
        "--check",
        "--quiet",
        "tests/compat/released/examples.sha256",
    ]);
    execute(digests.current_dir(root())).context("a released example has changed")?;

    run_c(&[])?;
    notices("hvd_renamed", run_c(&["-Dhvd_gpu_gemm=hvd_renamed"]))?;

    let flags = fs::read_to_string(root().join("tests/compat/released/flags.txt"))?;
    check_flags(&flags)?;
    notices("--renamed", check_flags("generate: --resume --renamed"))?;
    notices("=renamed", check_flags("generate: --schedule=renamed"))?;
    notices("bench renamed", check_flags("bench renamed: -h"))
}

/// Fails unless `result` is a complaint about the `planted` name.
fn notices(planted: &str, result: anyhow::Result<()>) -> anyhow::Result<()> {
    let is_noticed = result.is_err_and(|error| error.to_string().contains(planted));
    ensure!(is_noticed, "the planted `{planted}` went unnoticed");
    Ok(())
}

/// Builds the C program with today's headers and shared library, and runs it.
fn run_c(options: &[&str]) -> anyhow::Result<()> {
    let (folder, libraries) = (tempfile::tempdir()?, target_folder().join("debug/deps"));
    let program = folder.path().join("kernels");
    let mut cc = Command::new("cc");
    cc.current_dir(root())
        .args(["-std=c11", "-Wall", "-Werror", C_PROGRAM])
        .args(["-Ibindings/c/include", "-Ihexagon-ops/c/include"])
        .args(options)
        .arg(libraries.join("libheterovdiff_c.so"));
    llvm::output(cc.arg("-o").arg(&program))?;
    execute(&mut Command::new(program))
}

/// Each line of `list` is a subcommand, a colon, and arguments that it must accept one by one.
fn check_flags(list: &str) -> anyhow::Result<()> {
    let (program, mut refused) = (target_folder().join("debug/heterovdiff"), Vec::new());
    for line in list.lines().filter(|line| !line.starts_with('#')) {
        let (subcommand, arguments) = line.split_once(':').context("a line has no colon")?;
        for argument in arguments.split_whitespace() {
            // The parser reads from the left, so `--help` succeeds only after a valid argument.
            let mut command = Command::new(&program);
            command.args(subcommand.split_whitespace());
            if !command
                .args([argument, "--help"])
                .output()?
                .status
                .success()
            {
                refused.push(format!("{subcommand} {argument}"));
            }
        }
    }
    ensure!(refused.is_empty(), "the command now refuses {refused:?}");
    Ok(())
}
