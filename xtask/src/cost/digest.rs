//! Chooses a few phases that stand for a whole recording, so that `heterovdiff plan` can price it.

use std::iter::zip;

use anyhow::ensure;

use super::phase::{Chip, Phase};
use super::rates::NpuRates;
use super::recording::Recording;
use super::times::{Digest, NpuPhases, Video};

const PHASES: usize = 40;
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
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    zip(a, b).map(|(a, b)| (a - b).abs()).sum()
}

/// Which of `chosen` responds most like `one`, and how unlike it that is.
fn nearest(chosen: &[&Candidate], one: &Candidate) -> (usize, f64) {
    let distances = chosen
        .iter()
        .map(|other| distance(&other.response, &one.response));
    let nearest = distances.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
    nearest.unwrap_or((0, 1.0))
}

/// The member whose response is nearest to their mean, weighted by their times.
fn most_typical<'c, 'p>(members: &[&'c Candidate<'p>]) -> Option<&'c Candidate<'p>> {
    let total: f64 = members.iter().map(|one| one.total).sum();
    let mut mean = vec![0.0; members.first()?.response.len()];
    for one in members {
        zip(&mut mean, &one.response).for_each(|(mean, own)| *mean += own * one.total / total);
    }
    let off = |one: &Candidate| distance(&one.response, &mean);
    members
        .iter()
        .copied()
        .min_by(|a, b| off(a).total_cmp(&off(b)))
}

/// Phases that respond alike to every rate can stand for one another, whatever their lengths. Each
/// round chooses the phase whose time is worst represented so far. That is an extreme one, so in
/// the end the most typical of those that it stands for takes its place.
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
        }
    });
    let candidates: Vec<_> = candidates.collect();
    let mut chosen = Vec::new();
    for _ in 0..PHASES {
        let errors = candidates
            .iter()
            .map(|one| (one, one.total * nearest(&chosen, one).1));
        let worst = errors.max_by(|a, b| a.1.total_cmp(&b.1));
        chosen.extend(worst.map(|(one, _)| one));
    }
    let mut clusters = vec![Vec::new(); chosen.len()];
    for one in &candidates {
        clusters[nearest(&chosen, one).0].push(one);
    }
    let digest = clusters.iter().filter_map(|members| {
        let (typical, total) = (most_typical(members)?, members.iter().map(|one| one.total));
        let repeats = (100.0 * total.sum::<f64>() / typical.seconds).round() / 100.0;
        Some((repeats, typical.phase.clone()))
    });
    digest.collect()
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
