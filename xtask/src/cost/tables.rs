//! The report as Markdown tables, which also read well in a terminal.

use super::budget::TARGETS;
use super::phase::THREADS;
use super::published::{CALL_PACKETS, RETRIES, RETRY_BASIS, ROWS};
use super::rates::Cases;
use super::recording::{Cost, Run};
use super::report::Report;

/// Aligns the first column left and the others right.
fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows: Vec<_> = std::iter::once(head.map(String::from))
        .chain(rows)
        .collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].len()).fold(3, usize::max);
    let widths: [usize; N] = std::array::from_fn(widest);
    let rule = |column: usize| "-".repeat(widths[column] - 1) + if column == 0 { "-" } else { ":" };
    rows.insert(1, std::array::from_fn(rule));
    let mut text = String::new();
    for row in rows {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            text += &match column {
                0 => format!("| {cell:<width$} |"),
                _ => format!(" {cell:>width$} |"),
            };
        }
        text.push('\n');
    }
    text
}

pub fn figures(report: &Report) -> String {
    let rows = report.figures.iter().map(|(key, value)| {
        let target = TARGETS.iter().find(|(name, _)| *name == key);
        let target = target.map_or(String::new(), |(_, range)| match *range.start() {
            0.0 => format!("at most {}", range.end()),
            least => format!("at least {least}"),
        });
        [format!("`{key}`"), format!("{value:.3}"), target]
    });
    table(["Figure", "Modelled", "Target"], rows)
}

/// Not aligned, since a basis is a sentence.
pub fn rates(report: &Report) -> String {
    let mut text = "| Rate | Best | Central | Worst | Basis, in that order |\n".to_owned();
    text += "|---|--:|--:|--:|---|\n";
    let rows = ROWS.iter().map(|row| {
        let values = report.rates.map(|rates| (row.of)(rates) / row.unit);
        (row.name, values, row.basis)
    });
    let retries = RETRIES.map(|retries| 100.0 * retries.share);
    for (name, values, basis) in rows.chain([("Score blocks retried, %", retries, RETRY_BASIS)]) {
        let Cases {
            best,
            central,
            worst,
        } = values.map(|value| (value * 1e3).round() / 1e3);
        text += &format!("| {name} | {best} | {central} | {worst} | {basis} |\n");
    }
    text
}

/// A numbered list follows, with the reason for each miss.
pub fn back_tests(report: &Report) -> String {
    let mut text = "| Measurement | Measured | Modelled | Difference | Standing |\n".to_owned();
    text += "|---|--:|--:|--:|---|\n";
    let mut reasons = Vec::new();
    for test in &report.back_tests {
        let (name, measured, modelled) = (test.name, test.measured, test.modelled);
        let digits = if measured < 20.0 { 2 } else { 1 };
        let percent = (100.0 * test.difference()).round() as i64;
        let standing = test.standing;
        let note = test.miss.map_or(String::new(), |reason| {
            if !reasons.contains(&reason) {
                reasons.push(reason);
            }
            format!("; **misses** ({})", reasons.len())
        });
        text += &format!(
            "| {name} | {measured:.digits$} | {modelled:.digits$} | {percent:+}% | {standing}{note} |\n"
        );
    }
    text.push('\n');
    for (number, reason) in (1..).zip(reasons) {
        text += &format!("{number}. {reason}\n");
    }
    text
}

pub fn clips(report: &Report) -> String {
    let rows = report.clips.iter().map(|clip| {
        [
            clip.frames.to_string(),
            clip.tokens.to_string(),
            format!("{:.3}", clip.block.total.seconds.overlapped),
            format!("{:.3}", clip.detail_block.total.seconds.overlapped),
            format!("{:.1}", clip.decode_seconds),
            format!("{:.0}%", 100.0 * clip.share_of_hmx_peak),
            (clip.scratch_bytes >> 20).to_string(),
        ]
    });
    let head = [
        "Frames",
        "Tokens",
        "Semantic s",
        "Detail s",
        "Decode s",
        "Of HMX's peak",
        "Scratch MiB",
    ];
    table(head, rows)
}

pub fn kernels(run: &Run) -> String {
    let row = |name: &str, cost: &Cost| {
        let ms = |seconds: f64| format!("{:.1}", seconds * 1e3);
        [
            name.to_owned(),
            ms(cost.seconds.overlapped),
            ms(cost.seconds.serial),
            ms(cost.seconds.hmx),
            ms(cost.seconds.hvx),
            ms(cost.seconds.memory),
            cost.work.barriers.to_string(),
            cost.bound().to_owned(),
        ]
    };
    let rows = run.kernels.iter().map(|one| row(one.name, &one.cost));
    let head = [
        "Modelled ms",
        "Time",
        "No overlap",
        "HMX",
        "HVX",
        "Memory",
        "Barriers",
        "Bound",
    ];
    table(head, rows.chain([row("all", &run.total)]))
}

pub fn loops(report: &Report) -> String {
    let rates = &report.rates.central;
    let packet = rates.hvx_packet_cycles / rates.core_hertz;
    let rows = report.loops.iter().map(|(name, found)| {
        let (trip, entry) = (found.cost.trip, found.cost.entry.total());
        let per_64 = |slots| format!("{:.2}", slots as f64 * 64.0 / found.values_per_trip as f64);
        let slots = found.block_trips * trip.total() + found.block_entries * (entry + CALL_PACKETS);
        [
            format!("`{name}`"),
            found.values_per_trip.to_string(),
            per_64(trip.packets),
            per_64(trip.stalls),
            entry.to_string(),
            format!("{:.1}", slots as f64 * packet * 1e3 / THREADS as f64),
        ]
    });
    let head = [
        "Hot loop",
        "Values a trip",
        "Packets / 64",
        "Stalls / 64",
        "Entry",
        "Block ms",
    ];
    table(head, rows)
}
