//! Latents as other tools save them: which tensor it is, and in which scale.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::{clip_of, read_from};
use crate::error::excerpt;
use crate::files::Tensors;
use crate::{Clip, Result};

const OWN_TENSOR: &str = "latent";
const COMFY_TENSOR: &str = "latent_tensor";
const COMFY_MARKER: &str = "latent_format_version_0";

/// Whether a latent has the VAE's mean and deviation yet.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LatentScale {
    /// Not yet: ours, and that of Diffusers, Wan's own code, musubi-tuner and WanVideoWrapper.
    Sampler,
    /// Already: that of ComfyUI's own nodes.
    Vae,
}

/// A latent to decode.
#[doc(hidden)]
#[non_exhaustive]
pub struct SavedLatent {
    pub clip: Clip,
    pub values: Vec<f32>,
    pub scale: LatentScale,
    /// Whether it is the tensor that `generate` saves, in the scale that it saves.
    pub is_own: bool,
    /// How the scale was told, if the file leaves room for doubt.
    pub warning: Option<String>,
}

impl SavedLatent {
    /// Finds out whichever of `name` and `scale` is not given.
    pub fn read(path: &Path, name: Option<&str>, scale: Option<LatentScale>) -> Result<Self> {
        let tensors = Tensors::open(path)?;
        let is_named = name.is_some();
        let name = name.map_or_else(|| find_latent(&tensors), Ok)?;
        let (clip, values) = read_from(&tensors, name)?;
        let (scale, warning) = match scale {
            None if name == COMFY_TENSOR && tensors.contains(COMFY_MARKER) => {
                let (scale, finding) = comfy_scale(&tensors)?;
                (scale, Some(format!("{} {finding}", tensors.label())))
            }
            None if name != OWN_TENSOR && !is_named => {
                let (label, name) = (tensors.label(), excerpt(name, 80));
                let warning = format!(
                    "{label}: {name} is taken for a latent as the sampler leaves it; if it has the \
                     VAE's mean and deviation already, as in ComfyUI, give --latent-scale vae"
                );
                (LatentScale::Sampler, Some(warning))
            }
            _ => (scale.unwrap_or(LatentScale::Sampler), None),
        };
        Ok(Self {
            clip,
            values,
            scale,
            is_own: name == OWN_TENSOR && scale == LatentScale::Sampler,
            warning,
        })
    }
}

fn find_latent(tensors: &Tensors) -> Result<&str> {
    let mut usual = [OWN_TENSOR, COMFY_TENSOR].into_iter();
    if let Some(name) = usual.find(|name| tensors.contains(name)) {
        return Ok(name);
    }
    let fits = |name: &&str| tensors.shape(name).and_then(clip_of).is_ok();
    let label = tensors.label();
    match Vec::from_iter(tensors.names().filter(fits))[..] {
        [name] => Ok(name),
        [] => bail!(
            "{label} has no tensor {OWN_TENSOR}, nor any of shape [1, 16, frames, rows, columns]"
        ),
        [first, second, ..] => bail!(
            "{label} has no tensor {OWN_TENSOR}, but several that could be one, such as {} and {}: \
             name it with --tensor",
            excerpt(first, 80),
            excerpt(second, 80)
        ),
    }
}

/// A node of the workflow that ComfyUI stores in the file, under the key `prompt`.
#[derive(Deserialize)]
struct Node {
    class_type: String,
    inputs: HashMap<String, Value>,
}

/// ComfyUI saves what it is given, and kijai's WanVideoWrapper gives it the sampler's scale. Only the
/// workflow shows which nodes made a latent.
fn comfy_scale(tensors: &Tensors) -> Result<(LatentScale, &'static str)> {
    // Python writes NaN, which is not JSON.
    let workflow = tensors.note("prompt").unwrap_or_default();
    let workflow = serde_json::from_str(&workflow.replace("NaN", "null"));
    let nodes: HashMap<String, Node> = workflow.unwrap_or_default();
    let savers = nodes
        .values()
        .filter(|node| node.class_type == "SaveLatent");
    let scales = BTreeSet::from_iter(savers.map(|saver| scale_at(saver, &nodes)));
    match Vec::from_iter(scales)[..] {
        [] | [LatentScale::Vae] => Ok((
            LatentScale::Vae,
            "is ComfyUI's, so it is taken to have the VAE's mean and deviation already; if \
             WanVideoWrapper made it, give --latent-scale sampler",
        )),
        [LatentScale::Sampler] => Ok((
            LatentScale::Sampler,
            "is from WanVideoWrapper, so it gets the VAE's mean and deviation, unlike ComfyUI's \
             own latents; --latent-scale vae says otherwise",
        )),
        _ => bail!(
            "{}: its workflow saves latents in both scales; give --latent-scale sampler if \
             WanVideoWrapper made this one, or else --latent-scale vae",
            tensors.label()
        ),
    }
}

/// Follows a latent back from `node`, through those that only pass it on.
fn scale_at(node: &Node, nodes: &HashMap<String, Node>) -> LatentScale {
    /// A damaged workflow may have a loop.
    const MAX_HOPS: usize = 32;
    let source = |node: &&Node| nodes.get(node.inputs.get("samples")?[0].as_str()?);
    let mut sources = std::iter::successors(Some(node), source).take(MAX_HOPS);
    match sources.find(|node| node.class_type.starts_with("WanVideo")) {
        Some(node)
            if node
                .inputs
                .get("direction")
                .is_none_or(|to| to != "wrapper_to_comfy") =>
        {
            LatentScale::Sampler
        }
        _ => LatentScale::Vae,
    }
}
