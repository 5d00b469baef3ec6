//! Writes an artifact in one pass, with one block in memory at a time.

use std::ops::ControlFlow;
use std::path::Path;

use heterovdiff_layout::BlockVector;

use super::format::{self, Header, Manifest, PAGE, Section, StoredSchedule, StoredStep};
use crate::decoder::Decoder;
use crate::error::check_len;
use crate::files::{Output, tensor_header};
use crate::{Error, Model, Result, Sampling, Schedule};

/// What an artifact holds besides the model's weights.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The schedule and the sparsity to store. A model with no steps of its own may go without.
    pub sampling: Sampling,
    /// For each block, the quantisation scale of each projection's input. `None` keeps an artifact's.
    pub static_scales: Option<Vec<[f32; 10]>>,
}

impl Model {
    /// Writes the model as an artifact, by rename. `progress` hears how many blocks are done, and
    /// may stop the work.
    ///
    /// # Errors
    /// If the model has no decoder, a weight is not finite, or the file cannot be written; or
    /// [`Error::Cancelled`].
    pub fn write_artifact(
        &self,
        path: impl AsRef<Path>,
        options: &ConvertOptions,
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Result<()> {
        if let Some(scales) = &options.static_scales {
            self.check_static_scales(scales)?;
        }
        options.sampling.validate()?;
        let no_steps = Sampling {
            sparsity: options.sampling.sparsity,
            ..Sampling::default()
        };
        let wanted = self.has_own_schedule() || options.sampling != no_steps;
        let schedule = wanted
            .then(|| self.schedule(&options.sampling))
            .transpose()?;
        let mut writer = SectionWriter::create(path.as_ref())?;
        // The decoder goes first, so that a fault in it shows before the long part.
        let decoder = self.decoder()?;
        write_decoder(&mut writer, &decoder)?;
        self.write_tensors(&mut writer, schedule.as_ref())?;
        let mut region = self.empty_region();
        for index in 0..self.blocks() {
            let region: &mut [u8] = bytemuck::cast_slice_mut(&mut region);
            self.fill_block(index, region)?;
            if let Some(scales) = &options.static_scales {
                let stored = &mut region[self.layout().vector(BlockVector::StaticScales)];
                stored.copy_from_slice(bytemuck::bytes_of(&scales[index]));
            }
            writer.write(region)?;
            writer.end_section(&format::block_section(index))?;
            if progress(index + 1).is_break() {
                return Err(Error::Cancelled);
            }
        }
        let manifest = Manifest {
            generator: concat!("heterovdiff ", env!("CARGO_PKG_VERSION")).into(),
            denoiser: self.config.clone(),
            calibrated: options.static_scales.is_some() || self.is_calibrated(),
            loras: self.knows_its_loras().then(|| self.loras_to_store()),
            refined_layers: decoder.refined_layers().to_vec(),
            declared: self.declared.clone(),
            sparsity: self.chosen_sparsity(&options.sampling),
            schedule: schedule.as_ref().map(stored),
            sections: Vec::new(),
        };
        // The lowest version that says it all. Up to 2, the decoder's own has risen with it.
        let version = match schedule {
            _ if self.config.gated || manifest.sparsity > 0.0 => 4,
            Some(schedule) if !schedule.sampler.is_euler() => 3,
            _ => decoder.program().stored_version(),
        };
        writer.finish(manifest, version)
    }

    /// Whether its blocks hold [`BlockVector::StaticScales`]. Adding a LoRA drops them.
    #[must_use]
    pub fn is_calibrated(&self) -> bool {
        self.artifact
            .as_ref()
            .is_some_and(|artifact| artifact.manifest.calibrated && self.added.is_none())
    }

    fn check_static_scales(&self, scales: &[[f32; 10]]) -> Result<()> {
        check_len("static scales", self.blocks(), scales.len())?;
        let is_usable = |scale: &f32| scale.is_normal() && *scale > 0.0;
        match scales.iter().position(|block| !block.iter().all(is_usable)) {
            None => Ok(()),
            Some(block) => bail!("the static scales of block {block} must be finite and above 0"),
        }
    }

    fn write_tensors(&self, writer: &mut SectionWriter, schedule: Option<&Schedule>) -> Result<()> {
        const ROW_BAND: usize = 1024;
        let outer = self.config.outer_tensors();
        let steps = schedule.map_or(&[][..], |schedule| &schedule.steps);
        let mut all = outer.clone();
        if schedule.is_some() {
            all.extend(format::schedule_tensors(steps.len(), self.config.dim()));
        }
        writer.write(&tensor_header(&all, None))?;
        for (name, shape) in &outer {
            for first in (0..shape[0]).step_by(ROW_BAND) {
                let rows = first..shape[0].min(first + ROW_BAND);
                let rows = self.tensors.read_rows(name, rows)?;
                writer.write(bytemuck::cast_slice(&rows))?;
            }
        }
        let embeddings = steps.iter().map(|step| &step.embedding);
        for values in embeddings.chain(steps.iter().map(|step| &step.modulation)) {
            writer.write(bytemuck::cast_slice(values))?;
        }
        writer.end_section(format::TENSORS)
    }
}

fn write_decoder(writer: &mut SectionWriter, decoder: &Decoder) -> Result<()> {
    writer.write(&decoder.program().to_bytes())?;
    writer.end_section(format::DECODER_PROGRAM)?;
    (decoder.stored_weights()?).stream(|chunk| writer.write(chunk))?;
    writer.end_section(format::DECODER_WEIGHTS)
}

fn stored(schedule: &Schedule) -> StoredSchedule {
    let steps = schedule.steps.iter().map(|step| StoredStep {
        sigma: Some(step.sigma),
        timestep: step.timestep,
        delta: step.delta,
        expert: step.expert as usize,
    });
    StoredSchedule {
        sampler: schedule.sampler,
        guidance: schedule.guidance,
        steps: steps.collect(),
    }
}

/// Keeps the table of sections as their bytes go by.
struct SectionWriter {
    output: Output,
    sections: Vec<Section>,
    section_start: u64,
    position: u64,
    hasher: crc32fast::Hasher,
}

impl SectionWriter {
    fn create(path: &Path) -> Result<Self> {
        let mut output = Output::create(path)?;
        output.write(&[0; PAGE as usize])?;
        Ok(Self {
            output,
            sections: Vec::new(),
            section_start: PAGE,
            position: PAGE,
            hasher: crc32fast::Hasher::new(),
        })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.position += bytes.len() as u64;
        self.output.write(bytes)
    }

    /// Names what was written since the last section, and pads it.
    fn end_section(&mut self, name: &str) -> Result<()> {
        let bytes = self.position - self.section_start;
        self.write(&vec![0; (bytes.next_multiple_of(PAGE) - bytes) as usize])?;
        self.sections.push(Section {
            name: name.to_owned(),
            offset: std::mem::replace(&mut self.section_start, self.position),
            bytes,
            crc32: std::mem::take(&mut self.hasher).finalize(),
        });
        Ok(())
    }

    fn finish(mut self, mut manifest: Manifest, version: u32) -> Result<()> {
        manifest.sections = self.sections;
        let json = serde_json::to_vec(&manifest).expect("names and numbers are valid JSON");
        let mut header = Header {
            magic: format::MAGIC,
            version,
            manifest_crc32: crc32fast::hash(&json),
            manifest_offset: self.position,
            manifest_bytes: json.len() as u32,
            crc32: 0,
        };
        header.crc32 = header.checksum();
        self.output.write(&json)?;
        self.output.rewind()?;
        self.output.write(bytemuck::bytes_of(&header))?;
        self.output.finish()
    }
}
