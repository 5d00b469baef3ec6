//! Opens an artifact, checking every byte before anything large is allocated.

use std::collections::HashSet;

use bytemuck::Zeroable;

use super::format::{
    self, Header, MAGIC, Manifest, PAGE, Section, StoredSchedule, StoredStep, VERSION,
};
use crate::config::Config;
use crate::files::{Blob, Tensors, refuse_foreign};
use crate::model::DecoderSource;
use crate::schedule::{TIMESTEPS_PER_SIGMA, check_sparsity, suits_unipc};
use crate::{Error, Result, Sampler, Sampling, Schedule, Step};

const MAX_MANIFEST: u64 = 1 << 20;
const MAX_DECODER_PROGRAM: u64 = 16 << 20;

pub(crate) struct Artifact {
    pub(super) file: Blob,
    pub(super) version: u32,
    pub(crate) manifest: Manifest,
    pub(crate) schedule: Option<Schedule>,
}

impl Artifact {
    /// Whether `file` starts like an artifact, or is named as one and so deserves its errors.
    pub(crate) fn is_meant(file: &Blob) -> Result<bool> {
        let start = file.prefix(MAGIC.len() as u64)?;
        let matching = start.iter().zip(MAGIC).filter(|&(&a, b)| a == b).count();
        Ok(matching >= MAGIC.len() / 2 || file.label().ends_with(".hvd"))
    }

    /// The artifact, its config, and its tensors outside the blocks.
    pub(crate) fn open(file: &Blob) -> Result<(Self, Config, Tensors)> {
        let header = read_header(file)?;
        let mut artifact = Self {
            manifest: read_manifest(file, &header)?,
            file: file.clone(),
            version: header.version,
            schedule: None,
        };
        let config = artifact.manifest.denoiser.clone();
        artifact.check_sections(header.manifest_offset)?;
        artifact.verify()?;
        let tensors = Tensors::parse(&artifact.contents(format::TENSORS)?)?;
        for (name, shape) in config.outer_tensors() {
            tensors.check(&name, &shape)?;
        }
        if !artifact.manifest.declared.is_sound() {
            return Err(artifact.damaged("its declared sampling is out of range"));
        }
        check_sparsity(artifact.manifest.sparsity)
            .map_err(|_| artifact.damaged("its sparsity is out of range"))?;
        if let Some(stored) = &artifact.manifest.schedule {
            artifact.schedule = Some(artifact.read_schedule(stored, &tensors)?);
        }
        Ok((artifact, config, tensors))
    }

    /// Checks the copy in `region` too, in case the file changed since it was opened.
    pub(crate) fn read_block(&self, index: usize, region: &mut [u8]) -> Result<()> {
        let section = self.section(&format::block_section(index))?;
        self.file.read_unwatched(section.offset, region)?;
        self.compare(section, crc32fast::hash(region))
    }

    pub(crate) fn decoder(&self) -> Result<DecoderSource> {
        let program = self.contents(format::DECODER_PROGRAM)?;
        Ok(DecoderSource::Stored {
            program: program.to_vec_within(MAX_DECODER_PROGRAM)?,
            weights: self.contents(format::DECODER_WEIGHTS)?,
            refined: self.manifest.refined_layers.clone(),
        })
    }

    /// Those of every section but the decoder's, which `--vae` may replace.
    pub(crate) fn denoiser_checksums(&self) -> Vec<u32> {
        let decoder = [format::DECODER_PROGRAM, format::DECODER_WEIGHTS];
        let sections = self.manifest.sections.iter();
        let own = sections.filter(|section| !decoder.contains(&&*section.name));
        own.map(|section| section.crc32).collect()
    }

    fn damaged(&self, reason: impl std::fmt::Display) -> Error {
        Error::damaged(self.file.label(), reason)
    }

    fn section(&self, name: &str) -> Result<&Section> {
        let mut sections = self.manifest.sections.iter();
        let found = sections.find(|section| section.name == name);
        found.ok_or_else(|| self.damaged(format!("it has no section {name}")))
    }

    fn contents(&self, name: &str) -> Result<Blob> {
        let section = self.section(name)?;
        self.file.slice(section.offset, section.bytes)
    }

    /// The sections must fill the file from the header to the manifest, so no byte goes unchecked.
    fn check_sections(&self, manifest_offset: u64) -> Result<()> {
        let (mut end, mut names) = (PAGE, HashSet::new());
        for section in &self.manifest.sections {
            let inside =
                section.offset == end && section.bytes <= manifest_offset.saturating_sub(end);
            if !inside || !names.insert(&section.name) {
                return Err(self.damaged(format!("section {} is out of place", section.name)));
            }
            end += section.bytes.next_multiple_of(PAGE);
        }
        if end != manifest_offset {
            return Err(self.damaged("its sections do not end at its manifest"));
        }
        let config = &self.manifest.denoiser;
        let layout = config.layout().map_err(|why| self.damaged(why))?;
        for name in (0..config.blocks).map(format::block_section) {
            if self.section(&name)?.bytes != layout.bytes() as u64 {
                return Err(self.damaged(format!("section {name} does not have a block's size")));
            }
        }
        self.section(format::DECODER_PROGRAM)?;
        self.section(format::DECODER_WEIGHTS).map(drop)
    }

