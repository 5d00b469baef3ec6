//! Finds the layer that each key of a LoRA is for, and what it holds, in every trainer's spelling.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::checkpoint::names::original_layer;
use crate::config::GATE_LAYER;
use crate::error::{counted, excerpt};
use crate::files::Tensors;
use crate::{Error, Result};

/// The model's tensors, under their Diffusers names.
pub(super) type Shapes = HashMap<String, Vec<usize>>;

/// What trainers put before a layer's name. Several may be stacked.
const PREFIXES: [&str; 11] = [
    "base_model.",
    "model.",
    "diffusion_model.",
    "transformer.",
    "pipe.dit.",
    "module.",
    "net.",
    "lora_unet__",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
];
/// Parts of the names of layers that only image-to-video models have.
const IMAGE_LAYERS: [&str; 7] = [
    "k_img",
    "v_img",
    "img_emb",
    "add_k_proj",
    "add_v_proj",
    "norm_added_k",
    "image_embedder",
];
/// An image-to-video model's patch embedding also takes a mask and the image's latent.
const IMAGE_CHANNELS: usize = 36;
/// Parts of the keys of the kinds that are not applied.
const OTHER_KINDS: [(&str, &str); 8] = [
    (".oft_", "OFT"),
    (".boft_", "BOFT"),
    (".a1.weight", "GLoRA"),
    (".lora_E", "AdaLoRA"),
    (".ia3_l", "IA3"),
    (".lora_mid", "Tucker factors"),
    (".lokr_t2", "Tucker factors"),
    (".hada_t", "Tucker factors"),
];

/// A matrix is stored whole, or as two factors.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Piece {
    Whole,
    Up,
    Down,
}

/// What a key holds. LoKr and LoHa have two matrices, numbered from 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Lora(Piece),
    Lokr(usize, Piece),
    Loha(usize, Piece),
    Alpha,
    /// The bias of PEFT's `up`.
    UpBias,
    PeftMagnitude,
    ComfyMagnitude,
    WeightDiff,
    BiasDiff,
    /// A trained tensor that takes the place of the model's.
    SavedWeight,
    SavedBias,
}

/// What follows a layer's name. PEFT may put an adapter's name after the first word.
const ENDINGS: [(&str, Role); 31] = [
    ("lora_A.weight", Role::Lora(Piece::Down)),
    ("lora_B.weight", Role::Lora(Piece::Up)),
    ("lora_A", Role::Lora(Piece::Down)),
    ("lora_B", Role::Lora(Piece::Up)),
    ("lora_down.weight", Role::Lora(Piece::Down)),
    ("lora_up.weight", Role::Lora(Piece::Up)),
    ("lora.down.weight", Role::Lora(Piece::Down)),
    ("lora.up.weight", Role::Lora(Piece::Up)),
    ("lora_B.bias", Role::UpBias),
    ("lokr_w1", Role::Lokr(0, Piece::Whole)),
    ("lokr_w1_a", Role::Lokr(0, Piece::Up)),
    ("lokr_w1_b", Role::Lokr(0, Piece::Down)),
    ("lokr_w2", Role::Lokr(1, Piece::Whole)),
    ("lokr_w2_a", Role::Lokr(1, Piece::Up)),
    ("lokr_w2_b", Role::Lokr(1, Piece::Down)),
    ("hada_w1_a", Role::Loha(0, Piece::Up)),
    ("hada_w1_b", Role::Loha(0, Piece::Down)),
    ("hada_w2_a", Role::Loha(1, Piece::Up)),
    ("hada_w2_b", Role::Loha(1, Piece::Down)),
    ("alpha", Role::Alpha),
    ("lora_alpha", Role::Alpha),
    ("lora_magnitude_vector", Role::PeftMagnitude),
    ("lora_magnitude_vector.weight", Role::PeftMagnitude),
    ("dora_scale", Role::ComfyMagnitude),
    ("diff", Role::WeightDiff),
    ("diff_m", Role::WeightDiff),
    ("w_norm", Role::WeightDiff),
    ("diff_b", Role::BiasDiff),
    ("b_norm", Role::BiasDiff),
    ("weight", Role::SavedWeight),
    ("bias", Role::SavedBias),
];

/// A LoRA's keys for one layer.
#[derive(Default)]
pub(super) struct Keys<'a> {
    /// The layer's name in the file, without prefixes.
    pub(super) spelling: String,
    pub(super) roles: BTreeMap<Role, &'a str>,
}

/// A key's parts.
struct Parsed {
    layer: String,
    role: Role,
    adapter: Option<String>,
}

