//! The DSP's instructions against the instruction model, to show where that is wrong.

use anyhow::Result;
use heterovdiff::host::npu::{Backend, Npu, Probed};
use hexagon_ops::hvx_hmx_sys::check::{self, BEHAVIOURS};

use super::report::{Checklist, Outcome, Verdict};

pub fn check(npu: &Npu, tries_integers: bool, report: &mut Checklist) {
    if npu.backend() == Backend::Model {
        return;
    }
    let rounds = if npu.backend() == Backend::FastRpc {
        256
    } else {
        16
    };
    let instructions = check::instructions().map(|one| !is_float(one.name()));
    report.run("HVX instructions", || {
        compare(npu, (0..).zip(instructions), rounds)
    });
    let behaviours = |is_integer| {
        let all = (check::instructions().count()..).zip(BEHAVIOURS);
        let chosen = all.filter(|(_, one)| one.is_integer() == is_integer);
        compare(
            npu,
            chosen.map(|(index, one)| (index, one.must_match())),
            rounds / 8,
        )
    };
    report.run("HMX and DMA instructions", || behaviours(false));
    if tries_integers {
        report.run("integer HMX instructions", || behaviours(true));
    }
}

/// The names give the types of the operands, and public sources leave float rounding open.
fn is_float(name: &str) -> bool {
    let types = ["vhf", "vsf", "whf", "wsf", "qf16", "qf32"];
    types.iter().any(|float| name.contains(float))
}

/// Probes each index. On a phone a difference fails only those that are marked as certain; the
/// checks against FP64 say whether the others matter. An emulator has no such excuse.
fn compare(npu: &Npu, probes: impl Iterator<Item = (usize, bool)>, rounds: u32) -> Result<Outcome> {
    let (mut verdict, mut real, mut all, mut list) = (Verdict::Passed, 0, 0, String::new());
    for (index, is_certain) in probes {
        let Probed {
            name,
            is_real,
            mismatches,
        } = npu.probe(index, rounds)?;
        (real, all) = (real + usize::from(is_real), all + 1);
        if mismatches > 0 {
            list += &format!("; {name} differs on {mismatches}");
            let may_differ =
                !is_certain && npu.backend() == Backend::FastRpc && verdict != Verdict::Failed;
            verdict = if may_differ {
                Verdict::Differs
            } else {
                Verdict::Failed
            };
        }
    }
    Ok(Outcome::new(
        verdict,
        format!("{real} of {all} really ran beside their models, on {rounds} inputs each{list}"),
    ))
}
