//! Community LoRAs.

mod added;
mod kinds;
mod small_changes;

use std::path::{Path, PathBuf};

use heterovdiff::wan::{Clip, Embeddings, Lora, Model, Sources};
use safetensors::Dtype;

use super::files::{Tensor, Tensors, load, renamed, single_expert, small_part};
use super::sampling::{assert_matches_diffusers, generate};
use super::{assert_not_converted, community, community_case, converted, hidden_states};
use crate::support::*;

const PREFIX: &str = "diffusion_model.";
const ALPHA_OVER_RANK: f32 = 1.5;

/// Rank 2 with alphas, under original names. Blocks 1 and 3, and one layer of block 0, are missing.
fn lora() -> Tensors {
    load(&community("lora.safetensors"))
}

/// Those of `tests/golden/loras`. A plus joins two that are given together.
const KINDS: [&str; 11] = [
    "peft_patterns",
    "peft_saved",
    "peft_dora",
    "peft_lokr",
    "peft_loha",
    "peft_patterns+peft_dora",
    "comfy_diff",
    "comfy_dora_rows",
    "comfy_dora_columns",
    "lycoris_lokr",
    "lycoris_loha",
];

/// A file or a folder of `tests/golden/loras`.
fn golden(name: &str) -> PathBuf {
    let folder = in_repository("tests/golden/loras").join(name);
    match folder.exists() {
        true => folder,
        false => folder.with_extension("safetensors"),
    }
}

/// At the strength of the expected latents.
fn loras_of(kind: &str) -> Vec<Lora> {
    let strength = community_case()["lora_strength"].number() as f32;
    Vec::from_iter(
        kind.split('+')
            .map(|name| Lora::new(golden(name), strength)),
    )
}

fn open_with(model: &Path, loras: &[Lora]) -> Model {
    let mut sources = Sources::default();
    sources.loras = loras.to_vec();
    Model::open_with(model, &sources).unwrap()
}

fn diffusers_layer(original: &str) -> String {
    let case = community_case();
    let mut names = case["original_names"].as_object().unwrap().iter();
    names.find(|(_, name)| *name == original).unwrap().0.clone()
}

/// Renames the layer and the ending of each key. An ending without a new one is dropped.
fn respelled(layer: impl Fn(&str) -> String, endings: &[&str]) -> Tensors {
    renamed(&lora(), |key| {
        let mut changes = [".lora_down.weight", ".lora_up.weight", ".alpha"]
            .iter()
            .zip(endings);
        changes
            .find_map(|(old, new)| Some(layer(key.strip_prefix(PREFIX)?.strip_suffix(old)?) + new))
    })
}

/// DCM's two experts with `scale * up * down` added to each matrix.
fn merged(scale: f32) -> Folder {
    let (mut denoiser, lora) = (load(&small_part("transformer")), lora());
    for layer in lora.keys().filter_map(|key| key.strip_suffix(".alpha")) {
        let [down, up] = ["down", "up"].map(|name| &lora[&format!("{layer}.lora_{name}.weight")]);
        let layer = diffusers_layer(&layer[PREFIX.len()..]);
        let base = if layer.contains("attn") {
            ".base_layer"
        } else {
            ""
        };
        let weights = denoiser.get_mut(&format!("{layer}{base}.weight")).unwrap();
        let inputs = down.shape[1];
        for (row, up) in weights.values.chunks_mut(inputs).zip(up.values.chunks(2)) {
            for (input, weight) in row.iter_mut().enumerate() {
                *weight +=
                    scale * (up[0] * down.values[input] + up[1] * down.values[inputs + input]);
            }
        }
    }
    Folder::checkpoint(&denoiser)
}

/// The last hidden state of a pass of each expert.
fn response(model: &Model) -> Vec<f32> {
    let clip = Clip::new(1, 32, 32).unwrap();
    let prompt = Embeddings::new(48, vec![0.5; 48]).unwrap();
    let steps = own_schedule(model).steps;
    let last = |step| {
        hidden_states(model, clip, step, &prompt, &clip.noise(1))
            .pop()
            .unwrap()
    };
    steps[2..4].iter().flat_map(last).collect()
}

fn response_with(loras: Vec<Lora>) -> Vec<f32> {
    response(&open_with(&Golden::small().checkpoint(), &loras))
}

#[test]
fn a_lora_matches_diffusers() {
    let model = Folder::checkpoint(&single_expert());
    let strength = &community_case()["lora_strength"];
    let flag = format!(
        "--lora={}:{strength}",
        community("lora.safetensors").display()
    );
    assert_matches_diffusers(
        "lora",
        generate(&model, &["prompt", "steps", "shift"]).arg(flag),
    );
}

