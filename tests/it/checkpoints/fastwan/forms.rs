//! The files that FastWan comes in, its LoRAs, and the sample of format version 4.

use std::fs;

use heterovdiff_reference::{Rng, bounds, metrics::relative_l2};

use super::*;
use crate::checkpoints::artifact::{unpacked, with_manifest};
use crate::checkpoints::files::{Tensor, WEIGHTS, load};
use crate::checkpoints::names::original;
use crate::checkpoints::synthetic::MICRO;
use crate::checkpoints::{assert_not_converted, block, command, converted};

#[test]
fn a_lone_file_with_the_original_names_needs_only_its_steps() {
    let (tensors, folder) = (gated(), Folder::new());
    let prefix = "model.diffusion_model.";
    let mut bundled = original(&tensors, prefix);
    let with_prefix = |name: &str| name.contains(GATE).then(|| format!("{prefix}{name}"));
    bundled.extend(renamed(&tensors, with_prefix));
    let file = folder.save("fastwan.safetensors", &bundled);
    folder.write("config.json", r#"{"ffn_dim": 224, "num_heads": 2}"#);

    let (set, flags) = (Set::own(), "--sampler renoise --sigmas 1,0.757,0.522");
    let mut bare = set.generate(&file);
    bare.flag("-o", folder.join("v.y4m")).refuses(&[flags]);
    bare.flags("--steps 1 --schedule fp32")
        .warns(&["the sampler is Euler's", flags]);
    let latent = set.latent(&file, &format!("--schedule fp32 {flags}"));
    assert_close("latent", &latent, &set.expected("latent"));
}

#[test]
fn gates_must_be_whole_and_in_every_block() {
    for missing in [format!("blocks.0.{GATE}"), format!("1.{GATE}.bias")] {
        let partial = folder_of(&without(&gated(), &missing));
        assert_not_converted(&[&partial], &["each with FastWan's gate", &missing]);
    }
}

/// Of rank 2, on the gate of block 1, and on its bias.
fn gate_lora(folder: &Folder) -> (PathBuf, Tensors) {
    let mut rng = Rng::new(5);
    let [down, up, bias] = [256, 256, 128].map(|len| rng.gaussians(len, 0.0, 0.3));
    let (layer, mut merged) = (format!("blocks.1.{GATE}"), gated());
    let weights = &mut merged.get_mut(&format!("{layer}.weight")).unwrap().values;
    for (at, weight) in weights.iter_mut().enumerate() {
        let (output, input) = (at / 128, at % 128);
        *weight += up[2 * output] * down[input] + up[2 * output + 1] * down[128 + input];
    }
    let biases = &mut merged.get_mut(&format!("{layer}.bias")).unwrap().values;
    (biases.iter_mut().zip(&bias)).for_each(|(value, change)| *value += change);
    let lora = [
        ("lora_A.weight", Tensor::new(&[2, 128], down)),
        ("lora_B.weight", Tensor::new(&[128, 2], up)),
        ("diff_b", Tensor::new(&[128], bias)),
    ];
    let lora = lora.map(|(ending, tensor)| (format!("{layer}.{ending}"), tensor));
    (folder.save("gate.safetensors", &lora.into()), merged)
}

#[test]
fn a_lora_changes_the_gate_of_a_checkpoint_and_of_an_artifact() {
    let (model, folder) = (checkpoint(), Folder::new());
    let (lora, merged) = gate_lora(&folder);
    let artifact = folder.write("fastwan.hvd", converted(&[&model]));
    let generate = |path: &Path| {
        let mut command = speck("generate --schedule fp32", path, &folder);
        command.flag("--text-encoder", &model);
        command
    };
    let [expected, _] = generate(&folder_of(&merged)).generates();
    let [latent, _] = generate(&model).flag("--lora", &lora).generates();
    assert_close("merged", &latent, &expected);

    let [latent, _] = generate(&artifact).flag("--lora", &lora).generates();
    let [unchanged, _] = generate(&artifact).generates();
    let [error, effect] = [latent, unchanged].map(|it| relative_l2(&it, &expected));
    assert!(
        error < bounds::LATENT_GPU && effect > 5.0 * error,
        "{error} beside {effect}"
    );
    let mut added = generate(&artifact);
    added.flag("--lora", &lora).flags("-o v.y4m");
    added.warns(&["rounded into the INT8 weights", GATE]);

    let plain = folder_of(&without(&gated(), GATE));
    assert_not_converted(
        &[&plain, &"--lora", &lora],
        &["FastWan's gates", "has none"],
    );
}

#[test]
fn adapters_that_are_added_to_an_artifact_leave_its_gates_alone() {
    let (folder, factor) = (Folder::new(), |shape| Tensor::filled(shape, 0.1));
    let lora = [("A", &[2, 128]), ("B", &[128, 2])].map(|(name, shape)| {
        (
            format!("blocks.0.attn1.to_v.lora_{name}.weight"),
            factor(shape),
        )
    });
    let lora = folder.save("lora.safetensors", &lora.into());
    let artifact = folder.write("fastwan.hvd", converted(&[&checkpoint()]));
    let widened = converted(&[&artifact, &"--lora", &lora]);
    let [before, after] =
        [read(&artifact), widened].map(|it| Model::from_artifact_bytes(it).unwrap());
    assert!(after.layout().shape().ranks != before.layout().shape().ranks);
    let end = (before.layout())
        .vector(heterovdiff_layout::BlockVector::GateBias)
        .end;
    assert!(block(&after, 0)[..end] == block(&before, 0)[..end]);
    assert_eq!(after.sparsity(), 0.8);
}

/// The checkpoint that `tests/golden/version-4.hvd.gz` was converted from.
fn micro() -> Folder {
    let (folder, _) = MICRO.write();
    let denoiser = folder.join("transformer");
    let plain = |name: &str| (!name.contains("lora")).then(|| name.replace(".base_layer", ""));
    let mut tensors = renamed(&load(&denoiser), plain);
    let copy = |name: &str| (name.contains("attn2.to_q")).then(|| name.replace("attn2.to_q", GATE));
    tensors.extend(renamed(&tensors, copy));
    fs::remove_file(denoiser.join(WEIGHTS)).unwrap();
    folder.save(&format!("transformer/{WEIGHTS}"), &tensors);
    folder.write("model_index.json", DMD_INDEX);
    folder
}

/// That file is never regenerated: every later release must open it.
#[test]
fn a_version_4_artifact_still_has_its_gates_and_its_sparsity() {
    let (checkpoint, bytes) = (micro(), unpacked("tests/golden/version-4.hvd.gz"));
    let artifact = checkpoint.write("old.hvd", &bytes);
    let report = command(&[&"inspect", &artifact, &"--json"]).prints_json();
    let facts = ["format_version", "gated", "sparsity"].map(|key| &report[key]);
    assert_eq!(json!(facts), json!([4, true, 0.8]));

    let latent = |model: &Path, flags| {
        let mut command =
            heterovdiff("generate --frames 1 --width 208 --height 16 --schedule fp32");
        command.flag("--embeds", Golden::small().expected_file());
        let [latent, _] = command.flag("--model", model).flags(flags).generates();
        latent
    };
    let expected = latent(&checkpoint, "");
    let [error, effect] =
        ["", "--sparsity 0"].map(|it| relative_l2(&latent(&artifact, it), &expected));
    assert!(
        error < bounds::LATENT_NPU && effect > 3.0 * error,
        "{error} beside {effect}"
    );

    for (field, value, reason) in [
        ("/sparsity", json!(1), "sparsity"),
        ("/sparsity", json!(-0.5), "sparsity"),
        ("/denoiser/gated", json!("yes"), "manifest"),
    ] {
        let edited = with_manifest(&bytes, |all| *all.pointer_mut(field).unwrap() = value);
        let error = Model::from_artifact_bytes(edited).unwrap_err();
        assert_mentions(&error.to_string(), &["damaged", reason]);
    }
}
