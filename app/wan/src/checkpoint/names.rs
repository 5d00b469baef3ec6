//! The original release's, ComfyUI's and llama.cpp's tensor names, translated to those of Diffusers.

use super::nesting::{Network, find_network};
use super::{axes, count_layers};
use crate::Result;
use crate::files::{EMBEDDED_TOKENIZER, Tensors};

/// ComfyUI's prefixes, in files that may bundle several networks.
const BUNDLED_DENOISER: [&str; 2] = ["model.diffusion_model.", "diffusion_model."];
pub(super) const BUNDLED_VAE: &str = "vae.";
pub(super) const BUNDLED_ENCODER: &str = "text_encoders.umt5xxl.transformer.";

pub(super) const PATCH_EMBEDDING: &str = "patch_embedding.weight";
/// A tensor that each network has, under each naming scheme.
const ENCODER_LANDMARKS: [&str; 4] = [
    "shared.weight",
    "encoder.embed_tokens.weight",
    "token_embedding.weight",
    "token_embd.weight",
];
const DECODER_LANDMARKS: [&str; 3] = [
    "decoder.conv_in.weight",
    "decoder.conv1.weight",
    "decoder.1.weight",
];
/// Counters that NVIDIA's trainers, rCM's among them, may save with a network.
const COUNTERS: [&str; 4] = [
    "accum_image_sample_counter",
    "accum_iteration",
    "accum_train_in_hours",
    "accum_video_sample_counter",
];

/// Pairs of an original name and a Diffusers name. Each stands for the names below it too.
type Table = [(&'static str, &'static str)];

const DENOISER: &Table = &[
    (
        "time_embedding.0",
        "condition_embedder.time_embedder.linear_1",
    ),
    (
        "time_embedding.2",
        "condition_embedder.time_embedder.linear_2",
    ),
    ("time_projection.1", "condition_embedder.time_proj"),
    (
        "text_embedding.0",
        "condition_embedder.text_embedder.linear_1",
    ),
    (
        "text_embedding.2",
        "condition_embedder.text_embedder.linear_2",
    ),
    ("head.modulation", "scale_shift_table"),
    ("head.head", "proj_out"),
];
const DENOISER_BLOCK: &Table = &[
    ("modulation", "scale_shift_table"),
    ("self_attn.q", "attn1.to_q"),
    ("self_attn.k", "attn1.to_k"),
    ("self_attn.v", "attn1.to_v"),
    ("self_attn.o", "attn1.to_out.0"),
    ("self_attn", "attn1"),
    ("cross_attn.q", "attn2.to_q"),
    ("cross_attn.k", "attn2.to_k"),
    ("cross_attn.v", "attn2.to_v"),
    ("cross_attn.o", "attn2.to_out.0"),
    ("cross_attn", "attn2"),
    ("norm3", "norm2"),
    ("ffn.0", "ffn.net.0.proj"),
    ("ffn.2", "ffn.net.2"),
];
const ENCODER: &Table = &[
    ("token_embedding", "shared"),
    ("norm", "encoder.final_layer_norm"),
    ("token_embd", "shared"),
    ("enc.output_norm", "encoder.final_layer_norm"),
];
const ENCODER_BLOCK: &Table = &[
    ("norm1", "0.layer_norm"),
    ("attn", "0.SelfAttention"),
    (
        "pos_embedding.embedding",
        "0.SelfAttention.relative_attention_bias",
    ),
    ("norm2", "1.layer_norm"),
    ("ffn.gate.0", "1.DenseReluDense.wi_0"),
    ("ffn.fc1", "1.DenseReluDense.wi_1"),
    ("ffn.fc2", "1.DenseReluDense.wo"),
];
const GGUF_ENCODER_BLOCK: &Table = &[
    ("attn_norm", "0.layer_norm"),
    ("attn_q", "0.SelfAttention.q"),
    ("attn_k", "0.SelfAttention.k"),
    ("attn_v", "0.SelfAttention.v"),
    ("attn_o", "0.SelfAttention.o"),
    ("attn_rel_b", "0.SelfAttention.relative_attention_bias"),
    ("ffn_norm", "1.layer_norm"),
    ("ffn_gate", "1.DenseReluDense.wi_0"),
    ("ffn_up", "1.DenseReluDense.wi_1"),
    ("ffn_down", "1.DenseReluDense.wo"),
];
const VAE: &Table = &[
    ("conv1", "quant_conv"),
    ("conv2", "post_quant_conv"),
    ("decoder.conv1", "decoder.conv_in"),
    ("decoder.head.0", "decoder.norm_out"),
    ("decoder.head.2", "decoder.conv_out"),
];
const VAE_MIDDLE: [&str; 3] = ["resnets.0", "attentions.0", "resnets.1"];
const VAE_RESIDUAL: &Table = &[
    ("residual.0", "norm1"),
    ("residual.2", "conv1"),
    ("residual.3", "norm2"),
    ("residual.6", "conv2"),
    ("shortcut", "conv_shortcut"),
];

