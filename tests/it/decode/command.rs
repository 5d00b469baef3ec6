//! `decode` and `bench decode`.

use std::fs;

use heterovdiff_reference::bounds::{DECODER_GPU_DB, DECODER_NPU_DB};

use super::{CPU, MODEL, VAE, at_least, decode, video_of};
use crate::checkpoints::converted;
use crate::support::*;

#[test]
fn an_artifact_decodes_as_its_checkpoint_does() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let artifact = folder.write("model.hvd", converted(&[&golden.checkpoint()]));
    let mut as_vae = decode(&golden);
    as_vae
        .flag("--vae", &artifact)
        .flag("-o", folder.join("v.y4m"));
    as_vae.refuses(&["is an artifact"]);
    let from_artifact = |flags| {
        let mut command = heterovdiff("decode --tensor step5.latent");
        command
            .flag("--latent", golden.expected_file())
            .flag("--model", &artifact);
        video_of(command.flags(flags)).0
    };
    assert!(from_artifact(MODEL) == video_of(decode(&golden).flags(MODEL)).0);
    at_least(
        DECODER_NPU_DB,
        "INT8 weights",
        &from_artifact(CPU),
        &golden.expected("video"),
    );
}

#[test]
fn bad_input_is_refused_and_leaves_no_file() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let (latent, usual) = (folder.join("z.safetensors"), [1, 16, 1, 2, 2]);
    for (shape, value, flags, reason) in [
        ([1, 4, 1, 2, 2], 0.0, "-o v.y4m", "[1, 4, 1, 2, 2]"),
        (usual, f32::NAN, "-o v.y4m", "not finite"),
        (usual, 1e9, &format!("-o v.y4m {MODEL}"), "too large"),
        (usual, 0.0, "-o z.safetensors", "is the input"),
        (usual, 0.0, "-o v.y4m --memory 800", "unit"),
        (usual, 0.0, "-o v.y4m --memory 1K", "needs at least"),
        (usual, 0.0, "-o v.y4m --decode-on gpu --gpu none", "no GPU"),
        (usual, 0.0, "-o v.y4m --taehv z.safetensors", "neither"),
    ] {
        write_tensor(
            &latent,
            "latent",
            &shape,
            &vec![value; shape.iter().product()],
        );
        let mut command = golden.command("decode --latent z.safetensors");
        command.flags(flags).current_dir(&folder).refuses(&[reason]);
    }
    assert_eq!(names(&folder).len(), 1);
}

#[test]
fn no_output_replaces_the_weights_in_a_named_folder() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let weights = read(&golden.checkpoint().join(VAE));
    let [own, other] = ["model.safetensors", "v.safetensors"].map(|name| folder.join(name));
    fs::write(&own, &weights).unwrap();
    let elsewhere = Folder::new();
    let mut generate = golden.generate_speck(&elsewhere, 1);
    generate.flags("--schedule fp32");
    for mut command in [decode(&golden), generate] {
        command.flag("--vae", &folder).flag("-o", &own);
        command.refuses(&["a part of the model"]);
    }
    assert!(read(&own) == weights);
    // So are weights that a download has left incomplete, or whose header starts with a space.
    let header_bytes = u64::from_le_bytes(*weights.first_chunk().unwrap());
    let padded = [&(header_bytes + 1).to_le_bytes(), &b" "[..], &weights[8..]].concat();
    for bytes in [&weights[..100], &weights[..weights.len() / 2], &padded] {
        let unusual = folder.write("more/unusual.safetensors", bytes);
        let mut command = decode(&golden);
        command.flag("--vae", &folder).flag("-o", &unusual);
        command.refuses(&["a part of the model"]);
    }
    // The second run replaces the first one's video.
    for _ in 0..2 {
        let mut command = decode(&golden);
        command.flag("--vae", &folder).flag("-o", &other).succeeds();
    }
}

#[test]
fn the_benchmark_checks_its_answer() {
    let line = "bench decode --json --repeats 1 --frames 1 --width 16 --height 16 --base-dim 8";
    let measured = &heterovdiff(line).prints_json()["tilings"][0];
    assert!(measured["psnr_db"].number() >= DECODER_GPU_DB);
}
