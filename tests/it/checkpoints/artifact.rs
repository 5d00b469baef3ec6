//! The artifact: what it holds, what damage does, and the sample of format version 1.

use std::io::Read;
use std::ops::ControlFlow;

use heterovdiff::wan::{ConvertOptions, Model};
use heterovdiff_reference::metrics::{psnr, relative_l2};
use heterovdiff_reference::{Rng, bounds};
use serde_json::{Value, json};

use super::sampling::generate;
use super::synthetic::MICRO;
use super::{assert_refused, block, command, converted, static_scales};
use crate::support::*;

/// Written by release 0.1.0. It is never regenerated: every later release must open it.
fn version_1() -> Vec<u8> {
    unpacked("tests/golden/version-1.hvd.gz")
}

pub fn unpacked(path: &str) -> Vec<u8> {
    let packed = read(&in_repository(path));
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(&packed[..])
        .read_to_end(&mut bytes)
        .unwrap();
    bytes
}

fn version_1_model() -> Model {
    Model::from_artifact_bytes(version_1()).unwrap()
}

/// Edits the manifest and restates the header, by `docs/artifact.md` alone.
pub fn with_manifest(artifact: &[u8], edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let offset = u64::from_le_bytes(artifact[16..24].try_into().unwrap()) as usize;
    let mut manifest = serde_json::from_slice(&artifact[offset..]).unwrap();
    edit(&mut manifest);
    let manifest = manifest.to_string().into_bytes();
    let mut edited = [&artifact[..offset], &manifest].concat();
    edited[12..16].copy_from_slice(&crc32fast::hash(&manifest).to_le_bytes());
    edited[24..28].copy_from_slice(&(manifest.len() as u32).to_le_bytes());
    let checksum = crc32fast::hash(&edited[..28]);
    edited[28..32].copy_from_slice(&checksum.to_le_bytes());
    edited
}

#[test]
fn a_version_1_artifact_still_gives_its_checkpoints_video() {
    let (checkpoint, _) = MICRO.write();
    let artifact = checkpoint.write("old.hvd", version_1());
    let report = command(&[&"inspect", &artifact, &"--json"]).prints_json();
    assert_eq!(report["format_version"], 1);
    assert_eq!(report["verified"], true);
    assert_eq!(
        report["timesteps"],
        json!([1000.0, 992.0, 982.0, 949.0, 905.0, 810.0])
    );

    let [expected, actual] = [&*checkpoint, &artifact].map(|model| {
        let embeds = Golden::small().expected_file();
        generate(&model, &[]).flag("--embeds", embeds).generates()
    });
    let error = relative_l2(&actual[0], &expected[0]);
    let decibels = psnr(&actual[1], &expected[1]);
    assert!(
        error < bounds::LATENT_NPU && decibels > bounds::DECODER_GPU_DB,
        "{error}, {decibels} dB"
    );
}

#[test]
fn an_artifact_holds_what_its_checkpoint_gives() {
    let (folder, path) = (Folder::new(), Golden::small().checkpoint());
    let bytes = converted(&[&path]);
    let file = folder.write("model.hvd", &bytes);
    let (checkpoint, artifact) = (Model::open(path).unwrap(), Model::open(&file).unwrap());
    assert!(
        (0..checkpoint.blocks()).all(|index| block(&artifact, index) == block(&checkpoint, index))
    );
    assert_eq!(own_schedule(&artifact), own_schedule(&checkpoint));
    assert!(converted(&[&file]) == bytes);

    let report = command(&[&"inspect", &file, &"--json"]).prints_json();
    for section in report["sections"].items() {
        assert_eq!(section["offset"].number() % 16384.0, 0.0);
    }
    // No layer needs more bits, so the first release can read it.
    assert_eq!(report["format_version"], 1);
    command(&[&"inspect", &file]).prints(&["all 7 sections verified", "refined layers   none"]);
}