/// Replaces the first matching run of whole leading components.
fn replace_start(
    name: &str,
    pairs: impl IntoIterator<Item = (&'static str, &'static str)>,
) -> String {
    let replaced = pairs.into_iter().find_map(|(from, to)| {
        let rest = name.strip_prefix(from)?;
        (rest.is_empty() || rest.starts_with('.')).then(|| format!("{to}{rest}"))
    });
    replaced.unwrap_or_else(|| name.to_owned())
}

fn translate(name: &str, table: &Table) -> String {
    replace_start(name, table.iter().copied())
}

/// Splits `{prefix}{index}.{rest}`.
pub(super) fn split_index<'a>(name: &'a str, prefix: &str) -> Option<(u16, &'a str)> {
    let (index, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((index.parse().ok()?, rest))
}

fn denoiser_name(name: &str, translate: impl Fn(&str, &Table) -> String) -> String {
    match split_index(name, "blocks.") {
        Some((block, rest)) => format!("blocks.{block}.{}", translate(rest, DENOISER_BLOCK)),
        None => translate(name, DENOISER),
    }
}

/// The original name of a denoiser layer that has this Diffusers name.
pub(super) fn original_layer(name: &str) -> String {
    denoiser_name(name, |name, table| {
        let back = |&(original, diffusers)| (diffusers, original);
        replace_start(name, table.iter().map(back))
    })
}

/// If some names start with `prefix`, only those tensors, without it.
fn unbundle(tensors: Tensors, prefix: &str) -> Result<Tensors> {
    if !tensors.names().any(|name| name.starts_with(prefix)) {
        return Ok(tensors);
    }
    tensors.renamed(|name| name.strip_prefix(prefix).map(str::to_owned))
}

pub(super) fn denoiser(tensors: Tensors) -> Result<Network> {
    let tensors = tensors.renamed(|name| {
        if name.starts_with(BUNDLED_VAE) || name.starts_with("text_encoders.") {
            return None;
        }
        let bare = BUNDLED_DENOISER
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix));
        Some(bare.unwrap_or(name).replace(".base_layer.", "."))
    })?;
    let network = find_network(tensors, &[PATCH_EMBEDDING])?;
    let tensors = network.tensors.renamed(|name| {
        let is_bookkeeping = COUNTERS.contains(&name) || name.ends_with("._extra_state");
        (!is_bookkeeping).then(|| denoiser_name(name, translate))
    })?;
    Ok(Network { tensors, ..network })
}

/// Drops what a whole umT5 has besides its encoder.
pub(super) fn text_encoder(tensors: Tensors) -> Result<Tensors> {
    const ALIAS: &str = "encoder.embed_tokens.weight";
    let tensors = find_network(unbundle(tensors, BUNDLED_ENCODER)?, &ENCODER_LANDMARKS)?.tensors;
    let has_shared = tensors.contains("shared.weight");
    let in_block = |name: &str, prefix, table| {
        let (block, rest) = split_index(name, prefix)?;
        let rest = translate(rest, table);
        Some(format!("encoder.block.{block}.layer.{rest}"))
    };
    tensors.renamed(|name| match name {
        ALIAS => (!has_shared).then(|| "shared.weight".to_owned()),
        "lm_head.weight" | "output.weight" | EMBEDDED_TOKENIZER => None,
        _ if name.starts_with("decoder.") || name.starts_with("dec.") => None,
        _ => in_block(name, "blocks.", ENCODER_BLOCK)
            .or_else(|| in_block(name, "enc.blk.", GGUF_ENCODER_BLOCK))
            .or_else(|| Some(translate(name, ENCODER))),
    })
}

/// The VAE's encoder is unused and keeps its names. So does TAEHV.
pub(super) fn vae(tensors: Tensors) -> Result<Tensors> {
    let mut tensors = find_network(unbundle(tensors, BUNDLED_VAE)?, &DECODER_LANDMARKS)?.tensors;
    axes::restore_convolutions(&mut tensors);
    if !tensors.contains("decoder.conv1.weight") {
        return Ok(tensors);
    }
    let units = vae_units(&tensors);
    tensors.renamed(|name| {
        let middle = split_index(name, "decoder.middle.").and_then(|(index, rest)| {
            let unit = VAE_MIDDLE.get(usize::from(index))?;
            Some((format!("mid_block.{unit}"), rest))
        });
        let up = split_index(name, "decoder.upsamples.")
            .map(|(index, rest)| (units[usize::from(index)].clone(), rest));
        Some(match middle.or(up) {
            Some((unit, rest)) => format!("decoder.{unit}.{}", translate(rest, VAE_RESIDUAL)),
            None => translate(name, VAE),
        })
    })
}

/// The original numbers its units straight through; in Diffusers each upsampler ends a block.
fn vae_units(tensors: &Tensors) -> Vec<String> {
    let (mut block, mut resnets) = (0, 0);
    let name_unit = |index| {
        if tensors.contains(&format!("decoder.upsamples.{index}.resample.1.weight")) {
            (block, resnets) = (block + 1, 0);
            format!("up_blocks.{}.upsamplers.0", block - 1)
        } else {
            resnets += 1;
            format!("up_blocks.{block}.resnets.{}", resnets - 1)
        }
    };
    (0..count_layers(tensors, "decoder.upsamples."))
        .map(name_unit)
        .collect()
}
