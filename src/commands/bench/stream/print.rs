//! An evaluation as tables.

use super::evaluation::{ClipResults, Evaluation};

pub fn tables(evaluation: &Evaluation) {
    println!("{}", evaluation.source);
    evaluation.clips.iter().for_each(throughput);
    sweep(evaluation);
    ablation(evaluation);
}

/// Three digits or more, since times run from milliseconds to an hour.
fn seconds(time: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .filter(|&&limit| time < limit)
        .count()
        + 1;
    format!("{time:.decimals$} s")
}

fn throughput(clip: &ClipResults) {
    let slo = seconds(clip.slo);
    println!("\n{} frames, SLO {slo}", clip.frames);
    println!("                    period    gain  worst latency  videos/h in SLO  weights");
    for row in &clip.configurations {
        println!(
            "{:<14}{:>12}{:>7.2}x{:>15}{:>17.1}  {} x {:.1} MiB",
            row.name,
            seconds(row.period),
            row.gain,
            seconds(row.worst_latency),
            row.videos_per_hour_within_slo,
            row.weight_copies,
            (row.weight_bytes / row.weight_copies) as f64 / f64::from(1 << 20),
        );
    }
    for (rates, period) in [
        ("the co-run rates", clip.predicted_period),
        ("the stream's own rates", clip.period_at_own_rates),
    ] {
        let over = 100.0 * (clip.pipeline().period / period - 1.0);
        println!(
            "cut {}: Equation 4 gives {} at {rates}, and the period is {over:+.1}% from that",
            clip.cut,
            seconds(period)
        );
    }
}

fn sweep(evaluation: &Evaluation) {
    let clip = &evaluation.clips[0];
    println!(
        "\nVideos an hour within a multiple of the NPU-only latency, {} frames",
        clip.frames
    );
    let factors = evaluation
        .deadline_factors
        .map(|factor| format!("{factor:>9}x"));
    println!("{:14}{}", "", factors.concat());
    for row in &clip.configurations {
        println!(
            "{:<14}{}",
            row.name,
            row.sweep.map(|rate| format!("{rate:>10.1}")).concat()
        );
    }
}

fn ablation(evaluation: &Evaluation) {
    let Some(best) = evaluation.ablation.last() else {
        return;
    };
    println!("\nWhere to cut, {} frames", evaluation.longest().frames);
    println!("selected by         cut         GPU         NPU        idle      period");
    for row in &evaluation.ablation {
        let times = [
            row.gpu_seconds,
            row.npu_seconds,
            row.idle_seconds,
            row.period,
        ];
        let times = times.map(|time| format!("{:>12}", seconds(time))).concat();
        let over = 100.0 * (row.period / best.period - 1.0);
        println!("{:<18}{:>5}{times}  {over:+.1}%", row.selected_by, row.cut);
    }
}
