//! Latent to video: Wan's VAE or TAEHV as a [`Program`], and the engine that runs one in FP32.

mod cpu;
mod layer;
mod scale;
mod taehv;
mod vae;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use heterovdiff_layout::decoder::{ConvWeights, DecodeError, Input, Plan, Program};

pub use self::cpu::CpuEngine;
use self::layer::Layer;
use self::scale::Statistics;
use crate::checkpoint::Part;
use crate::clip::LATENT_CHANNELS;
use crate::digest::Digest;
use crate::error::check_len;
use crate::files::{Blob, Tensors};
use crate::model::DecoderSource;
use crate::{Error, Model, Result};

/// An open decoder whose tensors are known to fit. It keeps no weights, and reads them when asked.
pub struct Decoder {
    program: Program,
    weights: WeightSource,
    /// The names of the layers that the program refines.
    refined: Vec<String>,
    statistics: Statistics,
    warning: Option<String>,
}

enum WeightSource {
    /// With the layer of each operation; an attention has none.
    Checkpoint(Tensors, Vec<Option<Layer>>),
    /// The weight region.
    Stored(Blob),
}

impl Model {
    /// The model's decoder, or the one named in its [`Sources`](crate::Sources).
    ///
    /// # Errors
    /// If there is none, or its tensors are not those of a decoder for Wan2.1's latents.
    pub fn decoder(&self) -> Result<Decoder> {
        match self.decoder_source()? {
            DecoderSource::Checkpoint(part) => Decoder::of_part(&part),
            DecoderSource::Stored {
                program,
                weights,
                refined,
            } => {
                let label = weights.label().to_owned();
                let program = Program::from_bytes(&program).map_err(unusable(&label))?;
                if weights.len() != program.weights_len() as u64 {
                    return Err(Error::damaged(label, "its decoder's weights are misstated"));
                }
                check_shape(&label, &program)?;
                let weights = WeightSource::Stored(weights);
                Ok(Decoder {
                    program,
                    weights,
                    refined,
                    // An artifact has its own only as part of the first layer.
                    statistics: Statistics::RELEASED,
                    warning: None,
                })
            }
        }
    }
}

