//! The header and the manifest.

use bytemuck::{Pod, Zeroable};
use heterovdiff_layout::REGION_ALIGN;
use serde::{Deserialize, Serialize};

use crate::Sampler;
use crate::config::{Config, Named};
use crate::digest::MergedLora;
use crate::schedule::Declared;

/// Like PNG's, it shows a transfer that changed line ends or dropped the top bit.
pub(super) const MAGIC: [u8; 8] = *b"\x89HVD\r\n\x1a\n";
/// The newest. Version 2 adds the decoder's refined layers, 3 the samplers other than Euler's, and 4
/// the gate and the sparsity.
pub(super) const VERSION: u32 = 4;
/// The header and every section are padded with zeros to a multiple of this.
pub(super) const PAGE: u64 = REGION_ALIGN as u64;

pub(super) const TENSORS: &str = "tensors";
pub(super) const DECODER_PROGRAM: &str = "decoder.program";
pub(super) const DECODER_WEIGHTS: &str = "decoder.weights";

pub(super) fn block_section(index: usize) -> String {
    format!("block.{index}")
}

/// The stored schedule's time embeddings and modulations.
pub(super) fn schedule_tensors(steps: usize, dim: usize) -> [Named; 2] {
    [
        ("schedule.embedding".into(), vec![steps, dim]),
        ("schedule.modulation".into(), vec![steps, 6, dim]),
    ]
}

/// The start of the file. Every version begins with `magic` and `version`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) magic: [u8; 8],
    pub(super) version: u32,
    pub(super) manifest_crc32: u32,
    pub(super) manifest_offset: u64,
    pub(super) manifest_bytes: u32,
    pub(super) crc32: u32,
}

impl Header {
    /// The value that belongs in `crc32`.
    pub(super) fn checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, crc32)])
    }
}

/// The JSON that ends the file. Readers ignore keys and sections that they do not know.
#[derive(Deserialize, Serialize)]
pub(crate) struct Manifest {
    pub(super) generator: String,
    pub(super) denoiser: Config,
    pub(super) calibrated: bool,
    /// The first release did not list them.
    pub(crate) loras: Option<Vec<MergedLora>>,
    /// The names of the decoder's refined layers, for people. Its program has the facts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) refined_layers: Vec<String>,
    #[serde(default, skip_serializing_if = "Declared::is_plain")]
    pub(crate) declared: Declared,
    /// Outside the schedule, which a model may lack.
    #[serde(default, skip_serializing_if = "is_dense")]
    pub(crate) sparsity: f64,
    pub(super) schedule: Option<StoredSchedule>,
    pub(super) sections: Vec<Section>,
}

fn is_dense(sparsity: &f64) -> bool {
    *sparsity == 0.0
}

#[derive(Deserialize, Serialize)]
pub(super) struct StoredSchedule {
    #[serde(default, skip_serializing_if = "Sampler::is_euler")]
    pub(super) sampler: Sampler,
    pub(super) guidance: f32,
    pub(super) steps: Vec<StoredStep>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct StoredStep {
    /// Earlier files have only the timestep.
    pub(super) sigma: Option<f32>,
    pub(super) timestep: f32,
    pub(super) delta: f32,
    pub(super) expert: usize,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Section {
    pub(super) name: String,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    /// Of the bytes and their padding.
    pub(super) crc32: u32,
}
