//! `bench stream --simulate --watts`: `--cut auto` against every fixed cut, under a power budget.

mod phone;
#[cfg(test)]
mod tests;

use anyhow::Result;
use heterovdiff::host::{
    Engine,
    plan::{Plan, Rates},
    stream::{Schedule, VideoRecord},
};
use serde::Serialize;
use serde_json::json;

use self::phone::{Phone, Policy};
use super::evaluation::period;
use crate::cli::costs::Networks;
use crate::cli::power::{Draw, GPU_ENERGY_RATIO};
use crate::commands::plan::Modelled;

pub const VIDEOS: u16 = 20;
/// Joules: a guess, which a stream on both engines fills in a minute or two.
const STORE: f64 = 1000.0;
const NOISE: f64 = 0.02;

#[derive(Clone, Copy, Debug, Serialize)]
struct Fixed {
    cut: usize,
    period: f64,
}

#[derive(Serialize)]
struct Row {
    start: &'static str,
    throttling: &'static str,
    npu_only: Fixed,
    /// The best cut without a budget.
    balanced: Fixed,
    best_fixed: Fixed,
    auto_period: f64,
    auto_cuts: Vec<usize>,
}

impl Phone {
    /// A cold one, which slows both engines alike.
    fn new(rates: Rates, watts: f64) -> Self {
        Self {
            rates,
            draw: Draw::new(Networks::default(), &rates, GPU_ENERGY_RATIO),
            watts,
            later: None,
            store: STORE,
            is_warm: false,
            policy: Policy::Alike,
            noise: NOISE,
            seed: 0,
        }
    }

    fn fixed(&self, Plan { cut, decode_on, .. }: Plan, videos: usize) -> Result<Fixed> {
        let record = self.stream(Schedule::Pipeline { cut, decode_on }, videos)?;
        let period = period(&record);
        Ok(Fixed { cut, period })
    }

    /// The best of all cuts, and of all places for the decoder.
    fn best_fixed(&self, videos: usize) -> Result<Fixed> {
        let mut best = Fixed {
            cut: 0,
            period: f64::INFINITY,
        };
        for plan in Plan::all(&self.rates) {
            // Throttling only adds to a plan's period, and noise takes little from it.
            if plan.period * (1.0 - 5.0 * self.noise) < best.period {
                let fixed = self.fixed(plan, videos)?;
                best = if fixed.period < best.period {
                    fixed
                } else {
                    best
                };
            }
        }
        Ok(best)
    }
}

impl Row {
    fn new(phone: &Phone, videos: usize) -> Result<Self> {
        let auto = phone.stream(phone.auto(None), videos)?;
        Ok(Self {
            start: if phone.is_warm { "warm" } else { "cold" },
            throttling: phone.policy.name(),
            npu_only: phone.fixed(Plan::at(&phone.rates, 0, Engine::Npu), videos)?,
            balanced: phone.fixed(Plan::best(&phone.rates, None)?, videos)?,
            best_fixed: phone.best_fixed(videos)?,
            auto_period: period(&auto),
            auto_cuts: auto.videos.iter().map(VideoRecord::cut).collect(),
        })
    }
}

pub fn run(watts: f64, videos: usize, as_json: bool) -> Result<()> {
    let modelled = Modelled::new(&[], None, Default::default(), Networks::default())?;
    let mut phone = Phone::new(modelled.rates, watts);
    let mut rows = Vec::new();
    for is_warm in [false, true] {
        for policy in Policy::ALL {
            (phone.is_warm, phone.policy) = (is_warm, policy);
            rows.push(Row::new(&phone, videos)?);
        }
    }
    let assumptions = [
        "the engines' times are those of `heterovdiff plan`".into(),
        phone.draw.assumption(),
        format!("a cold phone stores {STORE} J before it throttles, and a warm one has done so"),
        format!("a stage's work varies by {}%", 100.0 * NOISE),
    ];
    if as_json {
        let json = json!({
            "source": "simulated from modelled rates",
            "workload": modelled.heading(),
            "watts": watts,
            "videos": videos,
            "phones": rows,
            "assumptions": assumptions,
        });
        println!("{json:#}");
        return Ok(());
    }
    println!("Simulated from modelled rates: {}", modelled.heading());
    println!("The mean period of {videos} videos, on a phone that sheds {watts} W\n");
    println!(
        "start  throttling    NPU alone      balanced cut    best fixed cut        --cut auto"
    );
    for row in &rows {
        let cell = |fixed: Fixed| format!("{:>7}:{:>8.1} s", fixed.cut, fixed.period);
        println!(
            "{:<7}{:<13}{:>8.1} s{}{}{:>9.1} s{:>+6.1}%",
            row.start,
            row.throttling,
            row.npu_only.period,
            cell(row.balanced),
            cell(row.best_fixed),
            row.auto_period,
            100.0 * (row.auto_period / row.best_fixed.period - 1.0),
        );
    }
    println!("\nAssumptions:");
    for assumption in assumptions {
        println!("- {assumption}");
    }
    Ok(())
}
