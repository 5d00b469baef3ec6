//! Joins each FP8 or INT8 weight with the scale that is stored beside it.
//!
//! ComfyUI's older files and kijai's call it `scale_weight`. ComfyUI's newer ones and lightx2v's
//! call it `weight_scale`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Tensor;
use crate::error::excerpt;
use crate::{Error, Result};

/// A marker, and the scales with which a GPU rounds a layer's input to FP8. Ours stays FP32.
const UNUSED: [&str; 3] = ["scaled_fp8", "scale_input", "input_scale"];
/// The formats of ComfyUI in which a weight is its stored value times its scale.
const FORMATS: [&str; 3] = ["float8_e4m3fn", "float8_e5m2", "int8_tensorwise"];
/// Settings of a layer that choose how it is computed, and do not change its weights.
const HINTS: [&str; 2] = ["full_precision_matrix_mult", "orig_dtype"];
const WAY_OUT: &str = "use the F32, F16 or BF16 file, or FP8 with a scale for each tensor or row";

/// Moves the scales into their weights, and refuses any that cannot be applied. `declared` is the
/// list of quantised layers that ComfyUI may keep in the metadata.
pub(super) fn attach(
    label: &str,
    tensors: &mut BTreeMap<String, Tensor>,
    declared: Option<&str>,
) -> Result<()> {
    if let Some(declared) = declared {
        let declared = parse(label, declared.as_bytes())?;
        for (layer, settings) in declared["layers"].as_object().into_iter().flatten() {
            check_format(label, layer, settings)?;
        }
    }
    for name in Vec::from_iter(tensors.keys().cloned()) {
        let (layer, last) = split(&name);
        match last {
            "scale_weight" | "weight_scale" => {
                let scale = tensors.remove(&name).expect("it is one of the keys");
                // ComfyUI applies its older scale to any weight, but the newer only to a quantised one.
                let weight = tensors.get_mut(&format!("{layer}weight"));
                let weight = weight.filter(|weight| last == "scale_weight" || !weight.is_wide());
                if !weight.is_some_and(|weight| weight.take_scale(scale)) {
                    return Err(unapplied(label, &name));
                }
            }
            "comfy_quant" => {
                let settings = tensors.remove(&name).expect("it is one of the keys");
                let settings = parse(label, &settings.raw().to_vec_within(4096)?)?;
                check_format(label, layer.trim_end_matches('.'), &settings)?;
            }
            _ if UNUSED.contains(&last) => drop(tensors.remove(&name)),
            _ => {}
        }
    }
    match tensors.keys().find(|name| is_other_scale(tensors, name)) {
        Some(name) => Err(unapplied(label, name)),
        None => Ok(()),
    }
}

/// Splits after the last dot.
fn split(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').map_or(0, |dot| dot + 1))
}

/// Whether `name` is a scale or a zero point of another scheme, such as `weight_scale_inv`.
fn is_other_scale(tensors: &BTreeMap<String, Tensor>, name: &str) -> bool {
    let (layer, last) = split(name);
    let Some(word) = last.find("scale").or_else(|| last.find("zero")) else {
        return false;
    };
    let owners = [
        &format!("{layer}weight"),
        name[..layer.len() + word].trim_end_matches(['_', '.']),
    ];
    let is_quantised = |owner: &&str| tensors.get(*owner).is_some_and(|owner| !owner.is_wide());
    last.starts_with("weight_") || owners.iter().any(is_quantised)
}

fn unapplied(label: &str, name: &str) -> Error {
    let name = excerpt(name, 120);
    Error::unsupported(format!(
        "{label}: {name} is a scale that cannot be applied, as it is not the only one of a \
         quantised weight or of its rows; {WAY_OUT}"
    ))
}

fn parse(label: &str, json: &[u8]) -> Result<Value> {
    let damaged = |why| Error::damaged(label, format!("its quantisation is not JSON: {why}"));
    serde_json::from_slice(json).map_err(damaged)
}

/// A setting that is not known may mean that the weights are rotated or packed.
fn check_format(label: &str, layer: &str, settings: &Value) -> Result<()> {
    let format = settings.get("format").unwrap_or(settings).as_str();
    let is_harmless = |(key, value): (&String, &Value)| {
        key == "format" || HINTS.contains(&&**key) || value.is_null() || *value == false
    };
    if format.is_some_and(|format| FORMATS.contains(&format))
        && settings.as_object().into_iter().flatten().all(is_harmless)
    {
        return Ok(());
    }
    let (layer, settings) = (excerpt(layer, 80), excerpt(settings, 120));
    Err(Error::unsupported(format!(
        "{label}: {layer} is quantised as {settings}, which is not read; {WAY_OUT}"
    )))
}
