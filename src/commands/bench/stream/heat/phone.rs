//! A simulated phone, whose engines share one power budget.
//!
//! Each engine draws its watts while it works. What the phone cannot shed goes into a store of
//! heat, which drains when the draw is low. While the store is full, a policy slows the engines to
//! the budget. Speeds are constant between events, so the clock jumps from one to the next.

use heterovdiff::host::{
    Engine, Result,
    plan::{EngineRates, Rates},
    stream::{Record, Schedule, Stage, simulate_slowed},
};
use heterovdiff_reference::Rng;

use crate::cli::power::{Draw, IDLE_WATTS};

/// How the engines are slowed to the budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// Both by one factor.
    Alike,
    /// The GPU down to [`FLOOR`], and only then the NPU.
    GpuFirst,
    /// The reverse, as when the NPU's sensor is the hot one.
    NpuFirst,
    /// Both by one factor, with power as its square: a slower clock needs less voltage.
    Voltage,
}

impl Policy {
    pub const ALL: [Self; 4] = [Self::Alike, Self::GpuFirst, Self::NpuFirst, Self::Voltage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Alike => "both alike",
            Self::GpuFirst => "GPU first",
            Self::NpuFirst => "NPU first",
            Self::Voltage => "with voltage",
        }
    }

    /// The speeds at which the GPU and the NPU, which ask for these watts, draw only `allowed`.
    fn speeds(self, [gpu, npu]: [f64; 2], allowed: f64) -> [f64; 2] {
        let share = allowed / (gpu + npu);
        match self {
            _ if share >= 1.0 => [1.0; 2],
            Self::GpuFirst if gpu > 0.0 => {
                let of_gpu = ((allowed - npu) / gpu).max(FLOOR.min(share));
                [of_gpu, ((allowed - of_gpu * gpu) / npu).min(1.0)]
            }
            Self::NpuFirst => {
                let [of_npu, of_gpu] = Self::GpuFirst.speeds([npu, gpu], allowed);
                [of_gpu, of_npu]
            }
            Self::Alike | Self::GpuFirst => [share; 2],
            Self::Voltage => [share.sqrt(); 2],
        }
    }
}

/// An engine's lowest clock, as a share of its highest.
const FLOOR: f64 = 0.2;

#[derive(Clone, Copy, Debug)]
pub struct Phone {
    /// With no throttling.
    pub rates: Rates,
    pub draw: Draw,
    /// What it sheds: more than the idle draw.
    pub watts: f64,
    /// The time at which a cooler is put on or taken off, and what it sheds from then on.
    pub later: Option<(f64, f64)>,
    /// The joules that it takes up before it throttles.
    pub store: f64,
    /// Whether the store starts full, or empty.
    pub is_warm: bool,
    pub policy: Policy,
    /// The standard deviation of a stage's work, as a share of it.
    pub noise: f64,
    pub seed: u64,
}

impl Phone {
    /// `--cut auto`, from what its probe would see with both engines at work.
    pub fn auto(&self, deadline: Option<f64>) -> Schedule {
        let asked = [self.draw.gpu, self.draw.npu];
        let speeds = match self.is_warm {
            true => self.policy.speeds(asked, self.watts - IDLE_WATTS),
            false => [1.0; 2],
        };
        let (mut rates, mut rng) = (self.rates, Rng::new(!self.seed));
        let mut probe = |engine: &mut EngineRates, speed: f64| {
            let decode = engine.decode.as_mut();
            let times = [&mut engine.block, &mut engine.detail_block];
            for time in times.into_iter().chain(decode) {
                *time *= self.jitter(&mut rng) / speed;
            }
        };
        probe(&mut rates.gpu, speeds[0]);
        probe(&mut rates.npu, speeds[1]);
        Schedule::Adaptive { rates, deadline }
    }

    pub fn stream(&self, schedule: Schedule, videos: usize) -> Result<Record> {
        // A stage has the same noise under every schedule.
        let seconds = |engine, video, stage: &Stage| {
            let kind = 2 * engine as u64 + u64::from(*stage == Stage::Decode);
            let mut rng = Rng::new(self.seed << 32 ^ (video as u64) << 3 ^ kind);
            Some(stage.seconds(&self.rates, engine) * self.jitter(&mut rng))
        };
        let mut heat = if self.is_warm { self.store } else { 0.0 };
        let advance = |now, until, running: &mut _| self.advance(&mut heat, now, until, running);
        simulate_slowed(schedule, self.rates.blocks, videos, seconds, advance)
    }

    fn jitter(&self, rng: &mut Rng) -> f64 {
        1.0 + self.noise * f64::from(rng.gaussian())
    }

    /// Runs to the next event: a stage ends, the budget changes, or the store is full.
    fn advance(&self, heat: &mut f64, now: f64, until: f64, running: &mut [(Engine, f64)]) -> f64 {
        let (watts, mut next) = match self.later {
            Some((time, watts)) if time <= now => (watts, f64::INFINITY),
            Some((time, _)) => (self.watts, time),
            None => (self.watts, f64::INFINITY),
        };
        // An `until` that is no stage's end is the scheduler's alarm, which does not slow down.
        if running.iter().all(|&(_, end)| end > until) {
            next = next.min(until);
        }
        let mut asked = [0.0; 2];
        for &(engine, _) in running.iter() {
            asked[usize::from(engine == Engine::Npu)] += self.draw.of(engine);
        }
        let excess = asked[0] + asked[1] + IDLE_WATTS - watts;
        let full_at = now + (self.store - *heat) / excess;
        let mut speeds = [1.0; 2];
        if excess > 0.0 && full_at > now {
            next = next.min(full_at);
        } else if excess > 0.0 {
            speeds = self.policy.speeds(asked, watts - IDLE_WATTS);
        }
        let speed = |engine| speeds[usize::from(engine == Engine::Npu)];
        let ends_at = |(engine, end): (Engine, f64)| now + (end - now) / speed(engine);
        next = running
            .iter()
            .fold(next, |next, &one| next.min(ends_at(one)));
        for one in running {
            one.1 = next + (ends_at(*one) - next) * speed(one.0);
        }
        *heat = (*heat + excess * (next - now)).clamp(0.0, self.store);
        next
    }
}