    fn verify(&self) -> Result<()> {
        crate::math::try_for_each(&self.manifest.sections, |section| {
            let mut hasher = crc32fast::Hasher::new();
            let padded = section.bytes.next_multiple_of(PAGE);
            self.file.slice(section.offset, padded)?.stream(|chunk| {
                hasher.update(chunk);
                Ok(())
            })?;
            self.compare(section, hasher.finalize())
        })
    }

    fn compare(&self, section: &Section, crc32: u32) -> Result<()> {
        if crc32 == section.crc32 {
            return Ok(());
        }
        let name = &section.name;
        let reason = format!("section {name} fails its checksum; copy or convert it again");
        Err(self.damaged(reason))
    }

    fn read_schedule(&self, stored: &StoredSchedule, tensors: &Tensors) -> Result<Schedule> {
        let config = &self.manifest.denoiser;
        let sigma = |step: &StoredStep| step.sigma.unwrap_or(step.timestep / TIMESTEPS_PER_SIGMA);
        let is_sound = |step: &StoredStep| {
            (0.0..=1.0).contains(&sigma(step))
                && (0.0..=1000.0).contains(&step.timestep)
                && (-1.0..=0.0).contains(&step.delta)
                && step.expert < config.experts
        };
        let sampling = Sampling {
            steps: Some(stored.steps.len()),
            guidance: Some(stored.guidance),
            ..Sampling::default()
        };
        let suits_sampler = stored.sampler != Sampler::UniPc
            || suits_unipc(&Vec::from_iter(stored.steps.iter().map(sigma)));
        if sampling.validate().is_err() || !suits_sampler || !stored.steps.iter().all(is_sound) {
            return Err(self.damaged("its schedule is out of range"));
        }
        let [embeddings, modulations] = format::schedule_tensors(stored.steps.len(), config.dim());
        tensors.check(&embeddings.0, &embeddings.1)?;
        tensors.check(&modulations.0, &modulations.1)?;
        let steps = stored.steps.iter().enumerate().map(|(index, step)| {
            Ok(Step {
                sigma: sigma(step),
                timestep: step.timestep,
                delta: step.delta,
                expert: config.experts()[step.expert],
                embedding: tensors.read_rows(&embeddings.0, index..index + 1)?,
                modulation: tensors.read_rows(&modulations.0, index..index + 1)?,
            })
        });
        Ok(Schedule {
            sampler: stored.sampler,
            steps: steps.collect::<Result<_>>()?,
            guidance: stored.guidance,
            sparsity: self.manifest.sparsity,
        })
    }
}

fn read_header(file: &Blob) -> Result<Header> {
    refuse_foreign(file)?;
    let damaged = |reason| Err(Error::damaged(file.label(), reason));
    if !MAGIC.starts_with(&file.prefix(MAGIC.len() as u64)?) {
        return damaged("it does not start as an artifact does");
    }
    let mut header = Header::zeroed();
    file.read_at(0, bytemuck::bytes_of_mut(&mut header))?;
    if header.version > VERSION {
        return Err(Error::unsupported(format!(
            "{} has format version {}, and this release reads up to version {VERSION}: use a newer \
             heterovdiff, or convert the checkpoint again",
            file.label(),
            header.version
        )));
    }
    let page = file.prefix(PAGE)?;
    let padding_is_zero = page[size_of::<Header>()..].iter().all(|&byte| byte == 0);
    if header.version == 0 || header.crc32 != header.checksum() || !padding_is_zero {
        return damaged("its header fails its checksum; copy or convert it again");
    }
    Ok(header)
}

fn read_manifest(file: &Blob, header: &Header) -> Result<Manifest> {
    let damaged = |reason: String| Error::damaged(file.label(), reason);
    let bytes = u64::from(header.manifest_bytes);
    let (found, expected) = (file.len(), header.manifest_offset.saturating_add(bytes));
    if found != expected {
        let fault = if found < expected {
            "truncated"
        } else {
            "too long"
        };
        return Err(damaged(format!(
            "it is {fault}, with {found} bytes for {expected}"
        )));
    }
    let json = file
        .slice(header.manifest_offset, bytes)?
        .to_vec_within(MAX_MANIFEST)?;
    if crc32fast::hash(&json) != header.manifest_crc32 {
        return Err(damaged(
            "its manifest fails its checksum; copy or convert it again".into(),
        ));
    }
    serde_json::from_slice(&json)
        .map_err(|error| damaged(format!("its manifest is invalid: {error}")))
}
