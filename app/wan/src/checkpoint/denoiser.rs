//! Opens the transformer of a checkpoint and works out its sizes.

use heterovdiff_layout::{Expert, Projection, tile};
use serde_json::json;

use super::block::{adapter_names, block_tensors};
use super::names::PATCH_EMBEDDING;
use super::nesting::Network;
use super::{Part, axes, check_inventory, count_layers, names};
use crate::clip::LATENT_CHANNELS;
use crate::config::{self, Config, GATE_LAYER, embedder};
use crate::error::excerpt;
use crate::files::{Location, Settings, Tensors};
use crate::{Error, Result};

/// Where Diffusers, DCM's repository and ComfyUI keep it. The original release has it at the top.
const PLACES: [&str; 3] = [
    "transformer",
    "diffusion_models",
    "split_files/diffusion_models",
];
/// That of every published Wan2.1 model. The tensors do not show it.
const USUAL_HEAD_DIM: usize = 128;
const ONLY_T2V: &str = "only Wan2.1 text-to-video models are supported";

/// The config, and tensors that are known to fit it.
pub(crate) fn open_denoiser(
    checkpoint: &Location,
    warnings: &mut Vec<String>,
) -> Result<(Config, Tensors)> {
    let second_expert = checkpoint.find(&["transformer_2", "high_noise_model"]);
    if second_expert.is_some() {
        let message = format!("{checkpoint} is Wan2.2; {ONLY_T2V}");
        return Err(Error::unsupported(message));
    }
    let location = checkpoint.find(&PLACES).unwrap_or(checkpoint.clone());
    // Another kind of Wan model shows in its config, before its weights are downloaded.
    if let Some(config) = location.find(&["config.json"]) {
        check_settings(&Settings::read(&config.open()?)?)?;
    }
    let part = Part::open(&location, &["ffn_dim"])?;
    let (settings, network) = (part.settings(), names::denoiser(part.tensors)?);
    warnings.extend(remarks(&location, &network));
    let mut tensors = network.tensors;
    axes::restore_denoiser(&mut tensors);
    check_kind(&settings, &tensors)?;
    let config = read_config(&settings, &tensors)?;
    let layout = config
        .layout()
        .map_err(|why| Error::unsupported(format!("{location}: {why}")))?;
    let mut expected = config.outer_tensors();
    for block in 0..config.blocks {
        expected.extend(block_tensors(&tensors, &layout, block)?);
    }
    let mut what = format!("a Wan2.1 model of {} blocks", config.blocks);
    if config.gated {
        what += ", each with FastWan's gate";
    }
    check_inventory(&tensors, &expected, &what)?;
    Ok((config, tensors))
}

/// What a user should know of a network that was saved from training.
fn remarks(location: &Location, network: &Network) -> Vec<String> {
    let mut remarks = Vec::new();
    if !network.passed_over.is_empty() {
        let others = Vec::from_iter(network.passed_over.iter().map(String::as_str)).join(", ");
        let (prefix, others) = (excerpt(&network.prefix, 80), excerpt(others, 120));
        remarks.push(format!(
            "{location}: using {prefix}*, and passing over {others}"
        ));
    }
    // A causal model has the same tensors as any other. Only its authors' keys and names show it.
    // Their checkouts hold the plain model too, so folders count only for a saved state.
    let path = match network.prefix.is_empty() {
        true => location.name().to_owned(),
        false => location.to_string(),
    };
    let path = path.to_lowercase().replace('-', "_");
    let is_named = path.contains("self_forcing") || path.contains("autoregressive");
    if (is_named || network.prefix.starts_with("generator")) && !path.contains("bidirectional") {
        remarks.push(format!(
            "{location} looks like Self-Forcing or CausVid's autoregressive model, whose attention \
             is causal upstream; here it is not, so the video will differ from theirs"
        ));
    }
    remarks
}

