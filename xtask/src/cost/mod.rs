//! `cargo xtask cost`: models time on a V79 from the library's packets and a dry run of the kernels.

mod backtests;
mod budget;
mod chart;
mod decode;
mod digest;
mod llama;
mod marks;
#[path = "../../../src/cli/measured.rs"]
mod measured;
mod meter;
mod packets;
#[path = "../../../src/cli/phase.rs"]
mod phase;
#[cfg(test)]
mod probes;
mod prose;
mod publish;
mod published;
#[path = "../../../src/cli/rates.rs"]
mod rates;
mod recording;
mod report;
mod stalls;
mod tables;
#[cfg(test)]
mod tests;
#[allow(dead_code, reason = "only `heterovdiff` reads the times")]
#[path = "../../../src/cli/costs.rs"]
mod times;
mod workloads;

use std::path::PathBuf;

use anyhow::ensure;

use self::measured::{MeasuredNpu, read_report};
use self::rates::Cases;
use self::report::Report;
use crate::disassembly::{Function, Library};
use crate::dsp::{self, Arch};

#[derive(clap::Args)]
pub struct Args {
    /// Print every figure as JSON
    #[arg(long)]
    json: bool,
    /// Only list the packets of the functions whose names contain this, with their stalls
    #[arg(long, value_name = "NAME")]
    show: Option<String>,
    /// Fail if a target is missed, a count grew or fell by a tenth, or a checked-in figure is stale
    #[arg(long)]
    check: bool,
    /// Rewrite the budget, the docs' figures and chart, and the times that `heterovdiff` prints
    #[arg(long, conflicts_with = "check")]
    update: bool,
    /// Price at the rates in this report of `heterovdiff bench npu --json`, not the published ones
    #[arg(long, value_name = "REPORT", conflicts_with_all = ["check", "update", "show"])]
    rates: Option<PathBuf>,
    /// Read this V79 library instead of building one
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let measured = args.rates.map(|path| read_report(&path, MeasuredNpu::new));
    let measured = measured.transpose()?;
    let path = args.library.map_or_else(|| dsp::build(Arch::V79), Ok)?;
    let library = Library::read(&path, Arch::V79)?;
    if let Some(name) = args.show {
        return show(&library, &name);
    }
    let (rates, origin) = match &measured {
        Some(measured) => (Cases::all(measured.rates), measured.origin()),
        None => (
            published::RATES,
            "at published rates; never checked on silicon".into(),
        ),
    };
    let source = format!("modelled from the V79 library's packets and a dry run, {origin}");
    let mut report = Report::new(&library, rates, source)?;
    if let Some(measured) = &measured {
        let seconds = measured.block_seconds(report.headline().tokens, 0.0);
        (report.figures).extend(seconds.map(|seconds| ("block_seconds_measured".into(), seconds)));
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print(&report, measured.is_none());
    }
    let problems = report.problems.join("\n  ");
    ensure!(
        problems.is_empty(),
        "these hot loops were not counted:\n  {problems}"
    );
    if args.update {
        publish::update(&report)?;
    }
    if args.check {
        check(&library, &report)?;
    }
    Ok(())
}

fn print(report: &Report, is_published: bool) {
    println!("V79, {}.\n", report.source);
    if is_published {
        println!("{}", tables::rates(report));
        println!("{}", tables::back_tests(report));
    }
    println!("{}", tables::loops(report));
    println!("{}", tables::kernels(&report.headline().block));
    if is_published {
        println!(
            "At the worst rates:\n\n{}",
            tables::kernels(&report.block_worst)
        );
    }
    println!("In int8:\n\n{}", tables::kernels(&report.block_int8));
    println!(
        "FastWan, in int8:\n\n{}",
        tables::kernels(&report.fastwan_block_int8)
    );
    println!("{}", tables::kernels(&report.decode));
    println!("TAEHV:\n\n{}", tables::kernels(&report.taehv));
    println!("{}", tables::kernels(&report.prefill));
    println!("{}", tables::clips(report));
    print!("{}", tables::figures(report));
}

fn check(library: &Library, report: &Report) -> anyhow::Result<()> {
    let filling: Vec<_> = packets::scalar_fills(&library.functions).collect();
    ensure!(
        filling.is_empty(),
        "these HVX functions call `memset`, which is slow and is not counted:\n  {}",
        filling.join("\n  ")
    );
    let missed: Vec<_> = budget::missed_targets(report).collect();
    let list = missed.join("\n  ");
    ensure!(missed.is_empty(), "targets are missed:\n  {list}");
    let breaches = budget::breaches(&publish::budget()?, &budget::of(report)?);
    ensure!(
        breaches.is_empty(),
        "the counts left their budget:\n  {}\nIf that is meant, run `cargo xtask cost --update`.",
        breaches.join("\n  ")
    );
    publish::check(report)
}

fn show(library: &Library, name: &str) -> anyhow::Result<()> {
    let is_meant = |function: &&Function| function.name.contains(name);
    let found: Vec<_> = library.functions.iter().filter(is_meant).collect();
    ensure!(
        !found.is_empty(),
        "no function of the library has `{name}` in its name"
    );
    for function in found {
        print!("{}", packets::listing(function));
        match packets::measure(function) {
            Ok(packets::LoopCost { trip, entry }) => println!("trip {trip:?}, entry {entry:?}\n"),
            Err(error) => println!("{error}\n"),
        }
    }
    Ok(())
}
