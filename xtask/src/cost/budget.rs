//! The targets, and the checked-in counts that may not grow.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::report::Report;

pub const TARGETS: [(&str, RangeInclusive<f64>); 13] = [
    ("softmax_packets_per_64", 0.0..=9.0),
    ("exp2_packets_per_64", 0.0..=7.0),
    ("cast_packets_per_64", 0.0..=3.0),
    ("dequant_packets_per_64", 0.0..=3.0),
    ("block_seconds", 0.0..=0.34),
    ("block_seconds_int8", 0.0..=0.28),
    ("block_seconds_worst", 0.0..=0.65),
    ("block_seconds_serial", 0.0..=1.0),
    ("decode_seconds", 0.0..=11.0),
    ("fastwan_block_seconds", 0.0..=0.20),
    ("fastwan_video_seconds", 0.0..=20.0),
    ("least_share_of_hmx_peak", 0.4..=1.0),
    ("prefill_share_of_peak", 0.6..=1.0),
];

/// A count this far below its budget means that the published figures are out of date.
const STALE: f64 = 0.9;

pub type Budget = BTreeMap<String, u64>;

/// Today's counts.
pub fn of(report: &Report) -> anyhow::Result<Budget> {
    let mut budget = Budget::new();
    for (name, found) in &report.loops {
        budget.insert(format!("trip of {name}"), found.cost.trip.total());
    }
    let clip = report.headline();
    for (name, run) in [
        ("block", &clip.block),
        ("detail block", &clip.detail_block),
        ("int8 block", &report.block_int8),
        ("FastWan block", &report.fastwan_block_int8),
        ("decode", &report.decode),
        ("TAEHV", &report.taehv),
        ("prefill", &report.prefill),
        ("token", &report.token),
    ] {
        let work: Budget = serde_json::from_value(serde_json::to_value(run.total.work)?)?;
        for (key, count) in work {
            budget.insert(format!("{name} {key}"), count);
        }
        let microseconds = (run.total.seconds.overlapped * 1e6) as u64;
        budget.insert(format!("{name} microseconds"), microseconds);
    }
    Ok(budget)
}

pub fn missed_targets(report: &Report) -> impl Iterator<Item = String> {
    TARGETS.iter().filter_map(|(key, range)| {
        let value = report.figures[*key];
        (!range.contains(&value)).then(|| format!("{key} is {value:.3}, outside {range:?}"))
    })
}

pub fn breaches(budget: &Budget, counts: &Budget) -> Vec<String> {
    let breach = |(key, &count): (&String, &u64)| match budget.get(key) {
        None => Some(format!("{key} has no budget")),
        Some(&allowed) if count > allowed => Some(format!("{key} grew from {allowed} to {count}")),
        Some(&allowed) if (count as f64) < STALE * allowed as f64 => Some(format!(
            "{key} fell from {allowed} to {count}, so the docs are out of date"
        )),
        Some(_) => None,
    };
    counts.iter().filter_map(breach).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_may_fall_a_little_and_never_grow() {
        let one = |key: &str, count| Budget::from([(key.into(), count)]);
        let breaches = |key, count| breaches(&one("steps", 100), &one(key, count)).concat();
        assert_eq!(breaches("steps", 100), "");
        assert_eq!(breaches("steps", 95), "");
        assert_eq!(breaches("steps", 101), "steps grew from 100 to 101");
        assert!(breaches("steps", 50).contains("out of date"));
        assert_eq!(breaches("stores", 1), "stores has no budget");
    }
}
