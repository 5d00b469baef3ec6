//! Reads the report of `bench npu --json`, for `heterovdiff plan` and `cargo xtask cost`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use heterovdiff_files::{decode_text, read_regular};
use serde::Deserialize;
use serde_json::Value;

use super::rates::NpuRates;

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 4 << 20;

/// The part of the report that takes the place of the published rates.
#[derive(Deserialize)]
pub struct MeasuredNpu {
    pub device: String,
    pub rates: NpuRates,
    tokens: usize,
    /// That of its block, which is then FastWan's.
    #[serde(default)]
    sparsity: f64,
    /// None on a chip that cannot run attention.
    block: Option<Timed>,
    /// The rates that the probes did not give, for which the published ones stand in.
    #[serde(skip)]
    unmeasured: Vec<String>,
}

#[derive(Deserialize)]
struct Timed {
    seconds: f64,
}

/// Gives the JSON in the file at `path` to `read`, and names the file in any error.
pub fn read_report<T>(path: &Path, read: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
    let parse = || {
        let text = decode_text("it", &read_regular(path, MAX_BYTES)?)?;
        let advice = "it is not JSON; save only the standard output of `bench npu --json`";
        read(&serde_json::from_str(&text).context(advice)?)
    };
    parse().with_context(|| format!("cannot take rates from {}", path.display()))
}

impl MeasuredNpu {
    pub fn new(report: &Value) -> Result<Self> {
        ensure!(
            report["is_hardware"].is_boolean(),
            "it is not a report of `bench npu --json`"
        );
        match &report["version"] {
            Value::Null => bail!("an older `bench npu` wrote it, and measured none; run it again"),
            version => ensure!(
                version == VERSION,
                "its version is {version}, and this build reads version {VERSION}"
            ),
        }
        let rates = report["rates"].as_object().context("it has no `rates`")?;
        let (mut filled, mut unmeasured) = (report.clone(), Vec::new());
        let mut doubt = None;
        for (name, rate) in rates {
            let mut probes = report["probes"].as_array().into_iter().flatten();
            if let Some(probe) = probes.find(|probe| rate.is_null() && probe["name"] == **name) {
                unmeasured.push(format!("`{name}`"));
                doubt = Some(&probe["doubt"]);
                filled["rates"][name] = probe["central"].clone();
            }
            check_rate(name, &filled["rates"][name])?;
        }
        let measured = Self::deserialize(filled)?;
        if let Some(Timed { seconds }) = measured.block {
            ensure!(
                (1e-6..1e6).contains(&seconds),
                "its `block.seconds` is {seconds:?}; it must be from 0.000001 to 1000000"
            );
        }
        ensure!(
            report["is_hardware"] == true,
            "it is an emulator's report, which has no rate; run `bench npu` on a phone"
        );
        if let Some(doubt) = doubt.filter(|_| unmeasured.len() == rates.len()) {
            bail!("its probes gave no rate: {doubt}");
        }
        let later = ["hmx_narrow_step_cycles", "hmx_wide_step_cycles"].into_iter();
        let absent = later.filter(|name| !rates.contains_key(*name));
        unmeasured.extend(absent.map(|name| format!("`{name}`")));
        Ok(Self {
            unmeasured,
            ..measured
        })
    }

    /// The time of the report's own block, if that had `tokens` and this `sparsity`.
    pub fn block_seconds(&self, tokens: usize, sparsity: f64) -> Option<f64> {
        (self.tokens == tokens && self.sparsity == sparsity).then_some(self.block.as_ref()?.seconds)
    }

    /// What times at these rates are, in words that follow "modelled".
    pub fn origin(&self) -> String {
        let device = self.device.replace(char::is_control, " ");
        let measured = format!("for a V79's six threads, at the rates measured on {device}");
        match self.unmeasured.join(", ") {
            names if names.is_empty() => measured,
            names => format!("{measured}; NOT MEASURED, so as published: {names}"),
        }
    }
}

/// The limits are wide: they catch a wrong unit or a failed probe, not a slow phone.
fn check_rate(name: &str, rate: &Value) -> Result<()> {
    let (least, most) = match name {
        "hvx_load_loss" => (0.0, 0.99),
        _ if name.ends_with("_step_cycles") || name == "hvx_packet_cycles" => (0.1, 1e3),
        _ if name.ends_with("_cycles") => (0.0, 1e6),
        _ if name.ends_with("_seconds") => (0.0, 0.01),
        _ if name.ends_with("_hertz") || name.ends_with("_per_second") => (1e7, 1e12),
        _ => return Ok(()),
    };
    ensure!(
        (rate.as_f64()).is_some_and(|rate| (least..=most).contains(&rate)),
        "its `{name}` is {rate}, which no NPU has; it must be from {least} to {most}"
    );
    Ok(())
}
