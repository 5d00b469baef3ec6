//! `cargo xtask test`: everything that must pass before a change lands.

use std::time::Instant;

use anyhow::Context;
use clap::ValueEnum;

use crate::dsp::{Arch, toolchain::Build};
use crate::{arm, cargo, execute};

/// The crates that are compiled for Hexagon, besides those of `cargo xtask dsp`.
const HEXAGON_USERS: [&str; 3] = ["heterovdiff-opcode", "hexagon-ops-c", "no-std-example"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only these steps
    #[arg(value_enum)]
    steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Step {
    /// rustfmt
    Format,
    /// Clippy on all code, for the host and for Hexagon
    Lint,
    /// The API documentation, without a warning
    Doc,
    /// Every crate's tests
    Tests,
    /// The four DSP libraries' audit
    Audit,
    /// The modelled counts, against their targets and budget
    Cost,
    /// The self-test at the opcode level, and the faults that it must notice
    Opcode,
    /// The static DSP library, with its C example under QEMU
    Embed,
    /// The crates' packages and their sizes
    Package,
    /// The Android build's type check
    Android,
    /// A golden set on the Arm Linux build, under QEMU
    Arm,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let all = Step::value_variants();
    for &step in if args.steps.is_empty() {
        all
    } else {
        &args.steps
    } {
        let start = Instant::now();
        step.run().with_context(|| format!("step {step:?}"))?;
        println!("== {step:?} passed in {} s", start.elapsed().as_secs());
    }
    Ok(())
}

impl Step {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Format => run_cargo("fmt --all --check"),
            Self::Lint => {
                run_cargo("clippy --quiet --locked --workspace --all-targets -- -D warnings")?;
                run_task("dsp --lint")?;
                HEXAGON_USERS.into_iter().try_for_each(lint_for_hexagon)
            }
            Self::Doc => execute(
                cargo()
                    .args(["doc", "--quiet", "--workspace", "--no-deps", "--lib"])
                    .env("RUSTDOCFLAGS", "-D warnings"),
            ),
            Self::Tests => run_cargo("test --quiet --workspace --no-fail-fast"),
            Self::Audit => run_task("audit"),
            Self::Cost => run_task("cost --check"),
            Self::Opcode => run_task("opcode"),
            Self::Embed => run_task("embed --check --arch v79"),
            Self::Package => run_task("package --quick"),
            Self::Android => arm::check_android(),
            Self::Arm => arm::run_golden(),
        }
    }
}

fn lint_for_hexagon(package: &str) -> anyhow::Result<()> {
    let mut clippy = Build::new(package, Arch::V79.rustflags()).cargo("clippy")?;
    execute(clippy.args(["--", "-D", "warnings"]))
}

fn run_cargo(arguments: &str) -> anyhow::Result<()> {
    execute(cargo().args(arguments.split(' ')))
}

fn run_task(arguments: &str) -> anyhow::Result<()> {
    let words = ["xtask"].into_iter().chain(arguments.split(' '));
    <crate::Task as clap::Parser>::try_parse_from(words)?.run()
}
