//! What a checkpoint's folder says of how to sample it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choice::{DEFAULT_SHIFT, SHIFTS};
use crate::Result;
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
    /// The class of its scheduler, unless that is Euler's.
    #[serde(skip)]
    pub(super) other_scheduler: Option<String>,
    /// Why our UniPC is not the one that it describes.
    #[serde(skip)]
    pub(super) unipc_fault: Option<String>,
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
        let Some(scheduler) = scheduler else {
            return declared;
        };
        let name = class(&scheduler);
        declared.other_scheduler = (!matches!(name, "" | EULER)).then(|| excerpt(name, 60));
        if declared.asks_for_unipc() {
            match unipc_shift(&scheduler) {
                Ok(shift) => declared.flow_shift = shift.filter(|&shift| shift != DEFAULT_SHIFT),
                Err(fault) => declared.unipc_fault = Some(fault.to_string()),
            }
        }
        declared
    }

    /// FastVideo's own class has a prefix.
    pub(super) fn asks_for_unipc(&self) -> bool {
        (self.other_scheduler.as_ref()).is_some_and(|name| name.ends_with(UNIPC))
    }

    /// Whether an artifact has nothing of it to store.
    pub(crate) fn is_plain(&self) -> bool {
        self.dmd_sigmas.is_none() && self.flow_shift.is_none()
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

/// Refuses any setting that changes the result, but for the shift.
fn unipc_shift(scheduler: &Settings) -> Result<Option<f32>> {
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
    for (key, value) in &fixed {
        scheduler.require(key, value, "--sampler unipc has only Wan's own settings")?;
    }
    let shift = scheduler.number(&["flow_shift", "shift"])?;
    match shift.map(|shift| shift as f32) {
        Some(shift) if !SHIFTS.contains(&shift) => {
            bail!("{}: flow_shift {shift} is out of range", scheduler.label)
        }
        shift => Ok(shift),
    }
}
