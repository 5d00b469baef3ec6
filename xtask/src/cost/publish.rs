//! The checked-in files that hold the cost model's figures.

use std::fs;

use anyhow::{Context, ensure};
use serde_json::json;

use super::budget::{self, Budget};
use super::recording::Run;
use super::report::Report;
use super::times::{BlockCosts, ClipCosts, NpuCosts};
use super::workloads::SMALL_TOKENS;
use super::{chart, tables};
use crate::root;

const BUDGET: &str = "xtask/src/cost/budget.json";
const CHART: &str = "docs/npu-cost.svg";
const PAGE: &str = "docs/evidence.md";
/// What `heterovdiff plan` and `heterovdiff bench npu` print.
const TIMES: &str = "src/cli/npu-cost.json";

const ASSUMPTIONS: [&str; 3] = [
    "NPU times are modelled from the V79 library's packets and a dry run, never checked on silicon",
    "the rates are the central ones of docs/evidence.md",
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
    write(BUDGET, &format!("{:#}\n", json!(budget::of(report)?)))?;
    published(report)?
        .iter()
        .try_for_each(|(path, text)| write(path, text))
}

/// Fails if a published figure is not that of `report`.
pub fn check(report: &Report) -> anyhow::Result<()> {
    for (path, text) in published(report)? {
        ensure!(
            read(path)? == text,
            "{path} is out of date: run `cargo xtask cost --update`"
        );
    }
    Ok(())
}

/// The path and the text of each file that shows figures.
fn published(report: &Report) -> anyhow::Result<[(&'static str, String); 3]> {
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
    let tokens = clip.tokens;
    let title = format!("A semantic block at {tokens} tokens on V79, modelled");
    let chart = chart::draw(&title, &clip.block);
    let times = format!("{:#}\n", json!(times(report)));
    Ok([(PAGE, page), (CHART, chart), (TIMES, times)])
}

/// Replaces what lies between two `<!-- name -->` marks.
fn fill(page: &str, name: &str, text: &str) -> Option<String> {
    let mark = format!("<!-- {name} -->\n");
    let (before, rest) = page.split_once(&mark)?;
    let (_, after) = rest.split_once(&mark)?;
    Some([before, &mark, text, &mark, after].concat())
}

fn times(report: &Report) -> NpuCosts {
    let rounded = |seconds: f64| (seconds * 1e7).round() / 1e7;
    let block = |tokens, run: &Run| {
        let kernels = run.kernels.iter();
        let kernels = kernels.map(|one| (one.name.into(), rounded(one.cost.seconds.overlapped)));
        BlockCosts {
            tokens,
            block: rounded(run.total.seconds.overlapped),
            kernels: kernels.collect(),
        }
    };
    let clips = report.clips.iter().map(|clip| ClipCosts {
        frames: clip.frames,
        semantic: block(clip.tokens, &clip.block),
        detail_block: rounded(clip.detail_block.total.seconds.overlapped),
        decode: rounded(clip.decode_seconds),
    });
    NpuCosts {
        assumptions: ASSUMPTIONS.map(String::from).into(),
        clips: clips.collect(),
        small: block(SMALL_TOKENS, &report.small_block),
    }
}
