//! `cargo xtask audit`: static checks on the library that ships.

mod file;
#[allow(dead_code, reason = "two of its functions are `doctor`'s")]
#[path = "../../../src/commands/doctor/library.rs"]
mod loader;
mod opcodes;
mod qfloat;
mod stack;
mod stores;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use anyhow::ensure;
use heterovdiff_layout::message::{RPC_STACK_BYTES, WORKER_STACK_BYTES};

pub use self::loader::ENTRY;
use crate::disassembly::{Function, Library, Packet};
use crate::dsp::{self, Arch};

const THREADS: [Thread; 2] = [
    Thread {
        entry: ENTRY,
        stack_bytes: RPC_STACK_BYTES as u32,
    },
    Thread {
        entry: "worker_main",
        stack_bytes: WORKER_STACK_BYTES as u32,
    },
];

#[derive(clap::Args)]
pub struct Args {
    /// Audit only these versions
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Arch::ALL)]
    arch: Vec<Arch>,
}

/// A kind of thread that runs our code.
struct Thread {
    entry: &'static str,
    stack_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Header,
    Segments,
    Relocations,
    Imports,
    Exports,
    KnownOpcodes,
    NoIeee,
    HmxWords,
    HmxPairs,
    Qfloat,
    Stores,
    Stack,
}

/// The rules that a library breaks, and how.
#[derive(Debug, Default)]
struct Findings(Vec<(Rule, String)>);

impl Findings {
    fn add(&mut self, rule: Rule, message: impl Display) {
        self.0.push((rule, message.to_string()));
    }

    fn add_at(&mut self, rule: Rule, function: &Function, packet: &Packet, message: impl Display) {
        let (name, address) = (&function.name, packet.address);
        self.add(rule, format!("{name} at {address:#x}: {message}"));
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut faults = 0;
    for arch in args.arch {
        let library = Library::read(&dsp::build(arch)?, arch)?;
        let (findings, stack_bounds) = audit(&library)?;
        println!("{arch}: {}", summary(&library, &stack_bounds));
        for (rule, message) in &findings.0 {
            println!("{arch}: {rule:?}: {message}");
        }
        faults += findings.0.len();
    }
    ensure!(faults == 0, "the audit found {faults} faults");
    println!("audit passed");
    Ok(())
}

/// Checks only the code of a library that embeds the kernels, which `entry` calls.
pub fn embedded(library: &Library, entry: &'static str, stack_bytes: u32) -> anyhow::Result<()> {
    let mut findings = Findings::default();
    check_packets(library, &mut findings);
    let bounds = stack::check(library, &[Thread { entry, stack_bytes }], &mut findings)?;
    let (arch, faults) = (library.arch, findings.0);
    for (rule, message) in &faults {
        println!("{arch}: {rule:?}: {message}");
    }
    ensure!(faults.is_empty(), "the audit found {} faults", faults.len());
    let kibibytes = bounds[0].div_ceil(1024);
    println!("{arch}: audit passed; stack at most {kibibytes} KiB");
    Ok(())
}

/// What is wrong with `library`, and the stack bound of each of [`THREADS`].
fn audit(library: &Library) -> anyhow::Result<(Findings, Vec<u32>)> {
    let mut findings = Findings::default();
    file::check(library, &mut findings)?;
    check_packets(library, &mut findings);
    let stack_bounds = stack::check(library, &THREADS, &mut findings)?;
    Ok((findings, stack_bounds))
}

fn check_packets(library: &Library, findings: &mut Findings) {
    opcodes::check(library, findings);
    qfloat::check(library, findings);
    stores::check(library, findings);
}

fn summary(library: &Library, stack_bounds: &[u32]) -> String {
    let all = || library.functions.iter().flat_map(Function::instructions);
    let float = all().filter(|(_, found)| found.is_float_hvx()).count();
    let hmx = all().filter(|(_, found)| found.is_hmx()).count();
    let stacks = THREADS.iter().zip(stack_bounds).map(|(thread, bound)| {
        let (bound, limit) = (bound.div_ceil(1024), thread.stack_bytes / 1024);
        format!("{bound} of {limit} KiB")
    });
    format!(
        "{} instructions, {float} of them float HVX and {hmx} HMX; stacks at most {}",
        all().count(),
        stacks.collect::<Vec<_>>().join(" and ")
    )
}
