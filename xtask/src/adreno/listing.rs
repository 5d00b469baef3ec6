//! Reads Mesa's listing of a program for ir3, the Adreno's instruction set.

use std::collections::HashMap;

use anyhow::{Context, ensure};

/// One line of a kernel's code, such as `(ss)(nop3) add.u r1.x, (last)r1.x, 8`.
#[derive(Debug)]
pub struct Instruction<'a> {
    /// With its suffixes, such as `add.u`.
    pub opcode: &'a str,
    /// Without their flags.
    pub operands: Vec<&'a str>,
    /// How often it is issued: once, and `(rptN)` times more.
    pub issues: usize,
    /// The idle slots that follow it, from `(nopN)`.
    pub nops: usize,
    /// Whether a flag changes an operand's value.
    pub is_modified: bool,
    /// The index that it may branch to.
    pub target: Option<usize>,
}

impl<'a> Instruction<'a> {
    fn parse(line: &'a str, labels: &HashMap<&str, usize>) -> anyhow::Result<Self> {
        let bare = without_flags(line);
        let (opcode, operands) = bare.split_once(' ').unwrap_or((bare, ""));
        let operands: Vec<_> = operands.split(',').map(without_flags).collect();
        let count = |flag| line.split_once(flag)?.1.split_once(')')?.0.parse().ok();
        let label = operands.last().filter(|last| last.starts_with("#l"));
        let target = label.map(|label| labels.get(&label[1..]).copied());
        let lost = || format!("`{line}` leads nowhere");
        Ok(Self {
            opcode,
            issues: 1 + count("(rpt").unwrap_or(0),
            nops: count("(nop").unwrap_or(0),
            is_modified: ["(neg)", "(abs)", "(sat)"]
                .iter()
                .any(|flag| line.contains(flag)),
            target: target.map(|found| found.with_context(lost)).transpose()?,
            operands,
        })
    }

    /// The opcode without its suffixes.
    pub fn name(&self) -> &'a str {
        self.opcode.split('.').next().unwrap_or_default()
    }
}

fn without_flags(text: &str) -> &str {
    let text = text.trim();
    let flagged = text.strip_prefix('(').and_then(|rest| rest.split_once(')'));
    flagged.map_or(text, |(_, rest)| without_flags(rest))
}

/// A compiled kernel.
#[derive(Debug)]
pub struct Kernel<'a> {
    pub name: &'a str,
    pub code: Vec<Instruction<'a>>,
    /// 32-bit registers of a lane.
    pub registers: usize,
    /// Waves that a compute unit can hold at once.
    pub waves: usize,
    /// A lane's private memory, as the driver reports it.
    pub private_bytes: usize,
}

/// The kernels of `listing`. Each is Mesa's own intermediate form, which names it, then code, then statistics.
pub fn kernels(listing: &str) -> anyhow::Result<Vec<Kernel<'_>>> {
    let parts = listing.split("\nimpl __wrapped_").skip(1);
    let kernels = parts.map(|part| {
        let name = part.split(' ').next().unwrap_or_default();
        kernel(name, part, listing).with_context(|| format!("cannot read the listing of `{name}`"))
    });
    let kernels = kernels.collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!kernels.is_empty(), "Mesa listed no kernel");
    Ok(kernels)
}

fn kernel<'a>(name: &'a str, part: &'a str, listing: &str) -> anyhow::Result<Kernel<'a>> {
    let (_, native) = part.split_once("\nNative code").context("it has no code")?;
    let (code, statistics) = native
        .split_once("\n; CL: outputs")
        .context("it has no end")?;
    let (mut lines, mut labels) = (Vec::new(), HashMap::new());
    for line in code
        .lines()
        .skip(1)
        .filter(|line| !line.starts_with([';', '@']))
    {
        match line.strip_suffix(':') {
            Some(label) => drop(labels.insert(label, lines.len())),
            None => lines.push(line),
        }
    }
    let number_before = |text: &str, unit: &str| {
        let number = text
            .split_once(unit)
            .and_then(|(before, _)| before.rsplit(' ').next());
        let number = number.and_then(|number| number.parse::<usize>().ok());
        number.with_context(|| format!("it does not count its{unit}"))
    };
    let ours = listing
        .split_once(&format!("; {name} has"))
        .unwrap_or_default();
    let code = lines.iter().map(|line| Instruction::parse(line, &labels));
    Ok(Kernel {
        name,
        code: code.collect::<anyhow::Result<_>>()?,
        // Mesa counts them in fours.
        registers: 4 * number_before(statistics, " full")?,
        waves: number_before(statistics, " max_waves")?,
        private_bytes: number_before(ours.1, " private bytes")?,
    })
}
