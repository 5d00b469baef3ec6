//! Each kind of LoRA, and its settings, on a checkpoint.

use std::collections::HashMap;

use heterovdiff::wan::Lora;
use serde_json::{Value, json};

use super::super::files::{Tensor, Tensors, load, renamed, single_expert, small_part};
use super::super::sampling::generate;
use super::super::{assert_not_converted, community, community_case};
use super::{KINDS, PREFIX, golden, lora, open_with, respelled, response, response_with};
use crate::checkpoints::formats::writers::{archive, pytorch_entries};
use crate::support::*;

fn peft_tensors(kind: &str) -> Tensors {
    load(&golden(kind).join("adapter_model.safetensors"))
}

/// A copy of one of PEFT's folders, with other tensors and some other settings.
fn peft_folder(kind: &str, tensors: &Tensors, changes: &Value) -> Folder {
    let (folder, mut settings) = (
        Folder::new(),
        json(&golden(kind).join("adapter_config.json")),
    );
    for (key, value) in changes.as_object().unwrap() {
        settings[key] = value.clone();
    }
    folder.save("adapter_model.safetensors", tensors);
    folder.write("adapter_config.json", settings.to_string());
    folder
}

fn noted(folder: &Folder, tensors: &Tensors, notes: &[(&str, &str)]) -> std::path::PathBuf {
    let notes = HashMap::from_iter(notes.iter().map(|&(key, text)| (key.into(), text.into())));
    let bytes = safetensors::serialize(tensors, Some(notes)).unwrap();
    folder.write("noted.safetensors", bytes)
}

fn plain_response() -> Vec<f32> {
    response_with(vec![Lora::new(community("lora.safetensors"), 1.0)])
}

#[test]
fn each_kind_matches_its_upstream() {
    let model = Folder::checkpoint(&single_expert());
    let strength = &community_case()["lora_strength"];
    for kind in KINDS {
        let mut generate = generate(&model, &["prompt", "steps", "shift"]);
        for name in kind.split('+') {
            generate.arg(format!("--lora={}:{strength}", golden(name).display()));
        }
        let file = model.join("latent.safetensors");
        generate
            .flag("--save-latent", &file)
            .flag("-o", model.join("video.y4m"));
        let [_, notices] = generate.exits_with(&[0]);
        assert!(!notices.contains("warning"), "{notices}");
        let expected = tensor(&golden("expected"), kind).1;
        assert_close(kind, &tensor(&file, "latent").1, &expected);
    }
}

#[test]
fn a_digest_is_that_of_earlier_releases() {
    let lora = Lora::new(community("lora.safetensors"), 1.0);
    let model = open_with(&Golden::small().checkpoint(), &[lora]);
    assert_eq!(model.loras()[0].digest.to_string(), "e9172cedd59ab8c2");
}

