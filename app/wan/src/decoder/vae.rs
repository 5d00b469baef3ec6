//! Wan2.1's VAE, under Diffusers names. Its sizes come from its tensors.

use heterovdiff_layout::decoder::{Input, Op, Program, ResidualPart, VaeLayer, VaeShape};

use super::layer::{Axes, Layer, outputs_of};
use super::scale::Statistics;
use super::unusable;
use crate::checkpoint::count_layers;
use crate::clip::LATENT_CHANNELS;
use crate::files::Tensors;
use crate::{Error, Result};

const ATTENTION: &str = "decoder.mid_block.attentions.0";

pub(super) fn read(
    tensors: &Tensors,
    statistics: Statistics,
) -> Result<(Program, Vec<Option<Layer>>)> {
    let label = tensors.label();
    if !tensors.contains("post_quant_conv.weight") {
        bail!("{label} holds neither Wan2.1's VAE nor TAEHV");
    }
    let shape = shape(tensors)?;
    if shape.channels != LATENT_CHANNELS {
        return Err(Error::unsupported(format!(
            "{label} decodes {} latent channels, but Wan2.1 has {LATENT_CHANNELS}",
            shape.channels
        )));
    }
    let input = input(tensors, statistics)?;
    let (program, roles) = shape.program(input).map_err(unusable(label))?;
    let layers = program.ops().iter().zip(roles);
    let layers = layers.map(|(op, role)| layer(op, role)).collect();
    Ok((program, layers))
}

fn shape(tensors: &Tensors) -> Result<VaeShape> {
    let stages = count_layers(tensors, "decoder.up_blocks.").max(1);
    let first_layer = |stage| format!("decoder.up_blocks.{stage}.resnets.0.conv1");
    let width = |stage| outputs_of(tensors, &first_layer(stage));
    let doubles = |stage| tensors.contains(&format!("{}.time_conv.weight", upsampler(stage)));
    Ok(VaeShape {
        channels: outputs_of(tensors, "post_quant_conv")?,
        widths: (0..stages).map(width).collect::<Result<_>>()?,
        blocks: count_layers(tensors, "decoder.up_blocks.0.resnets."),
        doubles_time: (0..stages - 1).map(doubles).collect(),
    })
}

fn upsampler(stage: usize) -> String {
    format!("decoder.up_blocks.{stage}.upsamplers.0")
}

/// `post_quant_conv` of `latent * deviation + mean`, as one affine map.
fn input(tensors: &Tensors, Statistics { mean, deviation }: Statistics) -> Result<Input> {
    const N: usize = LATENT_CHANNELS;
    let mut matrix = tensors.read("post_quant_conv.weight", &[N, N, 1, 1, 1])?;
    let mut bias = tensors.read("post_quant_conv.bias", &[N])?;
    for (row, bias) in matrix.chunks_mut(N).zip(&mut bias) {
        for (channel, weight) in row.iter_mut().enumerate() {
            *bias += *weight * mean[channel];
            *weight *= deviation[channel];
        }
    }
    Ok(Input::Affine { matrix, bias })
}

fn layer(op: &Op, role: VaeLayer) -> Option<Layer> {
    let Op::Conv(conv) = op else { return None };
    let named = |unit: &str, axes, name: &str, norm: Option<&str>| {
        let mut layer = Layer::new(format!("{unit}.{name}"), axes, conv);
        layer.norm = norm.map(|norm| format!("{unit}.{norm}"));
        layer
    };
    let residual = |unit: String, part| match part {
        ResidualPart::First => named(&unit, Axes::Volume, "conv1", Some("norm1")),
        ResidualPart::Second => named(&unit, Axes::Volume, "conv2", Some("norm2")),
        ResidualPart::Shortcut => named(&unit, Axes::Volume, "conv_shortcut", None),
    };
    Some(match role {
        VaeLayer::Attention => return None,
        VaeLayer::In => named("decoder", Axes::Volume, "conv_in", None),
        VaeLayer::Out => named("decoder", Axes::Volume, "conv_out", Some("norm_out")),
        VaeLayer::Middle(at, part) => residual(format!("decoder.mid_block.resnets.{at}"), part),
        VaeLayer::Residual(stage, at, part) => {
            residual(format!("decoder.up_blocks.{stage}.resnets.{at}"), part)
        }
        VaeLayer::Qkv(third) => {
            let mut layer = named(ATTENTION, Axes::Plane, "to_qkv", Some("norm"));
            layer.unused = [third, 2 - third].map(|thirds| thirds * conv.kernel.outputs);
            layer
        }
        VaeLayer::Projection => named(ATTENTION, Axes::Plane, "proj", None),
        VaeLayer::TimeUp(stage) => named(&upsampler(stage), Axes::Volume, "time_conv", None),
        VaeLayer::SpaceUp(stage) => named(&upsampler(stage), Axes::Plane, "resample.1", None),
    })
}
