//! TAEHV (`taew2_1`), a small decoder that approximates the VAE. Its widths come from its tensors.

use std::path::Path;

use heterovdiff_layout::decoder::{Input, Op, Program, TaehvLayer};

use super::layer::{Axes, Layer, outputs_of};
use super::scale::Statistics;
use super::unusable;
use crate::clip::LATENT_CHANNELS;
use crate::files::Tensors;
use crate::{LatentScale, Result};

const FIRST_WEIGHT: &str = "decoder.1.weight";

pub(super) fn is_meant(tensors: &Tensors) -> bool {
    tensors.contains(FIRST_WEIGHT)
}

/// The scale that the network takes its latent in, and what to tell the user of that.
///
/// LightX2V's `lighttaew2_1` has the same tensors as `taew2_1`, and was trained on the VAE's scale.
/// So the name decides: the file's, or else its folder's.
pub(super) fn scale(tensors: &Tensors) -> Result<(LatentScale, Option<String>)> {
    let label = tensors.label();
    for name in Path::new(label).iter().rev().take(2) {
        let name = name.to_string_lossy().to_lowercase();
        let name = name.replace(['-', '_', ' '], "");
        if name.contains("lighttae") {
            let warning = format!(
                "{label} is lighttaew2_1 by its name, so the latent gets the VAE's mean and \
                 deviation first"
            );
            return Ok((LatentScale::Vae, Some(warning)));
        }
        if name.contains("taew2") || name.contains("taehv") {
            return Ok((LatentScale::Sampler, None));
        }
    }
    // ComfyUI tells them apart by this alone, and so misreads a `taew2_1` that was saved again.
    let values: usize = tensors.shape(FIRST_WEIGHT)?.iter().product();
    let is_wide = tensors.raw(FIRST_WEIGHT)?.len() > 2 * values as u64;
    let warning = format!(
        "{label} is taken for taew2_1, but is not FP16 as that is published; if it is lighttaew2_1, \
         which takes the latent in another scale, put that in its name"
    );
    Ok((LatentScale::Sampler, is_wide.then_some(warning)))
}

pub(super) fn read(
    tensors: &Tensors,
    scale: LatentScale,
    statistics: Statistics,
) -> Result<(Program, Vec<Option<Layer>>)> {
    let full = |name: &str| format!("decoder.{name}");
    let all = TaehvLayer::all(LATENT_CHANNELS, |name| outputs_of(tensors, &full(name)))?;
    let layers = all
        .iter()
        .enumerate()
        .map(|(number, one @ TaehvLayer { conv, .. })| {
            let mut layer = Layer::new(full(&one.name), Axes::Plane, conv);
            let used = conv.frames.parts().saturating_mul(conv.kernel.outputs);
            layer.unused[0] = one.stored_outputs.saturating_sub(used);
            layer.has_bias = one.has_bias;
            layer.stretched = number + 1 == all.len();
            Some(layer)
        });
    let limit = TaehvLayer::INPUT_LIMIT;
    let input = match scale {
        LatentScale::Sampler => Input::SoftClamp { limit },
        LatentScale::Vae => Input::ScaledSoftClamp {
            scale: statistics.deviation.into(),
            bias: statistics.mean.into(),
            limit,
        },
    };
    let ops = all.iter().map(|layer| Op::Conv(layer.conv)).collect();
    let program = Program::new(LATENT_CHANNELS, input, ops, TaehvLayer::SKIPPED_FRAMES);
    Ok((
        program.map_err(unusable(tensors.label()))?,
        layers.collect(),
    ))
}
