//! Between the latent and the tokens: patch embedding, the RoPE table and the output head.

use crate::clip::{LATENT_CHANNELS, PATCH_VALUES};
use crate::config::{self, Config};
use crate::error::{check_finite, check_len};
use crate::files::Tensors;
use crate::{Clip, Model, Result, Step, math};

/// Tokens that the head normalises at a time.
const HEAD_BAND: usize = 1024;

struct Linear {
    weights: Vec<f32>,
    bias: Vec<f32>,
}

/// The small layers that every pass needs, kept in memory.
pub(crate) struct PatchLayers {
    embedding: Linear,
    /// Shift and scale of the head's norm.
    table: Vec<f32>,
    heads: Vec<Linear>,
}

impl PatchLayers {
    pub(crate) fn read(config: &Config, tensors: &Tensors) -> Result<Self> {
        let whole = |name: &str| tensors.read(name, tensors.shape(name)?);
        let linear = |layer: &str| -> Result<Linear> {
            Ok(Linear {
                weights: whole(&format!("{layer}.weight"))?,
                bias: whole(&format!("{layer}.bias"))?,
            })
        };
        let experts = config.experts().iter();
        let heads = experts.map(|&expert| linear(config::head(expert)));
        Ok(Self {
            embedding: linear("patch_embedding")?,
            table: whole("scale_shift_table")?,
            heads: heads.collect::<Result<_>>()?,
        })
    }
}

impl Model {
    /// The table for [`PassInputs::rope`](heterovdiff_layout::PassInputs::rope).
    #[must_use]
    pub fn rope(&self, clip: Clip) -> Vec<f32> {
        let head_dim = self.config.head_dim as usize;
        let spatial_pairs = head_dim / 6;
        let pairs = [
            head_dim / 2 - 2 * spatial_pairs,
            spatial_pairs,
            spatial_pairs,
        ];
        let axes = [0, 1, 2].map(|axis| axis_rope(clip.grid()[axis], pairs[axis]));
        let mut table = Vec::with_capacity(clip.tokens() * head_dim);
        for position in clip.positions() {
            for (rope, at) in axes.iter().zip(position) {
                table.extend(&rope[at]);
            }
        }
        table
    }

    /// Starts a pass: writes the embedding of `latent`'s patches to `hidden`, `[tokens][dim]`.
    ///
    /// # Errors
    /// If a length does not fit `clip`, or the latent is not finite.
    pub fn embed_patches(&self, clip: Clip, latent: &[f32], hidden: &mut [f32]) -> Result<()> {
        self.check_buffers(clip, latent, hidden)?;
        check_finite("the latent", latent)?;
        let mut patches = Vec::with_capacity(latent.len());
        for position in clip.positions() {
            for channel in 0..LATENT_CHANNELS {
                patches.extend(patch_offsets(clip, position, channel).map(|at| latent[at]));
            }
        }
        let Linear { weights, bias } = &self.patches.embedding;
        hidden
            .chunks_mut(bias.len())
            .for_each(|row| row.copy_from_slice(bias));
        math::add_product(hidden, &patches, weights, PATCH_VALUES);
        check_finite("the patch embedding", hidden)
    }

    /// Ends a pass: adds `scale` times the velocity that `hidden` predicts to `target`, which has
    /// the latent's shape.
    ///
    /// With [`Step::delta`] and the latent, that is the Euler update. With guidance `g`, two passes
    /// start from the same latent: the prompt's adds `g * delta` and the negative prompt's adds
    /// `(1 - g) * delta`.
    ///
    /// # Errors
    /// If a length does not fit `clip`, or a value is not finite.
    pub fn add_velocity(
        &self,
        clip: Clip,
        step: &Step,
        hidden: &[f32],
        scale: f32,
        target: &mut [f32],
    ) -> Result<()> {
        self.check_buffers(clip, target, hidden)?;
        self.check_expert(step.expert)?;
        let dim = self.config.dim();
        check_len("time embedding", dim, step.embedding.len())?;
        let mut modulation = step.embedding.repeat(2);
        math::add(&mut modulation, &self.patches.table);
        let (norm_shift, norm_scale) = modulation.split_at(dim);
        let Linear { weights, bias } = &self.patches.heads[step.expert as usize];
        let mut positions = clip.positions();
        for band in hidden.chunks(HEAD_BAND * dim) {
            let normed = math::modulated_norm(band, norm_shift, norm_scale, self.config.eps);
            let velocity = math::linear(&normed, weights, bias);
            check_finite("the output of the last block or of the head", &velocity)?;
            // Unlike a patch's inputs, its outputs have the channel fastest.
            for (patch, position) in velocity.chunks(PATCH_VALUES).zip(&mut positions) {
                for channel in 0..LATENT_CHANNELS {
                    let offsets = patch_offsets(clip, position, channel);
                    for (corner, at) in offsets.into_iter().enumerate() {
                        target[at] += scale * patch[corner * LATENT_CHANNELS + channel];
                    }
                }
            }
        }
        check_finite("the updated latent", target)
    }

    fn check_buffers(&self, clip: Clip, latent: &[f32], hidden: &[f32]) -> Result<()> {
        check_len("latent", clip.latent_len(), latent.len())?;
        let values = clip.tokens() * self.config.dim();
        check_len("hidden state", values, hidden.len())
    }
}

/// For each position on an axis, the cosine and sine of each of its pairs.
fn axis_rope(positions: usize, pairs: usize) -> Vec<Vec<f32>> {
    let rotation = |position: usize, pair: usize| {
        let angle = position as f64 * 10_000_f64.powf(-(pair as f64) / pairs as f64);
        [angle.cos() as f32, angle.sin() as f32]
    };
    let row = |position| Vec::from_iter((0..pairs).flat_map(|pair| rotation(position, pair)));
    (0..positions).map(row).collect()
}

/// Where one channel's 2x2 values of a token lie in the latent.
fn patch_offsets(clip: Clip, [frame, row, column]: [usize; 3], channel: usize) -> [usize; 4] {
    let [_, frames, rows, columns] = clip.latent_shape();
    let first = ((channel * frames + frame) * rows + 2 * row) * columns + 2 * column;
    [first, first + 1, first + columns, first + columns + 1]
}
