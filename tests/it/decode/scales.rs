//! Latents and tiny decoders that have the VAE's scale in place of the sampler's.

use std::{collections::HashMap, fs, path::Path, process::Command};

use heterovdiff_reference::bounds::DECODER_NPU_DB;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};

use super::{CPU, MODEL, at_least, video_of};
use crate::support::*;

type Latent = (Vec<usize>, Vec<f32>);

/// `change` gets each value with its channel's mean and deviation, which in the golden set are the
/// released VAE's.
fn rescaled((shape, values): Latent, change: fn(f32, f32, f32) -> f32) -> Latent {
    let config = json(&Golden::small().checkpoint().join("vae/config.json"));
    let changed = values.iter().enumerate().map(|(at, &value)| {
        let of = |key: &str| config[key][at * 16 / values.len()].number() as f32;
        change(value, of("latents_mean"), of("latents_std"))
    });
    (shape, changed.collect())
}

fn in_vae_scale(latent: Latent) -> Latent {
    rescaled(latent, |x, mean, deviation| x * deviation + mean)
}

fn save_as_comfy(path: &Path, (shape, values): &Latent, workflow: Option<String>) {
    let view = |shape, data| TensorView::new(Dtype::F32, shape, data).unwrap();
    let tensors = [
        (
            "latent_tensor",
            view(shape.clone(), bytemuck::cast_slice(values)),
        ),
        ("latent_format_version_0", view(vec![0], &[])),
    ];
    let notes = workflow.map(|text| HashMap::from([("prompt".into(), text)]));
    fs::write(path, safetensors::serialize(tensors, notes).unwrap()).unwrap();
}

fn decode(folder: &Folder, flags: &str) -> Command {
    let mut command = heterovdiff("decode");
    command.flags(flags).current_dir(folder);
    command
}

#[test]
fn a_comfy_latent_gets_the_vaes_scale_once() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let latent = in_vae_scale(tensor(&golden.expected_file(), "step5.latent"));
    save_as_comfy(&folder.join("z.latent"), &latent, None);
    let mut command = decode(&folder, "--latent z.latent --decode-on cpu");
    let video = video_of(command.flag("--model", golden.checkpoint())).0;
    assert_close(
        "VAE",
        &video,
        &video_of(super::decode(&golden).flags(CPU)).0,
    );
}

#[test]
fn the_workflow_or_the_flag_gives_a_latents_scale() {
    let (folder, expected) = (Folder::new(), tensor(&taehv(), "video").1);
    let (plain, path) = (tensor(&taehv(), "latent"), folder.join("z"));
    let scaled = in_vae_scale(plain.clone());
    let tiny = |flags: &str| {
        let mut command = decode(&folder, "--latent z --decode-on cpu");
        command.flag("--taehv", taehv()).flags(flags);
        command
    };
    // Each node feeds the next, but for a `SaveLatent`, which ends its chain.
    let workflow = |classes: &[&str]| {
        let nodes = classes.iter().enumerate().map(|(at, &class)| {
            let mut inputs = json!({ "samples": [(at as i32 - 1).to_string(), 0] });
            match class {
                "KSampler" => inputs = json!({ "is_changed": "NaN" }),
                "WanVideoLatentReScale" => inputs["direction"] = "wrapper_to_comfy".into(),
                _ => {}
            }
            (
                at.to_string(),
                json!({ "class_type": class, "inputs": inputs }),
            )
        });
        Some(
            Value::from_iter(nodes)
                .to_string()
                .replace("\"NaN\"", "NaN"),
        )
    };
    let (wrapper, saver) = ("WanVideoSampler", "SaveLatent");
    for (latent, workflow, flags, notice) in [
        (&scaled, None, "", "is ComfyUI's"),
        (
            &scaled,
            workflow(&[wrapper, "KSampler", saver]),
            "",
            "is ComfyUI's",
        ),
        (
            &scaled,
            workflow(&[wrapper, "WanVideoLatentReScale", saver]),
            "",
            "is ComfyUI's",
        ),
        (
            &plain,
            workflow(&["KSampler", wrapper, "TrimVideoLatent", saver]),
            "",
            "is from WanVideoWrapper",
        ),
        (&plain, None, "--latent-scale sampler", "CPU"),
    ] {
        save_as_comfy(&path, latent, workflow);
        tiny(flags).flags("-o v.safetensors").warns(&[notice]);
        assert_close(
            notice,
            &tensor(&folder.join("v.safetensors"), "video").1,
            &expected,
        );
    }
    save_as_comfy(
        &path,
        &plain,
        workflow(&[wrapper, saver, "KSampler", saver]),
    );
    tiny("-o v.mp4").refuses(&["both scales", "--latent-scale"]);

    // As musubi-tuner's cache names it, with no batch axis.
    write_tensor(&path, "latents_2x2x4_float32", &scaled.0[1..], &scaled.1);
    tiny("-o v.mp4").warns(&["latents_2x2x4_float32", "--latent-scale vae"]);
    assert_close(
        "found",
        &video_of(&mut tiny("--latent-scale vae")).0,
        &expected,
    );
    fs::copy(Golden::small().expected_file(), &path).unwrap();
    tiny("-o v.mp4").refuses(&["several that could be one", "--tensor"]);
}

