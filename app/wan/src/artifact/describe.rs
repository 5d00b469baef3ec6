//! What `inspect` reports.

use std::fmt;
use std::iter::{once, repeat};

use serde::Serialize;

use super::format::Section;
use crate::error::excerpt;
use crate::{Model, Result, Sampler, Sampling};

/// A summary of a model. It prints as a table and serialises as an object.
#[derive(Clone, Debug, Serialize)]
pub struct Description {
    kind: &'static str,
    blocks: usize,
    heads: u32,
    head_dim: u32,
    dim: usize,
    ffn: u32,
    text_dim: usize,
    experts: usize,
    adapter_rank: u32,
    gated: bool,
    sparsity: f64,
    block_bytes: usize,
    all_block_bytes: u64,
    sampler: Option<Sampler>,
    timesteps: Option<Vec<f32>>,
    guidance: Option<f32>,
    calibrated: bool,
    #[serde(flatten)]
    file: Option<FileFacts>,
}

#[derive(Clone, Debug, Serialize)]
struct FileFacts {
    format_version: u32,
    generator: String,
    file_bytes: u64,
    /// Opening an artifact checks all of it, so there is no description of an unverified one.
    verified: bool,
    /// The decoder's layers that have more than 8 bits.
    refined_layers: Vec<String>,
    sections: Vec<Section>,
}

impl Model {
    /// Its sizes and schedule, and an artifact's sections.
    ///
    /// # Errors
    /// If the schedule's layers, or an artifact's decoder, cannot be read.
    pub fn describe(&self) -> Result<Description> {
        if self.is_artifact() {
            self.decoder()?;
        }
        let own = self
            .has_own_schedule()
            .then(|| self.schedule(&Sampling::default()));
        let (schedule, config) = (own.transpose()?, &self.config);
        let ranks = config.ranks.into_iter().flatten();
        Ok(Description {
            kind: if self.is_artifact() {
                "artifact"
            } else {
                "checkpoint"
            },
            blocks: config.blocks,
            heads: config.heads,
            head_dim: config.head_dim,
            dim: config.dim(),
            ffn: config.ffn,
            text_dim: config.text_dim,
            experts: config.experts,
            adapter_rank: ranks.max().unwrap_or(0),
            gated: config.gated,
            sparsity: self.sparsity(),
            block_bytes: self.layout().bytes(),
            all_block_bytes: (self.layout().bytes() * config.blocks) as u64,
            sampler: schedule.as_ref().map(|schedule| schedule.sampler),
            guidance: schedule.as_ref().map(|schedule| schedule.guidance),
            timesteps: schedule.map(|own| own.steps.iter().map(|step| step.timestep).collect()),
            calibrated: self.is_calibrated(),
            file: self.artifact.as_ref().map(|artifact| FileFacts {
                format_version: artifact.version,
                generator: excerpt(&artifact.manifest.generator, 80),
                file_bytes: artifact.file.len(),
                verified: true,
                refined_layers: artifact.manifest.refined_layers.clone(),
                sections: artifact.manifest.sections.clone(),
            }),
        })
    }
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: &dyn fmt::Display| writeln!(f, "{name:<17}{value}");
        if let Some(file) = &self.file {
            let (version, size) = (file.format_version, mebibytes(file.file_bytes));
            let format = format!("format version {version}, {size}, by {}", file.generator);
            row("artifact", &format)?;
            let sections = file.sections.len();
            row("checksums", &format!("all {sections} sections verified"))?;
            for section in &file.sections {
                if !section.name.starts_with("block.") {
                    row(&excerpt(&section.name, 40), &mebibytes(section.bytes))?;
                }
            }
            if file.refined_layers.is_empty() {
                row("refined layers", &"none")?;
            }
            let labels = once("refined layers").chain(repeat(""));
            for (label, name) in labels.zip(&file.refined_layers) {
                row(label, &excerpt(name, 80))?;
            }
        } else {
            row(
                "checkpoint",
                &"every tensor has the name and shape it should",
            )?;
        }
        let size = mebibytes(self.all_block_bytes);
        row("blocks", &format!("{}, {size} as INT8", self.blocks))?;
        let width = format!("{} ({} heads of {})", self.dim, self.heads, self.head_dim);
        row("width", &width)?;
        row("feed-forward", &self.ffn)?;
        row("text width", &self.text_dim)?;
        row("experts", &self.experts)?;
        row("adapter rank", &self.adapter_rank)?;
        row("gates", &if self.gated { "FastWan's" } else { "none" })?;
        row("sparsity", &self.sparsity)?;
        match self.calibrated {
            true => row("static scales", &"calibrated")?,
            false => row("static scales", &"none")?,
        }
        let (Some(timesteps), Some(guidance)) = (&self.timesteps, self.guidance) else {
            return row("timesteps", &"none of its own: give --steps or --sigmas");
        };
        let timesteps: Vec<String> = timesteps.iter().map(|t| format!("{t:.0}")).collect();
        row("sampler", &self.sampler.unwrap_or_default())?;
        row("timesteps", &timesteps.join(" "))?;
        row("guidance", &guidance)
    }
}
