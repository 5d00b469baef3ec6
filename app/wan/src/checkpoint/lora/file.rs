//! Finds a LoRA's file in a folder, and its tensors in a state that was saved from training.

use crate::Result;
use crate::checkpoint::nesting::without_wrappers;
use crate::error::excerpt;
use crate::files::{Location, Tensors, WEIGHT_ENDINGS};

/// What PEFT and Diffusers call the file in a folder.
const USUAL_FILES: [&str; 4] = [
    "adapter_model.safetensors",
    "pytorch_lora_weights.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.bin",
];
/// Where a state keeps the LoRA for inference, beside a critic's or an optimiser's tensors. The
/// first is LongLive's.
const STATE_KEYS: [&str; 5] = [
    "generator_lora.",
    "generator_ema.",
    "generator.",
    "state_dict.",
    "lora.",
];

/// `named` itself, or in that folder the usual file, or else the only candidate. PEFT saves an
/// adapter that has a name in a folder of that name.
pub(super) fn find(named: Location) -> Result<Location> {
    if !named.is_folder() {
        return Ok(named);
    } else if let Some(usual) = named.find(&USUAL_FILES) {
        return Ok(usual);
    }
    let candidate = |name: String| match WEIGHT_ENDINGS.iter().any(|end| name.ends_with(end)) {
        true => Some(named.join(&name)),
        false => named.join(&name).find(&USUAL_FILES),
    };
    match &Vec::from_iter(named.list()?.into_iter().filter_map(candidate))[..] {
        [only] => Ok(only.clone()),
        [] => bail!("{named} holds no LoRA, such as {}", USUAL_FILES[0]),
        [first, second, ..] => {
            bail!("{named} holds several LoRAs, such as {first} and {second}: name the one to use")
        }
    }
}

/// The LoRA's own tensors.
pub(super) fn open(file: &Location, warnings: &mut Vec<String>) -> Result<Tensors> {
    let all = without_wrappers(Tensors::parse(&file.open()?)?)?;
    let is_present = |key: &&str| all.names().any(|name| name.starts_with(key));
    let Some(key) = STATE_KEYS.into_iter().find(is_present) else {
        return Ok(all);
    };
    if let Some(other) = all.names().find(|name| !name.starts_with(key)) {
        let other = excerpt(other, 80);
        warnings.push(format!(
            "{file}: using {key}*, and not the rest, such as {other}"
        ));
    }
    all.renamed(|name| name.strip_prefix(key).map(str::to_owned))
}