/// PyTorch's video is of the latent as the network takes it, which for this name is the VAE's scale.
#[test]
fn lighttae_gets_the_vaes_scale_wherever_it_decodes() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let (latent, expected) = (tensor(&taehv(), "latent"), tensor(&taehv(), "video").1);
    folder.write("LightTAEW2_1", read(&taehv()));
    save_as_comfy(&folder.join("comfy"), &latent, None);
    let (shape, values) = rescaled(latent, |x, mean, deviation| (x - mean) / deviation);
    write_tensor(&folder.join("z"), "latent", &shape, &values);
    let video = |flags: &str, engine| video_of(decode(&folder, flags).flags(engine)).0;
    let light = "--taehv LightTAEW2_1 --latent z";
    assert_close("ours", &video(light, CPU), &expected);
    assert_close(
        "ComfyUI's",
        &video("--taehv LightTAEW2_1 --latent comfy", CPU),
        &expected,
    );
    at_least(DECODER_NPU_DB, "NPU", &video(light, MODEL), &expected);

    let said = ["warning: LightTAEW2_1 is lighttaew2_1"];
    let mut convert = heterovdiff("convert --vae LightTAEW2_1 -o m.hvd");
    convert
        .arg(golden.checkpoint())
        .current_dir(&folder)
        .warns(&said);
    at_least(
        DECODER_NPU_DB,
        "artifact",
        &video("--model m.hvd --latent z", CPU),
        &expected,
    );

    let generate = |flags: &str| {
        let mut command = golden.generate_speck(&folder, 0);
        command.flags("--prompt a --schedule fp32").flags(flags);
        command
    };
    generate("--taehv LightTAEW2_1 -o fast.mp4").warns(&said);
    generate("--preview LightTAEW2_1 --save-latent v.safetensors -o v.mp4").warns(&said);
    decode(&folder, "--taehv LightTAEW2_1 --latent v.safetensors")
        .flags(CPU)
        .flags("-o later.mp4")
        .warns(&said);
    let [fast, preview, later] =
        ["fast.mp4", "v.preview.mp4", "later.mp4"].map(|name| read(&folder.join(name)));
    assert!(fast == later && preview == later);

    folder.write("taew2_1", read(&taehv()));
    generate("--taehv taew2_1 -o fast.mp4 --resume").warns(&["making 1 of 1 videos again"]);
}

#[test]
fn a_tiny_decoder_that_could_be_either_stays_taew2_1_with_a_warning() {
    let (folder, bytes) = (Folder::new(), read(&taehv()));
    let mut tensors =
        HashMap::<_, _>::from_iter(SafeTensors::deserialize(&bytes).unwrap().tensors());
    let first = &tensors["decoder.1.weight"];
    let wide = Vec::from_iter(elements(first.data()).map(half::f16::to_f32));
    let wide = TensorView::new(
        Dtype::F32,
        first.shape().into(),
        bytemuck::cast_slice(&wide),
    );
    tensors.insert("decoder.1.weight".into(), wide.unwrap());
    let wide = safetensors::serialize(tensors, None).unwrap();
    for (name, bytes, is_doubted) in [
        ("tiny", &wide, true),
        ("taew2_1", &wide, false),
        ("tiny", &bytes, false),
    ] {
        folder.write(name, bytes);
        let mut command = decode(
            &folder,
            &format!("--taehv {name} --latent {name} -o v.safetensors"),
        );
        let [_, notices] = command.flags(CPU).exits_with(&[0]);
        assert_eq!(notices.contains("if it is lighttaew2_1"), is_doubted);
        let video = tensor(&folder.join("v.safetensors"), "video").1;
        assert_close(name, &video, &tensor(&taehv(), "video").1);
    }
}
