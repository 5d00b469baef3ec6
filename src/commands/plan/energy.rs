//! `plan --watts`: a stream can spend a video's energy no faster than the phone sheds it.

use heterovdiff::host::plan::{Plan, Rates};
use serde::Serialize;

use crate::cli::costs::Networks;
use crate::cli::power::{Draw, GPU_ENERGY_RATIO, IDLE_WATTS};

#[derive(Serialize)]
pub struct WithinWatts {
    watts: f64,
    #[serde(flatten)]
    plan: Plan,
    /// The engines' energy for a video.
    joules: f64,
    meets_deadline: bool,
    /// What becomes of the plan that ignores the budget.
    balanced: Plan,
    pub assumptions: [String; 2],
}

impl WithinWatts {
    pub fn new(
        watts: f64,
        (networks, rates): (Networks, &Rates),
        balanced: Plan,
        deadline: Option<f64>,
    ) -> Self {
        let draw = Draw::new(networks, rates, GPU_ENERGY_RATIO);
        let joules = |plan: &Plan| plan.gpu_seconds * draw.gpu + plan.npu_seconds * draw.npu;
        let throttled = |mut plan: Plan| {
            let slowness = (joules(&plan) / (watts - IDLE_WATTS) / plan.period).max(1.0);
            plan.gpu_seconds *= slowness;
            plan.npu_seconds *= slowness;
            plan.period *= slowness;
            plan.latency *= slowness;
            plan
        };
        // As without a budget: the shortest period in time, or else the shortest latency.
        let rank = |plan: &Plan| match plan.meets(deadline) {
            true => (false, plan.period),
            false => (true, plan.latency),
        };
        let plan = (Plan::all(rates).map(throttled))
            .reduce(|best, plan| {
                if rank(&plan) < rank(&best) {
                    plan
                } else {
                    best
                }
            })
            .expect("cut 0 always exists");
        Self {
            watts,
            plan,
            joules: joules(&Plan::at(rates, plan.cut, plan.decode_on)),
            meets_deadline: plan.meets(deadline),
            balanced: throttled(balanced),
            assumptions: [
                draw.assumption(),
                "under the budget, the stream outlasts the heat that the phone can store, and throttling saves no energy".into(),
            ],
        }
    }

    pub fn print(&self) {
        let Self { plan, balanced, .. } = self;
        println!("On a phone that sheds {} W, modelled:", self.watts);
        println!("cut      {}, at {:.0} J a video", plan.cut, self.joules);
        print!("period   {:.1} s or more", plan.period);
        match balanced.cut == plan.cut {
            true => println!(),
            false => println!("; at cut {}, {:.1} s", balanced.cut, balanced.period),
        }
        println!("latency  {:.1} s", plan.latency);
        if !self.meets_deadline {
            println!("no cut meets the deadline; this one comes nearest");
        }
    }
}