#[test]
fn every_spelling_of_a_partial_lora_equals_the_merged_weights() {
    let folder = Folder::new();
    let expected = response(&Model::open(merged(ALPHA_OVER_RANK)).unwrap());
    let layers: [&dyn Fn(&str) -> String; 4] = [
        &|layer| format!("{PREFIX}{layer}"),
        &|layer| format!("lora_unet_{}", layer.replace('.', "_")),
        &|layer| format!("transformer.{}", diffusers_layer(layer)),
        &|layer| layer.to_owned(),
    ];
    let endings = [
        [".lora_down.weight", ".lora_up.weight", ".alpha"],
        [".lora_A.weight", ".lora_B.weight", ".alpha"],
    ];
    for layer in layers {
        for endings in endings {
            for (endings, strength) in [(&endings[..], 1.0), (&endings[..2], ALPHA_OVER_RANK)] {
                let lora = respelled(layer, endings);
                let file = Lora::new(folder.save("lora.safetensors", &lora), strength);
                assert_close(
                    lora.keys().next().unwrap(),
                    &response_with(vec![file]),
                    &expected,
                );
            }
        }
    }

    let peft = respelled(
        |layer| format!("base_model.model.{}", diffusers_layer(layer)),
        &endings[1][..2],
    );
    folder.save("peft/adapter_model.safetensors", &peft);
    folder.write("peft/adapter_config.json", r#"{"r": 2, "lora_alpha": 3}"#);
    assert_close(
        "PEFT's folder",
        &response_with(vec![Lora::new(folder.join("peft"), 1.0)]),
        &expected,
    );

    let mut integers = lora();
    integers
        .values_mut()
        .filter(|tensor| tensor.shape.is_empty())
        .for_each(|alpha| alpha.dtype = Dtype::I64);
    let file = folder.save("integers.safetensors", &integers);
    let two = [1.25, -0.25].map(|strength| Lora::new(&file, strength));
    assert_close("two LoRAs", &response_with(two.into()), &expected);
}

#[test]
fn convert_merges_a_lora_before_quantising() {
    let (checkpoint, file) = (Golden::small().checkpoint(), community("lora.safetensors"));
    let open = |bytes| response(&Model::from_artifact_bytes(bytes).unwrap());
    let artifact = converted(&[&checkpoint, &"--lora", &file]);
    // A weight that rounds the other way differs by one INT8 value.
    let error = heterovdiff_reference::metrics::relative_l2(
        &open(artifact.clone()),
        &open(converted(&[&merged(ALPHA_OVER_RANK)])),
    );
    assert!(error < 1e-3, "{error}");
}

#[test]
fn keys_that_match_nothing_are_counted() {
    let folder = Folder::new();
    let refused = |lora: &Tensors, words: &[&str]| {
        let file = folder.save("lora.safetensors", lora);
        assert_not_converted(&[&Golden::small().checkpoint(), &"--lora", &file], words);
    };
    let replaced = |from: &str, to: &str| renamed(&lora(), |key| Some(key.replace(from, to)));
    refused(
        &replaced("blocks.2.", "blocks.38."),
        &["30 of its 57 keys", "blocks.38"],
    );
    refused(
        &replaced(PREFIX, "unet_of_mine."),
        &["57 of its 57 keys", "unet_of_mine"],
    );
    let with = |key: &str, tensor| {
        let mut lora = lora();
        lora.insert(format!("{PREFIX}blocks.0.ffn.0.{key}"), tensor);
        lora
    };
    refused(
        &with("bias", Tensor::filled(&[224], 0.0)),
        &["1 of its 58 keys", "ffn.0.bias"],
    );
    refused(
        &with("diff_b", Tensor::filled(&[128], 0.0)),
        &["diff_b", "[128]", "[224]"],
    );
    refused(
        &with("oft_blocks", Tensor::filled(&[7, 32, 32], 0.0)),
        &["OFT"],
    );
    refused(
        &with("lokr_w1", Tensor::filled(&[4, 4], 0.0)),
        &["lacks a factor"],
    );
    refused(
        &with("lora_A.ink.weight", Tensor::filled(&[2, 128], 0.0)),
        &["two names"],
    );
    refused(&single_expert(), &["match nothing"]);
    refused(
        &with("lora_down.weight", Tensor::filled(&[2, 5120], 0.0)),
        &["[2, 5120]", "[2, 128]"],
    );
    refused(
        &with("lora_up.weight", Tensor::filled(&[224, 2], f32::INFINITY)),
        &["lora_up", "not finite"],
    );
    refused(
        &respelled(str::to_owned, &[".lora_A.weight"]),
        &["lacks a factor"],
    );
    refused(&Tensors::new(), &["no tensors"]);
}