#[test]
fn an_alpha_in_the_metadata_counts_where_there_is_no_other() {
    let (folder, expected) = (Folder::new(), plain_response());
    let bare = respelled(str::to_owned, &[".lora_A.weight", ".lora_B.weight"]);
    let diffusers =
        r#"{"transformer.lora_alpha": 1, "transformer.alpha_pattern": {"blocks.[02].*": 3}}"#;
    for (tensors, note, strength) in [
        (&bare, ("alpha", "3"), 1.0),
        (&bare, ("transformer.lora_alpha", " 6.0"), 0.5),
        (&bare, ("lora_adapter_metadata", diffusers), 1.0),
        (&bare, ("lora_config", r#"{"r": 2, "lora_alpha": 3}"#), 1.0),
        (&bare, ("ss_network_alpha", "1"), 1.5),
        (&lora(), ("alpha", "16"), 1.0),
    ] {
        let lora = Lora::new(noted(&folder, tensors, &[note]), strength);
        assert_close(note.0, &response_with(vec![lora]), &expected);
    }
    let checkpoint = Golden::small().checkpoint();
    let file = noted(&folder, &bare, &[("alpha", "high")]);
    let model = open_with(&checkpoint, &[Lora::new(file, 1.0)]);
    assert_mentions(&model.warnings()[0], &["alpha", "high", "not applied"]);
    let file = noted(&folder, &bare, &[("alpha", "3"), ("lora_alpha", "4")]);
    assert_not_converted(&[&checkpoint, &"--lora", &file], &["two alphas"]);
}

#[test]
fn a_lora_is_found_in_a_training_state_and_in_a_folder() {
    let (folder, expected) = (Folder::new(), plain_response());
    let under = |prefix: &str| renamed(&lora(), |key| Some(format!("{prefix}{key}")));
    let mut beside_a_critic = under("generator_lora.");
    beside_a_critic.extend(under("critic_lora."));
    let wrapped = |layer: &str| layer.replacen(".self_attn", "._orig_mod.self_attn", 1);
    let mut fastvideo = respelled(
        wrapped,
        &[".lora_A.weight", ".lora_B.weight", ".lora_alpha"],
    );
    fastvideo.insert("blocks.0.ffn.0.lora_rank".into(), Tensor::filled(&[1], 2.0));
    for (name, tensors) in [
        ("critic/style.safetensors", beside_a_critic),
        ("parallel/style/adapter_model.safetensors", under("module.")),
        ("fastvideo/style.safetensors", fastvideo),
    ] {
        folder.save(name, &tensors);
        let named = folder.join(name.split('/').next().unwrap());
        assert_close(name, &response_with(vec![Lora::new(named, 1.0)]), &expected);
    }
    let checkpoint = Golden::small().checkpoint();
    let bare = respelled(str::to_owned, &[".lora_A.weight", ".lora_B.weight"]);
    let file = folder.save("critic/renamed.safetensors", &bare);
    let two = folder.join("critic");
    assert_not_converted(&[&checkpoint, &"--lora", &two], &["several LoRAs"]);
    folder.write("critic/adapter_config.json", r#"{"lora_alpha": 3}"#);
    let model = open_with(&checkpoint, &[Lora::new(file, 1.0)]);
    assert_mentions(&model.warnings().concat(), &["no alpha", "not read"]);
}

#[test]
fn an_alpha_beside_the_tensors_of_a_pytorch_file_counts() {
    let bare = respelled(str::to_owned, &[".lora_A.weight", ".lora_B.weight"]);
    let mut entries = pytorch_entries(&bare);
    let (_, pickle) = entries
        .iter_mut()
        .find(|(name, _)| name.ends_with(".pkl"))
        .unwrap();
    // Before its STOP, the pickle's dictionary gains the item "alpha": 3.
    pickle.splice(pickle.len() - 1.., *b"X\x05\0\0\0alphaK\x03s.");
    let folder = Folder::new();
    let lora = Lora::new(folder.write("style.pt", archive(0, &entries)), 1.0);
    assert_close("alpha", &response_with(vec![lora]), &plain_response());
}

#[test]
fn keys_for_an_image_model_are_skipped_with_a_warning() {
    let (folder, checkpoint) = (Folder::new(), Golden::small().checkpoint());
    let mut tensors: Tensors = [
        ("blocks.0.cross_attn.k_img.lora_down.weight", &[2, 128][..]),
        ("blocks.0.attn2.add_v_proj.lora_B.weight", &[128, 2]),
        ("blocks.0.cross_attn.norm_k_img.diff", &[128]),
        ("img_emb.proj.1.diff_b", &[1280]),
        ("patch_embedding.diff", &[128, 36, 1, 2, 2]),
    ]
    .map(|(key, shape)| (format!("{PREFIX}{key}"), Tensor::filled(shape, 1.0)))
    .into();
    let file = folder.save("lora.safetensors", &tensors);
    assert_not_converted(
        &[&checkpoint, &"--lora", &file],
        &["only", "image-to-video"],
    );
    tensors.extend(lora());
    let file = folder.save("lora.safetensors", &tensors);
    let model = open_with(&checkpoint, &[Lora::new(file, 1.0)]);
    assert_mentions(
        &model.warnings().concat(),
        &["image-to-video", "skipped 5 keys"],
    );
    assert_eq!(response(&model), plain_response());
}

#[test]
fn an_adapter_may_have_any_name_but_a_file_only_one() {
    let named = |kind: &str, name: &dyn Fn(&str) -> &'static str| {
        let tensors = renamed(&peft_tensors(kind), |key| {
            let name = name(key);
            Some(match key.strip_suffix(".weight") {
                Some(start) => format!("{start}.{name}.weight"),
                None => format!("{key}.{name}"),
            })
        });
        peft_folder(kind, &tensors, &json!({}))
    };
    for kind in ["peft_dora", "peft_lokr"] {
        let folder = named(kind, &|_| "ink");
        let [ink, plain] = [&*folder, &golden(kind)].map(|path| vec![Lora::new(path, 1.0)]);
        assert_eq!(response_with(ink), response_with(plain));
    }
    let two = named("peft_dora", &|key| {
        if key.contains("ffn") { "oil" } else { "ink" }
    });
    assert_not_converted(
        &[&Golden::small().checkpoint(), &"--lora", &two],
        &["ink, oil"],
    );
}

#[test]
fn a_setting_that_is_not_applied_is_named() {
    let (checkpoint, tensors) = (Golden::small().checkpoint(), peft_tensors("peft_loha"));
    for (key, value) in [
        ("init_lora_weights", json!("pissa_niter_4")),
        ("init_lora_weights", json!("olora")),
        ("peft_type", json!("ADALORA")),
        ("layer_replication", json!([[0, 2]])),
        ("use_dora", json!(true)),
        ("alpha_pattern", json!({"to_(q": 1})),
        ("alpha_pattern", json!({"(\\w{900}){900}": 1})),
        ("rank_pattern", json!({"to_q": "high"})),
        ("rank_pattern", json!([4])),
    ] {
        let folder = peft_folder("peft_loha", &tensors, &json!({key: value}));
        assert_not_converted(&[&checkpoint, &"--lora", &folder], &[key]);
    }
    let folder = peft_folder(
        "peft_loha",
        &tensors,
        &json!({"use_new": true, "old": null}),
    );
    let model = open_with(&checkpoint, &[Lora::new(&*folder, 1.0)]);
    assert!(model.warnings()[0].ends_with("not applied: use_new"));
}

#[test]
fn the_detail_expert_keeps_its_own_training_beside_a_saved_module() {
    let mut denoiser = load(&small_part("transformer"));
    let saved = Tensor::filled(&[128], 0.25);
    let bias = "text_embedder.linear_2.bias";
    let old = denoiser.insert(format!("condition_embedder.{bias}"), saved.clone());
    let copy = denoiser.get_mut(&format!("condition_embedder_lora.{bias}"));
    for (copy, old) in copy.unwrap().values.iter_mut().zip(old.unwrap().values) {
        *copy += 0.25 - old;
    }
    let key = "condition_embedder.text_embedder.modules_to_save.default.linear_2.bias";
    let folder = Folder::checkpoint(&denoiser);
    let file = folder.save("lora/saved.safetensors", &[(key.into(), saved)].into());
    let expected = response(&open_with(&folder, &[]));
    assert_close(key, &response_with(vec![Lora::new(file, 0.5)]), &expected);
}