impl<'a> Keys<'a> {
    /// Under the layers' Diffusers names. Only if `saves_tensors` may a key be a tensor's own name,
    /// or else any checkpoint would pass for a LoRA.
    pub(super) fn by_layer(
        lora: &'a Tensors,
        shapes: &Shapes,
        saves_tensors: bool,
        warnings: &mut Vec<String>,
    ) -> Result<BTreeMap<String, Self>> {
        let (label, total) = (lora.label(), lora.names().count());
        ensure!(total > 0, "{label} holds no tensors");
        refuse_other_kinds(lora)?;
        let layers = layers_by_spelling(shapes);
        let (mut groups, mut adapters) = (BTreeMap::<String, Self>::new(), BTreeSet::new());
        let (mut unmatched, mut skipped) = (Vec::new(), Vec::new());
        // FastVideo stores each rank, which the factors show.
        let is_spare = |key: &str| key.ends_with(".lora_rank") || is_spare_copy(key, lora);
        for key in lora.names().filter(|key| !is_spare(key)) {
            let found = parse(key, saves_tensors)
                .and_then(|parsed| Some((*layers.get(&flattened(&parsed.layer))?, parsed)));
            match found {
                Some((layer, parsed)) => {
                    adapters.extend(parsed.adapter);
                    ensure!(
                        adapters.len() < 2,
                        "{label} holds several adapters ({}); save one of them alone",
                        excerpt(Vec::from_iter(adapters).join(", "), 120)
                    );
                    let keys = groups.entry(layer.to_owned()).or_default();
                    keys.spelling = parsed.layer;
                    if keys.roles.insert(parsed.role, key).is_some() {
                        let reason = format!("it holds {key} under two names");
                        return Err(Error::damaged(label, reason));
                    }
                }
                None if IMAGE_LAYERS.iter().any(|part| key.contains(part)) => skipped.push(key),
                None => unmatched.push(key),
            }
        }
        let is_gated = shapes.keys().any(|name| name.contains(GATE_LAYER));
        if let Some(key) = (unmatched.iter()).find(|key| !is_gated && key.contains(GATE_LAYER)) {
            bail!(
                "{label} is for a model with FastWan's gates ({}), and this model has none",
                excerpt(key, 120)
            );
        }
        if let Some(first) = unmatched.first() {
            bail!(
                "{label}: {} of its {total} keys match nothing in this model (first: {}); a LoRA \
                 must be for a Wan2.1 model of this size",
                unmatched.len(),
                excerpt(first, 120)
            );
        }
        if let Some(keys) = groups.get_mut("patch_embedding") {
            skipped.extend(keys.take_image_patches(lora));
        }
        if let Some(first) = skipped.first() {
            let (count, first) = (counted(skipped.len(), "key"), excerpt(first, 120));
            ensure!(
                skipped.len() < total,
                "{label} has keys only for the layers of an image-to-video model (first: {first})"
            );
            warnings.push(format!(
                "{label} is for an image-to-video model: skipped {count} for layers that this model \
                 lacks (first: {first})"
            ));
        }
        Ok(groups)
    }

    /// Removes what changes the weights of a patch embedding that also takes an image.
    fn take_image_patches(&mut self, lora: &Tensors) -> Vec<&'a str> {
        let takes_image = |key: &&str| matches!(lora.shape(key), Ok([_, IMAGE_CHANNELS, _, _, _]));
        let is_for_images = self.roles.values().any(takes_image);
        let is_taken = |role: &Role, _: &mut &str| is_for_images && *role != Role::BiasDiff;
        let taken = self.roles.extract_if(.., is_taken);
        taken.map(|(_, key)| key).collect()
    }
}

fn refuse_other_kinds(lora: &Tensors) -> Result<()> {
    for key in lora.names() {
        if let Some((_, kind)) = OTHER_KINDS.iter().find(|(part, _)| key.contains(part)) {
            return Err(Error::unsupported(format!(
                "{} uses {kind} ({}); only LoRA, DoRA, LoKr, LoHa and differences are applied",
                lora.label(),
                excerpt(key, 120)
            )));
        }
    }
    Ok(())
}

/// With `bias="all"`, PEFT writes the bias of a saved module three times, and reads only the plain name.
fn is_spare_copy(key: &str, lora: &Tensors) -> bool {
    let has_plain_twin = |(module, rest): (&str, &str)| {
        let without_adapter = rest.split_once('.').map_or(rest, |(_, rest)| rest);
        let mut twins = [rest, without_adapter].into_iter();
        twins.any(|rest| lora.contains(&format!("{module}.{rest}")))
    };
    key.contains(".original_module.")
        || key
            .split_once(".modules_to_save.")
            .is_some_and(has_plain_twin)
}

fn parse(key: &str, mut saves_tensors: bool) -> Option<Parsed> {
    let mut words = Vec::from_iter(without_prefixes(key).split('.'));
    words.retain(|&word| word != "base_layer");
    let mut adapter = None;
    let names_adapter = |pair: &[&str]| {
        let is_peft = ["lora_", "lokr_", "hada_", "modules_to_save"];
        is_peft.iter().any(|start| pair[0].starts_with(start))
            && !matches!(pair[1], "weight" | "bias")
    };
    if let Some(at) = words.windows(2).rposition(names_adapter) {
        adapter = Some(words.remove(at + 1).to_owned());
        if words[at] == "modules_to_save" {
            words.remove(at);
            saves_tensors = true;
        }
    }
    let key = words.join(".");
    let (layer, role) = ENDINGS.iter().find_map(|&(ending, role)| {
        let layer = key.strip_suffix(ending)?.strip_suffix('.')?;
        Some(match (ending, layer.strip_suffix(".bias")) {
            ("diff_m", _) if !layer.ends_with("modulation") => {
                (format!("{layer}.modulation"), role)
            }
            ("diff", Some(layer)) => (layer.to_owned(), Role::BiasDiff),
            _ => (layer.to_owned(), role),
        })
    })?;
    let is_allowed = saves_tensors || !matches!(role, Role::SavedWeight | Role::SavedBias);
    is_allowed.then_some(Parsed {
        layer,
        role,
        adapter,
    })
}

/// Some trainers write underscores for dots, so names are compared that way.
fn flattened(name: &str) -> String {
    name.replace('.', "_")
}

/// The model's layers, under both naming schemes. A modulation table is a layer too.
fn layers_by_spelling(shapes: &Shapes) -> HashMap<String, &str> {
    let weights = shapes.keys().filter(|name| !name.ends_with(".bias"));
    let layers = weights.map(|name| name.strip_suffix(".weight").unwrap_or(name));
    let spellings =
        |layer| [flattened(layer), flattened(&original_layer(layer))].map(|s| (s, layer));
    layers.flat_map(spellings).collect()
}

pub(super) fn without_prefixes(mut name: &str) -> &str {
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name
}
