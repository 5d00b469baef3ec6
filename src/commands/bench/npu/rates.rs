//! The NPU's measured rates, beside the published ones.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use heterovdiff::host::npu::Npu;
use heterovdiff_layout::program::Precision;
use serde::Serialize;

use super::NpuRates;
use super::derive::{self, Reading};
use crate::cli::rates::Cases;

#[derive(Serialize)]
pub struct Rates {
    /// The fields of [`NpuRates`]. One that makes no sense is null.
    rates: BTreeMap<&'static str, Option<f64>>,
    probes: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    measured: f64,
    #[serde(flatten)]
    directions: Option<Directions>,
    #[serde(flatten)]
    published: Cases<f64>,
    /// Why the rate is null.
    doubt: Option<&'static str>,
    /// Why it is not what was measured.
    note: Option<&'static str>,
}

#[derive(Serialize)]
struct Directions {
    reads: f64,
    writes: f64,
}

impl Rates {
    /// With a reason for `distrust`, the probes run at their least sizes and give no rate.
    pub fn measure(
        npu: &Npu,
        published: &Cases<NpuRates>,
        distrust: Option<&'static str>,
    ) -> Result<Self> {
        let integers = npu.precision() != Precision::F16;
        let trials = derive::trials(npu.threads(), distrust.is_some(), integers);
        let mut readings = derive::readings(&trials, &npu.0.measure(&trials)?, &published.central);
        if let Some(why) = distrust {
            readings.iter_mut().for_each(|one| one.rate = Err(why));
        }
        let row = |one: &Reading| Row {
            name: one.name,
            measured: one.measured,
            directions: (one.directions).map(|[reads, writes]| Directions { reads, writes }),
            published: published.map(one.of),
            doubt: one.rate.err(),
            note: one.note.filter(|_| one.rate.is_ok()),
        };
        let rates = readings.iter().map(|one| (one.name, one.rate.ok()));
        Ok(Self {
            rates: rates.collect(),
            probes: readings.iter().map(row).collect(),
        })
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |[name, measured, central, range, remark]: [&str; 5]| {
            let line = format!("{name:<30}{measured:>10}{central:>11}{range:>21}  {remark}");
            writeln!(f, "{}", line.trim_end())
        };
        line(["rate", "measured", "published", "best to worst", ""])?;
        for row in &self.probes {
            let published = row.published.map(|&rate| short(rate));
            let range = format!("{} to {}", published.best, published.worst);
            let remark = match (row.doubt, &row.directions) {
                (Some(why), _) => format!("unusable: {why}"),
                (_, Some(both)) => format!("in {}, out {}", short(both.reads), short(both.writes)),
                _ => row.note.unwrap_or_default().into(),
            };
            line([
                row.name,
                &short(row.measured),
                &published.central,
                &range,
                &remark,
            ])?;
        }
        Ok(())
    }
}

/// With a prefix of the SI, where that saves zeros.
fn short(value: f64) -> String {
    let (unit, prefix) = match value.abs() {
        size if !size.is_finite() => return "-".into(),
        1e8.. => (1e9, "G"),
        1e5.. => (1e6, "M"),
        0.0 | 1e-3.. => (1.0, ""),
        _ => (1e-6, "µ"),
    };
    format!("{:.2}{prefix}", value / unit)
}