impl Decoder {
    /// Opens Wan's VAE or TAEHV: a file, a folder, or the one in a checkpoint. LightX2V's TAEHV, which
    /// takes another scale, is known by `lighttae` in its name. It reads each
    /// layer once, to find those that need more than 8 bits on the NPU and the GPU.
    ///
    /// # Errors
    /// If its tensors are not those of a decoder for Wan2.1's latents, or a weight is not finite.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::of_part(&Part::open_vae(path.as_ref())?)
    }

    fn of_part(part: &Part) -> Result<Self> {
        let tensors = &part.tensors;
        let statistics = Statistics::read(&part.settings())?;
        let ((program, layers), warning) = if taehv::is_meant(tensors) {
            let (scale, warning) = taehv::scale(tensors)?;
            (taehv::read(tensors, scale, statistics)?, warning)
        } else {
            (vae::read(tensors, statistics)?, None)
        };
        for layer in layers.iter().flatten() {
            layer.check(tensors)?;
        }
        check_shape(tensors.label(), &program)?;
        let mut coarse = BTreeMap::new();
        for (op, layer) in layers.iter().enumerate() {
            if let Some(layer) = layer
                && layer.needs_remainder(tensors)?
            {
                coarse.insert(op, layer.name.clone());
            }
        }
        let program = program.with_refined(|op| coarse.contains_key(&op));
        let mut refined = Vec::from_iter(coarse.into_values());
        // Attention's query, key and value are parts of one layer.
        refined.dedup();
        Ok(Self {
            program,
            weights: WeightSource::Checkpoint(tensors.clone(), layers),
            refined,
            statistics,
            warning,
        })
    }

    /// What to tell the user about its file, such as which tiny decoder it was taken for. Each is
    /// one line.
    #[must_use]
    pub fn warnings(&self) -> &[String] {
        self.warning.as_slice()
    }

    /// Takes a latent that has the VAE's mean and deviation back to the sampler's scale, which every
    /// decoder's program takes.
    #[doc(hidden)]
    pub fn normalise(&self, latent: &mut [f32]) {
        self.statistics.normalise(latent);
    }

    /// A checkpoint's decoder with one INT8 matrix in every layer, as a recipe may ask for. An
    /// artifact's stays as it is stored.
    #[doc(hidden)]
    #[must_use]
    pub fn unrefined(mut self) -> Self {
        if let WeightSource::Checkpoint(..) = self.weights {
            self.program = self.program.with_refined(|_| false);
            self.refined.clear();
        }
        self
    }

    /// The names of the layers that have more than 8 bits.
    pub(crate) fn refined_layers(&self) -> &[String] {
        &self.refined
    }

    /// The weight region, as an artifact holds it.
    pub(crate) fn stored_weights(&self) -> Result<Blob> {
        let label = match &self.weights {
            WeightSource::Stored(blob) => return Ok(blob.clone()),
            WeightSource::Checkpoint(tensors, _) => tensors.label(),
        };
        let mut region = vec![0; self.program.weights_len()];
        self.fill_weights(&mut region)?;
        Ok(Blob::in_memory(label, region))
    }

    /// The operations.
    #[must_use]
    pub const fn program(&self) -> &Program {
        &self.program
    }

    /// Writes the INT8 weights that the NPU and the GPU read to `region`, of
    /// [`Program::weights_len`] bytes.
    ///
    /// # Errors
    /// If the file is damaged, a weight is not finite, or `region` does not fit.
    pub fn fill_weights(&self, region: &mut [u8]) -> Result<()> {
        check_len("decoder region", self.program.weights_len(), region.len())?;
        match &self.weights {
            WeightSource::Stored(blob) => blob.read_at(0, region),
            WeightSource::Checkpoint(tensors, layers) => {
                (self.program).store_weights(region, |op| read(tensors, &layers[op]))
            }
        }
    }

    /// Each operation's weights in FP32: exact from a checkpoint, dequantised from an artifact.
    ///
    /// # Errors
    /// If the file is damaged or a weight is not finite.
    pub fn fp32_weights(&self) -> Result<Vec<ConvWeights>> {
        if let WeightSource::Checkpoint(tensors, layers) = &self.weights {
            return layers.iter().map(|layer| read(tensors, layer)).collect();
        }
        let mut words = vec![0_u32; self.program.weights_len() / size_of::<u32>()];
        let region = bytemuck::cast_slice_mut(&mut words);
        self.fill_weights(region)?;
        Ok(self.program.load_weights(region)?)
    }

    /// Of its weights, and of the scale of a tiny decoder that has one, since a name can change that.
    #[doc(hidden)]
    pub fn digest(&self) -> Result<Digest> {
        let weights = self.weights_digest()?;
        Ok(match self.program.input() {
            Input::ScaledSoftClamp { scale, bias, .. } => {
                Digest::joined([weights, Digest::of(scale), Digest::of(bias)])
            }
            _ => weights,
        })
    }

    fn weights_digest(&self) -> Result<Digest> {
        let (tensors, layers) = match &self.weights {
            WeightSource::Stored(blob) => return Digest::of_blob(blob),
            WeightSource::Checkpoint(tensors, layers) => (tensors, layers),
        };
        let mut parts = Vec::new();
        for layer in layers.iter().flatten() {
            let ConvWeights { matrix, bias, gain } = layer.read(tensors)?;
            parts.extend([matrix, bias, gain].map(|values| Digest::of(&values)));
        }
        Ok(Digest::joined(parts))
    }

    /// An engine for `plan`, which is of this decoder's program.
    ///
    /// # Errors
    /// As for [`Decoder::fp32_weights`] and [`CpuEngine::new`].
    pub fn cpu_engine(&self, plan: &Plan) -> Result<CpuEngine> {
        CpuEngine::new(plan, self.fp32_weights()?)
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Decoder");
        fields.field("ops", &self.program.ops().len());
        fields.finish_non_exhaustive()
    }
}

fn read(tensors: &Tensors, layer: &Option<Layer>) -> Result<ConvWeights> {
    (layer.as_ref()).map_or_else(|| Ok(ConvWeights::default()), |layer| layer.read(tensors))
}

fn unusable(label: &str) -> impl Fn(DecodeError) -> Error {
    move |cause| Error::unsupported(format!("{label}: {cause}"))
}

fn check_shape(label: &str, program: &Program) -> Result<()> {
    let shapes = [1, 2].map(|frames| program.video_shape([frames, 1, 1]));
    if program.channels() != LATENT_CHANNELS || shapes != [[1, 8, 8], [5, 8, 8]] {
        return Err(Error::unsupported(format!(
            "{label} is not a decoder for Wan2.1, which has {LATENT_CHANNELS} latent channels \
             and enlarges space 8 times and time 4 times"
        )));
    }
    Ok(())
}
