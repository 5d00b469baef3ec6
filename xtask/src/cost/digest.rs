//! Chooses a few phases that stand for a whole recording, so that `heterovdiff plan` can price it.

use anyhow::ensure;

use super::phase::{Chip, Phase};
use super::rates::NpuRates;
use super::recording::Recording;
use super::times::{Digest, NpuPhases, Video};

const PHASES: usize = 28;
/// How far a digest's time may be from its recording's.
const TOLERANCE: f64 = 0.02;

/// With their names in JSON.
pub fn parts<T>(video: &Video<T>) -> [(&'static str, &T); 5] {
    [
        ("block", &video.block),
        ("detail_block", &video.detail_block),
        ("decode", &video.decode),
        ("fastwan_block", &video.fastwan_block),
        ("taehv", &video.taehv),
    ]
}

/// `rates` with each of them in turn multiplied by each of `factors`.
fn varied(rates: &NpuRates, factors: [f64; 2]) -> anyhow::Result<Vec<Chip>> {
    let rates = serde_json::to_value(rates)?;
    let mut chips = Vec::new();
    for (name, rate) in rates.as_object().into_iter().flatten() {
        for factor in factors {
            let most = if name == "hvx_load_loss" {
                0.8
            } else {
                f64::MAX
            };
            let mut rates = rates.clone();
            rates[name] = rate.as_f64().map(|rate| most.min(rate * factor)).into();
            chips.push(Chip::new(serde_json::from_value(rates)?));
        }
    }
    Ok(chips)
}

struct Candidate<'a> {
    phase: &'a Phase,
    seconds: f64,
    /// Of all its repeats.
    total: f64,
    /// How its time changes with each rate.
    response: Vec<f64>,
    /// The chosen phase that responds most like it, and how unlike it that is.
    nearest: (usize, f64),
}

/// Phases that respond alike to every rate can stand for one another, whatever their lengths. Each
/// round chooses the phase whose time is worst represented so far.
fn digest(recording: &Recording, central: &Chip, others: &[Chip]) -> Digest {
    let candidates = recording.phases().map(|(phase, repeats)| {
        let seconds = central.price(phase).overlapped;
        let response = others
            .iter()
            .map(|chip| chip.price(phase).overlapped / seconds);
        Candidate {
            phase,
            seconds,
            total: repeats as f64 * seconds,
            response: response.collect(),
            nearest: (0, 1e9),
        }
    });
    let mut candidates: Vec<_> = candidates.collect();
    let mut chosen = Vec::new();
    for index in 0..PHASES.min(candidates.len()) {
        let error = |one: &&Candidate| one.total * one.nearest.1;
        let worst = candidates
            .iter()
            .max_by(|a, b| error(a).total_cmp(&error(b)));
        let worst = worst.expect("there are more than `index`");
        chosen.push((0.0, worst.phase, worst.seconds));
        let response = worst.response.clone();
        for one in &mut candidates {
            let differences = response
                .iter()
                .zip(&one.response)
                .map(|(a, b)| (a - b).abs());
            let distance = differences.sum();
            if distance < one.nearest.1 {
                one.nearest = (index, distance);
            }
        }
    }
    for one in &candidates {
        chosen[one.nearest.0].0 += one.total;
    }
    let repeats = |total: f64, seconds: f64| (100.0 * total / seconds).round() / 100.0;
    let chosen = chosen.into_iter();
    (chosen.map(|(total, phase, seconds)| (repeats(total, seconds), phase.clone()))).collect()
}

/// Fails if a digest strays from its recording, at rates that did not choose it.
pub fn of(
    video: &Video<Recording>,
    central: &NpuRates,
    worst: &NpuRates,
) -> anyhow::Result<NpuPhases> {
    let (others, worst) = (varied(central, [0.25, 4.0])?, Chip::new(*worst));
    let digests = NpuPhases {
        phases: video.map(|part| digest(part, &Chip::new(*central), &others)),
        seconds_at_worst_rates: video.map(|part| part.seconds(&worst)),
    };
    for chip in varied(central, [0.5, 2.0])?.iter().chain([&worst]) {
        let (near, exact) = (digests.seconds(chip), video.map(|part| part.seconds(chip)));
        for ((name, near), (_, exact)) in parts(&near).into_iter().zip(parts(&exact)) {
            ensure!(
                (near / exact - 1.0).abs() <= TOLERANCE,
                "{PHASES} phases of `{name}` give {near:.3} s for {exact:.3} s at {:?}; choose more",
                chip.rates
            );
        }
    }
    Ok(digests)
}
