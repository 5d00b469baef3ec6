//! The artifact reader, and all that a job then asks of the model.
//!
//! Checksums would stop every mutation, and most of a file is weights that nothing parses. So an
//! input replaces one parsed part of the version 1 sample, and the checksums are then made right.

#![no_main]

mod frugal;
mod seeds;

use std::io::Read;
use std::ops::Range;
use std::sync::LazyLock;

use heterovdiff_wan::{Clip, Embeddings, Model, Result, Sampling};
use serde_json::Value;

const PAGE: usize = 16 << 10;
const HEADER_BYTES: usize = 32;
/// An input's first byte says what the rest replaces.
const WHOLE_FILE: u8 = 0;
const HEADER: u8 = 1;
const MANIFEST: u8 = 2;
const TENSOR_INDEX: u8 = 3;
const DECODER_PROGRAM: u8 = 4;

struct Sample {
    /// Up to the manifest.
    body: Vec<u8>,
    manifest: Value,
}

static SAMPLE: LazyLock<Sample> = LazyLock::new(|| {
    let packed = include_bytes!("../../golden/version-1.hvd.gz");
    let mut body = Vec::new();
    flate2::read::GzDecoder::new(&packed[..])
        .read_to_end(&mut body)
        .unwrap();
    let manifest = body.split_off(bytemuck::pod_read_unaligned::<u64>(&body[16..24]) as usize);
    let manifest = serde_json::from_slice(&manifest).unwrap();
    Sample { body, manifest }
});

fn extent(section: &Value) -> Option<Range<usize>> {
    let [offset, bytes] = ["offset", "bytes"].map(|key| section[key].as_u64());
    Some(offset? as usize..offset?.checked_add(bytes?)? as usize)
}

fn section_index(name: &str) -> usize {
    let sections = SAMPLE.manifest["sections"].as_array().unwrap();
    sections
        .iter()
        .position(|section| section["name"] == name)
        .unwrap()
}

fn section(name: &str) -> Range<usize> {
    extent(&SAMPLE.manifest["sections"][section_index(name)]).unwrap()
}

fn tensor_index() -> Range<usize> {
    let start = section("tensors").start + 8;
    start..start + bytemuck::pod_read_unaligned::<u64>(&SAMPLE.body[start - 8..start]) as usize
}

fn valid_inputs() -> [Vec<u8>; 5] {
    let manifest = SAMPLE.manifest.to_string();
    let rebuilt = build(MANIFEST, manifest.as_bytes());
    let parts = [
        (WHOLE_FILE, &SAMPLE.body[..2 * HEADER_BYTES]),
        (HEADER, &rebuilt[..HEADER_BYTES]),
        (MANIFEST, manifest.as_bytes()),
        (TENSOR_INDEX, &SAMPLE.body[tensor_index()]),
        (DECODER_PROGRAM, &SAMPLE.body[section("decoder.program")]),
    ];
    parts.map(|(part, bytes)| [&[part], bytes].concat())
}

/// Returns how many bytes fitted.
fn overwrite(target: &mut [u8], bytes: &[u8], padding: u8) -> usize {
    let len = bytes.len().min(target.len());
    target.fill(padding);
    target[..len].copy_from_slice(&bytes[..len]);
    len
}

fn seal_sections(body: &[u8], mut manifest: Value) -> Vec<u8> {
    let sections = manifest.get_mut("sections").and_then(Value::as_array_mut);
    for section in sections.into_iter().flatten().take(16) {
        let padded = extent(section)
            .and_then(|at| body.get(at.start..at.end.checked_next_multiple_of(PAGE)?));
        if let Some(padded) = padded {
            section["crc32"] = crc32fast::hash(padded).into();
        }
    }
    manifest.to_string().into_bytes()
}

fn build(part: u8, bytes: &[u8]) -> Vec<u8> {
    let (mut file, mut manifest) = (SAMPLE.body.clone(), Some(SAMPLE.manifest.clone()));
    match part {
        HEADER => {}
        MANIFEST => manifest = serde_json::from_slice(bytes).ok(),
        TENSOR_INDEX => _ = overwrite(&mut file[tensor_index()], bytes, b' '),
        DECODER_PROGRAM => {
            let start = section("decoder.program").start;
            let len = overwrite(&mut file[start..][..PAGE], bytes, 0);
            let sections = &mut manifest.as_mut().unwrap()["sections"];
            sections[section_index("decoder.program")]["bytes"] = len.into();
        }
        _ => return bytes.to_vec(),
    }
    let manifest = manifest.map_or_else(|| bytes.to_vec(), |json| seal_sections(&file, json));
    file[12..16].copy_from_slice(&crc32fast::hash(&manifest).to_le_bytes());
    file[24..28].copy_from_slice(&(manifest.len() as u32).to_le_bytes());
    if part == HEADER {
        overwrite(&mut file[..HEADER_BYTES], bytes, 0);
    }
    let checksum = crc32fast::hash(&file[..28]);
    file[28..32].copy_from_slice(&checksum.to_le_bytes());
    file.extend(manifest);
    file
}

fn exercise(file: Vec<u8>, part: u8) -> Result<()> {
    let model = Model::from_artifact_bytes(file)?;
    assert!(!model.describe()?.to_string().is_empty());
    let clip = Clip::new(5, 16, 16)?;
    if part == DECODER_PROGRAM {
        let decoder = model.decoder()?;
        return decoder.fill_weights(&mut vec![0; decoder.program().weights_len()]);
    }
    model.fill_block(model.blocks() - 1, &mut vec![0; model.layout().bytes()])?;
    let step = model.schedule(&Sampling::default())?.steps.pop().unwrap();
    model.context(step.expert, &Embeddings::new(model.text_dim(), Vec::new())?)?;
    let mut latent = clip.noise(0);
    let mut hidden = vec![0.0; clip.tokens() * model.layout().shape().dim()];
    model.embed_patches(clip, &latent, &mut hidden)?;
    model.add_velocity(clip, &step, &hidden, step.delta, &mut latent)
}

fn start() {
    let inputs = valid_inputs();
    // If the rebuilt sample did not open, the run would test nothing but a checksum.
    for input in &inputs[1..] {
        exercise(build(input[0], &input[1..]), input[0]).unwrap();
    }
    seeds::plant(inputs);
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
    if let [part, bytes @ ..] = input
        && let Err(error) = exercise(build(*part, bytes), *part)
    {
        let message = error.to_string();
        assert!(message.len() < 2000 && !message.contains('\n'), "{message}");
    }
});
