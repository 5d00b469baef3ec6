//! The checked-in files that hold the model's figures.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Context;
use serde_json::json;

use super::budget::{self, Budget};
use super::report::{Report, Run};
use super::workloads::SMALL_TOKENS;
use super::{chart, tables};
use crate::root;

const BUDGET: &str = "xtask/src/cost/budget.json";
const CHART: &str = "docs/npu-cost.svg";
const PAGE: &str = "docs/npu-cost.md";
/// What `heterovdiff plan` and `heterovdiff bench npu` print.
const TIMES: &str = "src/commands/plan/npu-cost.json";

const ASSUMPTIONS: [&str; 3] = [
    "NPU times are modelled from the V79 library's packets and a dry run, never checked on silicon",
    "HMX does 14.8 TFLOP/s, six HVX threads run at 2.1 GHz, and DMA moves 60 GB/s",
    "the prompt fills all 512 rows, and nothing throttles",
];

fn read(path: &str) -> anyhow::Result<String> {
    fs::read_to_string(root().join(path)).with_context(|| format!("cannot read {path}"))
}

fn write(path: &str, text: &str) -> anyhow::Result<()> {
    fs::write(root().join(path), text).with_context(|| format!("cannot write {path}"))
}

pub fn budget() -> anyhow::Result<Budget> {
    serde_json::from_str(&read(BUDGET)?).with_context(|| format!("{BUDGET} is malformed"))
}

pub fn update(report: &Report) -> anyhow::Result<()> {
    let clip = report.headline();
    let mut page = read(PAGE)?;
    for (name, table) in [
        ("figures", tables::figures(report)),
        ("block", tables::kernels(&clip.block)),
        ("clips", tables::clips(report)),
        ("decode", tables::kernels(&report.decode)),
        ("prefill", tables::kernels(&report.prefill)),
    ] {
        page = fill(&page, name, &table).with_context(|| format!("{PAGE} has no `{name}` mark"))?;
    }
    write(PAGE, &page)?;
    let title = format!(
        "A semantic block at {} tokens on V79, modelled",
        clip.tokens
    );
    write(CHART, &chart::draw(&title, &clip.block))?;
    write(BUDGET, &format!("{:#}\n", json!(budget::of(report)?)))?;
    write(TIMES, &format!("{:#}\n", times(report)))
}

/// Replaces what lies between two `<!-- name -->` marks.
fn fill(page: &str, name: &str, text: &str) -> Option<String> {
    let mark = format!("<!-- {name} -->\n");
    let (before, rest) = page.split_once(&mark)?;
    let (_, after) = rest.split_once(&mark)?;
    Some([before, &mark, text, &mark, after].concat())
}

fn times(report: &Report) -> serde_json::Value {
    let rounded = |seconds: f64| (seconds * 1e7).round() / 1e7;
    let kernels = |run: &Run| -> BTreeMap<_, _> {
        let kernels = run.kernels.iter();
        kernels
            .map(|kernel| (kernel.name, rounded(kernel.cost.seconds.overlapped)))
            .collect()
    };
    let clips = report.clips.iter().map(|clip| {
        json!({
            "frames": clip.frames,
            "tokens": clip.tokens,
            "block": rounded(clip.block.total.seconds.overlapped),
            "detail_block": rounded(clip.detail_block.total.seconds.overlapped),
            "decode": rounded(clip.decode_seconds),
            "kernels": kernels(&clip.block),
        })
    });
    let small = json!({
        "tokens": SMALL_TOKENS,
        "block": rounded(report.small_block.total.seconds.overlapped),
        "kernels": kernels(&report.small_block),
    });
    json!({ "assumptions": ASSUMPTIONS, "clips": clips.collect::<Vec<_>>(), "small": small })
}
