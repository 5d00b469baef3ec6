//! What a checkpoint's folder says of how to sample it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choice::{DEFAULT_SHIFT, SHIFTS};
use crate::Sampler;
use crate::error::excerpt;
use crate::files::{Location, Settings};

const INDEX: &str = "model_index.json";
const SCHEDULER: &str = "scheduler/scheduler_config.json";
const UNIPC: &str = "UniPCMultistepScheduler";
const EULER: &str = "FlowMatchEulerDiscreteScheduler";
/// FastVideo keeps a DMD pipeline's noise levels in its code, not in the folder.
const DMD_SIGMAS: [f32; 3] = [1.0, 0.757, 0.522];
/// Self-Forcing's: four even steps, shifted by 5.
const CAUSAL_DMD_SIGMAS: [f32; 4] = [1.0, 15.0 / 16.0, 5.0 / 6.0, 5.0 / 8.0];

/// Part of an artifact's manifest, so its stored fields are part of the format.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Declared {
    /// The noise levels that a DMD model was distilled for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) dmd_sigmas: Option<Vec<f32>>,
    /// The shift for UniPC, unless it is the usual one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) flow_shift: Option<f32>,
    /// The first setting in which its UniPC is not ours.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) unipc_fault: Option<String>,
    /// Its scheduler, unless that is plain Euler.
    #[serde(skip)]
    pub(super) other_scheduler: Option<String>,
    /// The sampler that is that scheduler.
    #[serde(skip)]
    pub(super) follower: Option<Sampler>,
    /// The shift of its Euler scheduler, unless it is the usual one.
    #[serde(skip)]
    pub(super) euler_shift: Option<f32>,
}

impl Declared {
    /// The weights do not depend on these files, so one that cannot be read is only a warning.
    pub(crate) fn read(checkpoint: &Location, warnings: &mut Vec<String>) -> Self {
        let (folder, mut declared) = (pipeline_folder(checkpoint), Self::default());
        let mut read = |name| {
            let settings = folder.find(&[name])?.open();
            let settings = settings.and_then(|file| Settings::read(&file));
            let warn = |error| warnings.push(format!("{error}; its choice of sampler is unknown"));
            settings.map_err(warn).ok()
        };
        let [index, scheduler] = [INDEX, SCHEDULER].map(&mut read);
        let pipeline = index.as_ref().map_or("", class).to_lowercase();
        if pipeline.contains("causal") {
            warnings.push(format!(
                "{folder} is a causal model, which upstream makes a few frames at a time; here \
                 every frame attends to all others, so its videos will differ"
            ));
        }
        if pipeline.contains("causaldmd") {
            declared.dmd_sigmas = Some(CAUSAL_DMD_SIGMAS.to_vec());
        } else if pipeline.contains("dmd") {
            declared.dmd_sigmas = Some(DMD_SIGMAS.to_vec());
        }
        if let Some(scheduler) = scheduler {
            declared.read_scheduler(&scheduler);
        }
        declared
    }

    fn read_scheduler(&mut self, scheduler: &Settings) {
        let name = class(scheduler);
        let shift = scheduler.number(&["flow_shift", "shift"]);
        let shift = shift
            .ok()
            .map(|shift| shift.map_or(DEFAULT_SHIFT, |shift| shift as f32));
        let shift = shift.filter(|shift| SHIFTS.contains(shift));
        let unusual_shift = shift.filter(|&shift| shift != DEFAULT_SHIFT);
        if matches!(name, "" | EULER) {
            self.euler_shift = unusual_shift;
            if scheduler.get("stochastic_sampling") == Some(&json!(true)) {
                self.other_scheduler = Some("stochastic_sampling".into());
                self.follower = Some(Sampler::Renoise);
            }
            return;
        }
        self.other_scheduler = Some(excerpt(name, 60));
        // FastVideo's own class has a prefix.
        if name.ends_with(UNIPC) {
            let fault = other_unipc_setting(scheduler).or(shift.is_none().then_some("flow_shift"));
            self.follower = fault.is_none().then_some(Sampler::UniPc);
            (self.unipc_fault, self.flow_shift) = (fault.map(String::from), unusual_shift);
        }
    }

    /// Whether an artifact has nothing of it to store.
    pub(crate) fn is_plain(&self) -> bool {
        self.dmd_sigmas.is_none() && self.flow_shift.is_none() && self.unipc_fault.is_none()
    }

    /// Whether what an artifact stores is in range.
    pub(crate) fn is_sound(&self) -> bool {
        let sampling = super::Sampling {
            sigmas: self.dmd_sigmas.clone(),
            ..Default::default()
        };
        sampling.validate().is_ok() && self.flow_shift.is_none_or(|shift| SHIFTS.contains(&shift))
    }
}

/// The folder of the whole pipeline, also when only its transformer was named.
fn pipeline_folder(checkpoint: &Location) -> Location {
    let mut inner = [checkpoint.clone(), checkpoint.parent()].into_iter();
    let is_whole = checkpoint.is_folder() && checkpoint.name() != "transformer";
    let transformer = inner.find(|folder| !is_whole && folder.name() == "transformer");
    transformer.map_or_else(|| checkpoint.clone(), |folder| folder.parent())
}

fn class(settings: &Settings) -> &str {
    let name = settings.get("_class_name");
    name.and_then(Value::as_str).unwrap_or_default()
}

/// The first that is not Wan's and changes the result, but for the shift.
fn other_unipc_setting(scheduler: &Settings) -> Option<&'static str> {
    let fixed = [
        ("solver_order", json!(2)),
        ("solver_type", json!("bh2")),
        ("prediction_type", json!("flow_prediction")),
        ("predict_x0", json!(true)),
        ("lower_order_final", json!(true)),
        ("final_sigmas_type", json!("zero")),
        ("disable_corrector", json!([])),
        ("num_train_timesteps", json!(1000)),
        ("thresholding", json!(false)),
        ("use_flow_sigmas", json!(true)),
        ("use_karras_sigmas", json!(false)),
        ("use_exponential_sigmas", json!(false)),
        ("use_beta_sigmas", json!(false)),
        ("use_dynamic_shifting", json!(false)),
        ("shift_terminal", Value::Null),
        ("solver_p", Value::Null),
    ];
    let differs = |(key, value): &(&str, Value)| scheduler.require(key, value, "").is_err();
    fixed.into_iter().find(differs).map(|(key, _)| key)
}
