//! The checked-in files that hold the cost model's figures.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::json;

use super::budget::{self, Budget};
use super::rates::Cases;
use super::recording::Run;
use super::report::Report;
use super::times::{BlockCosts, ClipCosts, NpuCosts, NpuPhases, Video};
use super::workloads::SMALL_TOKENS;
use super::{chart, digest, marks, prose, tables};
use crate::root;

const BUDGET: &str = "xtask/src/cost/budget.json";
const CHART: &str = "docs/npu-cost.svg";
const PAGE: &str = "docs/evidence.md";
/// What `heterovdiff plan` and `heterovdiff bench npu` print.
const TIMES: &str = "src/cli/npu-cost.json";
/// What `heterovdiff plan --rates` prices.
const PHASES: &str = "src/cli/npu-phases.json";

/// `plan --rates` replaces the first.
const ASSUMPTIONS: [&str; 3] = [
    "NPU times are modelled from the V79 library's packets at rates that others measured, and were never checked on silicon",
    "the prompt fills all 512 rows, and nothing throttles",
    "no outlier sends integer work back to FP16",
];

fn read(path: impl AsRef<Path>) -> anyhow::Result<String> {
    let name = path.as_ref().display();
    fs::read_to_string(root().join(&path)).with_context(|| format!("cannot read {name}"))
}

fn write(path: impl AsRef<Path>, text: &str) -> anyhow::Result<()> {
    let name = path.as_ref().display();
    // An untouched file causes no rebuild.
    if read(&path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    fs::write(root().join(&path), text).with_context(|| format!("cannot write {name}"))
}

pub fn budget() -> anyhow::Result<Budget> {
    serde_json::from_str(&read(BUDGET)?).with_context(|| format!("{BUDGET} is malformed"))
}

pub fn update(report: &Report) -> anyhow::Result<()> {
    let published = published(report)?;
    write(BUDGET, &format!("{:#}\n", json!(budget::of(report)?)))?;
    published
        .iter()
        .try_for_each(|(path, text)| write(path, text))
}

/// Fails if a published figure is not that of `report`.
pub fn check(report: &Report) -> anyhow::Result<()> {
    for (path, text) in published(report)? {
        let advice = format!(
            "{} is out of date: run `cargo xtask cost --update`",
            path.display()
        );
        marks::compare(&read(path)?, &text).context(advice)?;
    }
    Ok(())
}

/// The Markdown in and under `folder`, from the root. Other folders may hold downloaded models.
fn pages(folder: &Path, found: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    let is_ours = folder.starts_with("docs") || root().join(folder).join("Cargo.toml").exists();
    for entry in fs::read_dir(root().join(folder))? {
        let entry = entry?;
        let (name, path) = (entry.file_name(), folder.join(entry.file_name()));
        if entry.file_type()?.is_dir() && name != "target" && name != ".git" {
            pages(&path, found)?;
        } else if is_ours && path.extension().is_some_and(|ending| ending == "md") {
            found.push(path);
        }
    }
    Ok(())
}

fn page(path: &Path, report: &Report, figures: &BTreeMap<String, f64>) -> anyhow::Result<String> {
    let mut page = read(path)?;
    if path == PAGE {
        for (name, table) in [
            ("figures", tables::figures(report)),
            ("block", tables::kernels(&report.headline().block)),
            ("block-int8", tables::kernels(&report.block_int8)),
            ("fastwan", tables::kernels(&report.fastwan_block_int8)),
            ("clips", tables::clips(report)),
            ("decode", tables::kernels(&report.decode)),
            ("prefill", tables::kernels(&report.prefill)),
            ("rates", tables::rates(report)),
            ("back-tests", tables::back_tests(report)),
        ] {
            page = marks::fill_table(&page, name, &table)?;
        }
    }
    marks::fill_figures(&page, figures)
}

/// The path and the text of each file that may show figures.
fn published(report: &Report) -> anyhow::Result<Vec<(PathBuf, String)>> {
    let clip = report.headline();
    let title = format!(
        "A semantic block at {} tokens on V79, modelled",
        clip.tokens
    );
    let phases = digest::of(
        &report.recordings,
        &report.rates.central,
        &report.rates.worst,
    )?;
    let mut files = vec![
        (CHART.into(), chart::draw(&title, &clip.block)),
        (TIMES.into(), format!("{:#}\n", json!(times(report)))),
        (PHASES.into(), a_phase_a_line(&phases)),
    ];
    let (mut paths, figures) = (Vec::new(), prose::figures(report));
    pages(Path::new(""), &mut paths)?;
    for path in paths {
        let text = page(&path, report, &figures);
        let text = text.with_context(|| format!("cannot fill {}", path.display()))?;
        files.push((path, text));
    }
    Ok(files)
}

fn rounded(seconds: f64) -> f64 {
    (seconds * 1e7).round() / 1e7
}

fn a_phase_a_line(phases: &NpuPhases) -> String {
    let exact = json!(
        phases
            .seconds_at_worst_rates
            .map(|&seconds| rounded(seconds))
    );
    let parts = digest::parts(&phases.phases).map(|(name, digest)| {
        let lines = Vec::from_iter(digest.iter().map(|phase| json!(phase).to_string()));
        format!("\"{name}\":[\n{}\n]", lines.join(",\n"))
    });
    let parts = parts.join(",");
    format!("{{\"seconds_at_worst_rates\":{exact},\n\"phases\":{{{parts}}}}}\n")
}

fn times(report: &Report) -> NpuCosts {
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
    let video = |cases: &Cases<Video<f64>>| cases.map(|one| one.map(|&seconds| rounded(seconds)));
    NpuCosts {
        assumptions: ASSUMPTIONS.map(String::from).into(),
        rates: report.rates,
        video: video(&report.video),
        video_f16: video(&report.video_f16),
        video_int8: video(&report.video_int8),
        clips: clips.collect(),
        fastwan: block(report.headline().tokens, &report.fastwan_block),
        small: block(SMALL_TOKENS, &report.small_block),
    }
}