/// Names the other kinds of Wan model, and the other files, that users mistake for the model.
fn check_kind(settings: &Settings, tensors: &Tensors) -> Result<()> {
    let has = |part: &str| tensors.names().any(|name| name.contains(part));
    let kind = match tensors.shape(PATCH_EMBEDDING) {
        Ok(_) if has("vace") => format!("a VACE model; {ONLY_T2V}"),
        Ok(_) if has("img_emb") || has("image_embedder") => {
            format!("an image-to-video model; {ONLY_T2V}")
        }
        Ok(&[_, channels, ..]) if channels != LATENT_CHANNELS => {
            format!("a model of {channels} input channels, not {LATENT_CHANNELS}; {ONLY_T2V}")
        }
        _ if has("scale_shift_table") => return check_settings(settings),
        _ if has("lora") => "a LoRA, not a model: give it with --lora".into(),
        _ if has("encoder.block.") || has("token_emb") => {
            "a text encoder, not a model: give it with --text-encoder".into()
        }
        _ if has("decoder.") => "a decoder, not a model: give it with --vae".into(),
        _ => "not a Wan2.1 model: it has none of its tensors".into(),
    };
    Err(Error::unsupported(format!("{} is {kind}", tensors.label())))
}

fn check_settings(settings: &Settings) -> Result<()> {
    let fixed = [
        ("in_channels", json!(LATENT_CHANNELS)),
        ("out_channels", json!(LATENT_CHANNELS)),
        ("in_dim", json!(LATENT_CHANNELS)),
        ("out_dim", json!(LATENT_CHANNELS)),
        ("patch_size", json!([1, 2, 2])),
        ("cross_attn_norm", json!(true)),
        ("window_size", json!([-1, -1])),
        ("text_len", json!(512)),
    ];
    fixed
        .iter()
        .try_for_each(|(key, value)| settings.require(key, value, ONLY_T2V))?;
    if settings.get("qk_norm") == Some(&json!(true)) {
        return Ok(());
    }
    settings.require("qk_norm", &json!("rms_norm_across_heads"), ONLY_T2V)
}

/// Takes each size from the config, under its Diffusers or original key, or else from a tensor.
fn read_config(settings: &Settings, tensors: &Tensors) -> Result<Config> {
    let weight = |layer| embedder(Expert::Semantic, layer) + ".weight";
    let [dim, freq_dim] = tensors.extent(&weight("time_embedder.linear_1"))?;
    let [_, text_dim] = tensors.extent(&weight("text_embedder.linear_1"))?;
    let [ffn, _] = tensors.extent("blocks.0.ffn.net.0.proj.weight")?;
    let dim = settings.size(&["dim"])?.unwrap_or(dim);
    let heads = settings.size(&["num_attention_heads", "num_heads"])?;
    let head_dim = settings.size(&["attention_head_dim"])?;
    let head_dim = head_dim
        .or(heads.map(|heads| dim / heads))
        .unwrap_or(USUAL_HEAD_DIM.min(dim));
    let is_detail = |name: &str| {
        name.starts_with(&embedder(Expert::Detail, ""))
            || name.starts_with(config::head(Expert::Detail))
    };
    let (experts, detail_ranks) = match tensors.names().any(is_detail) {
        true => (2, detail_ranks(tensors)),
        false => (1, Ok([0; 10])),
    };
    let blocks = settings.size(&["num_layers"])?;
    Ok(Config {
        blocks: blocks.unwrap_or_else(|| count_layers(tensors, "blocks.")),
        heads: heads.unwrap_or_else(|| dim / head_dim) as u32,
        head_dim: head_dim as u32,
        ffn: settings.size(&["ffn_dim"])?.unwrap_or(ffn) as u32,
        eps: settings.number(&["eps"])?.unwrap_or(1e-6) as f32,
        text_dim: settings.size(&["text_dim"])?.unwrap_or(text_dim),
        freq_dim: settings.size(&["freq_dim"])?.unwrap_or(freq_dim),
        experts,
        ranks: [[0; 10], detail_ranks?],
        gated: tensors.names().any(|name| name.contains(GATE_LAYER)),
    })
}

/// DCM adapts every attention projection. A model that also adapts the others is taken too.
fn detail_ranks(tensors: &Tensors) -> Result<[u32; 10]> {
    let mut ranks = [0; 10];
    for projection in Projection::ALL {
        let [down, _] = adapter_names(0, projection);
        if tensors.contains(&down) || !matches!(projection, Projection::FfnUp | Projection::FfnDown)
        {
            ranks[projection as usize] = tile::padded(tensors.extent(&down)?[0]) as u32;
        }
    }
    Ok(ranks)
}