#[test]
fn static_scales_are_stored_and_kept() {
    let folder = Folder::new();
    let (model, file) = (version_1_model(), folder.join("model.hvd"));
    let (mut options, go_on) = (ConvertOptions::default(), |_| ControlFlow::Continue(()));
    options.static_scales = Some(vec![[0.5; 10], [0.0; 10]]);
    assert!(model.write_artifact(&file, &options, go_on).is_err());
    options.static_scales = Some(vec![[0.5; 10], [0.25; 10]]);
    model.write_artifact(&file, &options, go_on).unwrap();

    let copy = Model::from_artifact_bytes(converted(&[&file])).unwrap();
    assert!(copy.is_calibrated() && !model.is_calibrated());
    assert_eq!(static_scales(&copy, 1), [0.25; 10]);
}

#[test]
fn a_cancelled_conversion_leaves_nothing() {
    let folder = Folder::new();
    let model = version_1_model();
    let stop = |_| ControlFlow::Break(());
    let outcome = model.write_artifact(folder.join("model.hvd"), &ConvertOptions::default(), stop);
    assert!(matches!(outcome, Err(heterovdiff::wan::Error::Cancelled)));
    assert_eq!(names(&folder).len(), 0);
}

#[test]
fn an_artifact_needs_its_folder_and_never_replaces_one() {
    let (folder, model) = (Folder::new(), Golden::small().model());
    for (name, reason) in [
        ("absent/model.hvd", "no folder"),
        (".", "not a regular file"),
    ] {
        let go_on = |_| ControlFlow::Continue(());
        let outcome = model.write_artifact(folder.join(name), &Default::default(), go_on);
        assert_mentions(&outcome.unwrap_err().to_string(), &[reason]);
    }
    assert!(names(&folder).is_empty());
}

#[test]
fn any_flipped_bit_and_any_cut_is_refused() {
    let (whole, mut rng) = (version_1(), Rng::new(1));
    let (header, manifest) = (0..40, whole.len() - 40..whole.len());
    let anywhere: Vec<usize> = (0..200).map(|_| rng.below(whole.len())).collect();
    for at in header.chain(manifest).chain(anywhere) {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << rng.below(8);
        assert!(
            Model::from_artifact_bytes(flipped).is_err(),
            "a bit of byte {at}"
        );
        assert!(
            Model::from_artifact_bytes(whole[..at].to_vec()).is_err(),
            "a cut at {at}"
        );
    }
}

#[test]
fn damage_is_named() {
    let (folder, whole) = (Folder::new(), version_1());
    let refused = |bytes: &[u8], words: &[&str]| {
        assert_refused(
            &command(&[&"inspect", &folder.write("model.hvd", bytes)]),
            words,
        );
    };
    let with_byte = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    refused(&with_byte(8, 5), &["format version 5", "newer"]);
    refused(
        &with_byte(whole.len() - 20_000, 0x80),
        &["block.1", "checksum"],
    );
    refused(&whole[..whole.len() / 2], &["truncated"]);
    refused(&[&whole[..], b"\n"].concat(), &["too long"]);
    for (field, value, reason) in [
        ("/denoiser/blocks", json!(u64::MAX), "1 to 256 blocks"),
        ("/denoiser/blocks", json!(3), "no section block.2"),
        ("/denoiser/heads", json!(u32::MAX), "damaged"),
        ("/denoiser/ffn", json!(32768), "a block's size"),
        ("/denoiser/text_dim", json!(16384), "shape"),
        ("/sections/1/bytes", json!(u64::MAX), "out of place"),
        ("/sections/2/offset", json!(0), "out of place"),
        ("/schedule/steps/0/expert", json!(2), "schedule"),
    ] {
        refused(
            &with_manifest(&whole, |manifest| {
                *manifest.pointer_mut(field).unwrap() = value
            }),
            &[reason],
        );
    }
}

#[test]
fn a_key_from_a_later_release_is_ignored() {
    let extended = with_manifest(&version_1(), |manifest| manifest["later"] = json!({"a": 1}));
    assert_eq!(Model::from_artifact_bytes(extended).unwrap().blocks(), 2);
}

#[test]
fn a_block_that_changes_after_opening_is_caught() {
    let (folder, mut bytes) = (Folder::new(), version_1());
    let model = Model::open(folder.write("model.hvd", &bytes)).unwrap();
    let at = bytes.len() - 20_000;
    bytes[at] ^= 1;
    folder.write("model.hvd", bytes);
    let error = model
        .fill_block(1, &mut vec![0; model.layout().bytes()])
        .unwrap_err();
    assert!(error.to_string().contains("checksum"), "{error}");
}
