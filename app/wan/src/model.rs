//! A denoiser, from a checkpoint or from an artifact.

use std::fmt;
use std::path::Path;

use heterovdiff_layout::{BlockLayout, BlockWeights, BlockWriter, Expert};

use crate::artifact::Artifact;
use crate::checkpoint::{self, AddedLoras, Applied, Companions, Part};
use crate::config::Config;
use crate::digest::MergedLora;
use crate::error::check_len;
use crate::files::{Blob, Location, Tensors};
use crate::patches::PatchLayers;
use crate::schedule::Declared;
use crate::{Fp32Block, Result, Schedule, Sources};

/// An open model. It holds an index and a few small layers: weights are read when asked for.
pub struct Model {
    pub(crate) config: Config,
    layout: BlockLayout,
    /// Under Diffusers names. An artifact has only those outside the blocks.
    pub(crate) tensors: Tensors,
    pub(crate) artifact: Option<Artifact>,
    /// What [`Sources::loras`] change in an artifact's blocks.
    pub(crate) added: Option<AddedLoras>,
    pub(crate) companions: Companions,
    pub(crate) patches: PatchLayers,
    pub(crate) loras: Vec<MergedLora>,
    pub(crate) declared: Declared,
    warnings: Vec<String>,
}

/// Where a model's decoder comes from.
pub(crate) enum DecoderSource {
    Checkpoint(Part),
    Stored {
        program: Vec<u8>,
        weights: Blob,
        refined: Vec<String>,
    },
}

impl Model {
    /// Opens a checkpoint folder, a single safetensors, PyTorch or GGUF file or an artifact.
    ///
    /// # Errors
    /// If a checkpoint's tensors are not those of a Wan2.1 text-to-video model, or any byte of an
    /// artifact is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &Sources::default())
    }

    /// Like [`Model::open`], with LoRAs and parts that are kept elsewhere.
    ///
    /// # Errors
    /// As for [`Model::open`], and if a LoRA does not fit.
    pub fn open_with(path: impl AsRef<Path>, sources: &Sources) -> Result<Self> {
        let location = sources.locate(path.as_ref())?;
        if !location.is_folder() {
            let file = location.open()?;
            if Artifact::is_meant(&file)? {
                return Self::from_artifact(&file, sources);
            }
        }
        Self::from_checkpoint(&location, sources)
    }

    /// Opens a checkpoint folder given as relative paths with their contents.
    ///
    /// # Errors
    /// As for [`Model::open`].
    pub fn from_files<'a>(
        files: impl IntoIterator<Item = (&'a str, &'static [u8])>,
    ) -> Result<Self> {
        Self::from_checkpoint(&Location::in_memory(files.into_iter()), &Sources::default())
    }

    /// Opens an artifact in memory.
    ///
    /// # Errors
    /// If it is damaged or of a newer version.
    pub fn from_artifact_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::from_artifact(&Blob::in_memory("the artifact", bytes), &Sources::default())
    }

    fn from_checkpoint(location: &Location, sources: &Sources) -> Result<Self> {
        let mut warnings = Vec::new();
        let (config, mut tensors) = checkpoint::open_denoiser(location, &mut warnings)?;
        let loras = Applied::to(&mut tensors, &config, sources, &mut warnings)?.records;
        let companions = Companions::new(Some(location), sources)?;
        let mut model = Self::assemble(config, tensors, loras, None, companions, warnings)?;
        // DCM's folder has the base model's scheduler, which its own script replaces.
        if model.config.experts == 1 {
            model.declared = Declared::read(location, &mut model.warnings);
        }
        Ok(model)
    }

    fn from_artifact(file: &Blob, sources: &Sources) -> Result<Self> {
        let companions = Companions::new(None, sources)?;
        let (artifact, mut config, mut tensors) = Artifact::open(file)?;
        let (mut loras, mut warnings) = (
            artifact.manifest.loras.clone().unwrap_or_default(),
            Vec::new(),
        );
        let applied = Applied::to(&mut tensors, &config, sources, &mut warnings)?;
        for added in &applied.records {
            if let Some(held) = loras.iter().find(|held| held.digest == added.digest) {
                warnings.push(format!(
                    "{} already holds {} at strength {}, so {} comes on top of that",
                    file.label(),
                    added.name,
                    held.strength,
                    added.strength
                ));
            }
        }
        loras.extend(applied.records.iter().map(|record| MergedLora {
            added: true,
            ..record.clone()
        }));
        let changes_time = applied.changes_time;
        let added = (!sources.loras.is_empty())
            .then(|| AddedLoras::new(applied, &mut config, &mut warnings))
            .transpose()?;
        let mut model =
            Self::assemble(config, tensors, loras, Some(artifact), companions, warnings)?;
        model.added = added;
        if changes_time {
            model.embed_stored_steps()?;
        }
        Ok(model)
    }

    /// Computes the time embeddings of an artifact's schedule again.
    fn embed_stored_steps(&mut self) -> Result<()> {
        let mut schedule = self.stored_schedule().cloned();
        if let Some(schedule) = &mut schedule {
            let mut runs = schedule.steps.chunk_by_mut(|a, b| a.expert == b.expert);
            runs.try_for_each(|run| self.embed_time(run))?;
        }
        if let Some(artifact) = &mut self.artifact {
            artifact.schedule = schedule;
        }
        Ok(())
    }

    fn assemble(
        config: Config,
        tensors: Tensors,
        loras: Vec<MergedLora>,
        artifact: Option<Artifact>,
        companions: Companions,
        warnings: Vec<String>,
    ) -> Result<Self> {
        Ok(Self {
            layout: config.layout()?,
            patches: PatchLayers::read(&config, &tensors)?,
            declared: (artifact.as_ref())
                .map_or_else(Declared::default, |own| own.manifest.declared.clone()),
            config,
            tensors,
            artifact,
            added: None,
            companions,
            loras,
            warnings,
        })
    }

    /// What to tell the user about its files, such as the keys of a LoRA that were passed over.
    /// Each is one line.
    #[must_use]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The layout of every block's region. LoRAs that are added to an artifact make it larger.
    #[must_use]
    pub fn layout(&self) -> &BlockLayout {
        &self.layout
    }

    /// Transformer blocks in a pass.
    #[must_use]
    pub fn blocks(&self) -> usize {
        self.config.blocks
    }

    /// Both experts for DCM, else the first.
    #[must_use]
    pub fn experts(&self) -> &'static [Expert] {
        self.config.experts()
    }

    /// The width of the embeddings that it takes.
    #[must_use]
    pub fn text_dim(&self) -> usize {
        self.config.text_dim
    }

    /// Whether it came from an artifact, whose blocks are INT8 already.
    #[must_use]
    pub fn is_artifact(&self) -> bool {
        self.artifact.is_some()
    }

    /// Writes block `index` to `region`, of [`BlockLayout::bytes`] bytes. An artifact is read
    /// straight into it, verified and given its LoRAs there; a checkpoint is quantised a matrix at a time.
    ///
    /// # Errors
    /// If the file is damaged, a weight is not finite, or `region` does not fit.
    pub fn fill_block(&self, index: usize, region: &mut [u8]) -> Result<()> {
        self.check_block(index)?;
        check_len("block region", self.layout.bytes(), region.len())?;
        match (&self.artifact, &self.added) {
            (Some(artifact), None) => artifact.read_block(index, region),
            (Some(artifact), Some(added)) => {
                artifact.read_block(index, &mut region[..added.stored_bytes()])?;
                added.add_to(index, region)
            }
            (None, _) => {
                let mut writer = BlockWriter::new(&self.layout, region)?;
                checkpoint::read_block(&self.tensors, &self.layout, index, &mut writer)
            }
        }
    }

    /// Reads block `index` as FP32: exact from a checkpoint, dequantised from an artifact.
    ///
    /// # Errors
    /// If the file is damaged or a weight is not finite.
    pub fn fp32_block(&self, index: usize) -> Result<Fp32Block> {
        self.check_block(index)?;
        if self.is_artifact() {
            let mut words = self.empty_region();
            let region = bytemuck::cast_slice_mut(&mut words);
            self.fill_block(index, region)?;
            return Fp32Block::dequantised(BlockWeights::new(&self.layout, region)?);
        }
        let mut block = Fp32Block::of_layout(self.layout);
        checkpoint::read_block(&self.tensors, &self.layout, index, &mut block)?;
        Ok(block)
    }

    /// As words, so that it is aligned.
    pub(crate) fn empty_region(&self) -> Vec<f32> {
        vec![0.0; self.layout.bytes() / size_of::<f32>()]
    }

    /// A decoder named in [`Sources`] comes before the model's own.
    pub(crate) fn decoder_source(&self) -> Result<DecoderSource> {
        match &self.artifact {
            Some(artifact) if !self.companions.has_other_vae() => artifact.decoder(),
            _ => self.companions.vae().map(DecoderSource::Checkpoint),
        }
    }

    pub(crate) fn stored_schedule(&self) -> Option<&Schedule> {
        self.artifact.as_ref()?.schedule.as_ref()
    }

    pub(crate) fn check_expert(&self, expert: Expert) -> Result<()> {
        let is_known = self.experts().contains(&expert);
        ensure!(is_known, "this model has no detail expert");
        Ok(())
    }

    fn check_block(&self, index: usize) -> Result<()> {
        let blocks = self.blocks();
        ensure!(index < blocks, "there is no block {index} among {blocks}");
        Ok(())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Model");
        fields.field("source", &self.tensors.label());
        fields.field("config", &self.config).finish_non_exhaustive()
    }
}
