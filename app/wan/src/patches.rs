//! Between the latent and the tokens: patch embedding, the RoPE table and the output head.

use crate::clip::{LATENT_CHANNELS, PATCH_VALUES};
use crate::config::{self, Config};
use crate::error::{check_finite, check_len};
use crate::files::Tensors;
use crate::math::{self, Mat, MatMut};
use crate::{Clip, Model, Result, Step};

/// Tokens that one thread takes through the head at a time. The last band's size sets its bits.
const HEAD_BAND: usize = 1024;

struct Linear {
    weights: Vec<f32>,
    /// `[inputs][outputs]`, which is quicker for a product to pack.
    transposed: Vec<f32>,
    bias: Vec<f32>,
}

impl Linear {
    fn new(weights: Vec<f32>, bias: Vec<f32>) -> Self {
        let inputs = weights.len() / bias.len();
        let columns = (0..inputs).flat_map(|input| weights[input..].iter().step_by(inputs));
        Self {
            transposed: columns.copied().collect(),
            weights,
            bias,
        }
    }

    /// Adds the product of the rows of `x` to `y`, without the bias.
    fn add_product(&self, y: &mut [f32], x: &[f32]) {
        let (outputs, inputs) = (self.bias.len(), self.weights.len() / self.bias.len());
        let rows = y.len() / outputs;
        if rows <= math::FEW_ROWS {
            // Their kernel, and so their bits, depend on the layout.
            return math::add_product(y, x, &self.weights, inputs);
        }
        let (x, weights) = (
            Mat::new(x, rows, inputs),
            Mat::new(&self.transposed, inputs, outputs),
        );
        math::matmul(MatMut::new(y, rows, outputs), x, weights, true);
    }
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
            let part = |name| whole(&format!("{layer}.{name}"));
            Ok(Linear::new(part("weight")?, part("bias")?))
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
        let layer @ Linear { bias, .. } = &self.patches.embedding;
        let (dim, band) = (bias.len(), math::cached_rows(clip.tokens()));
        let positions = clip.positions();
        math::try_for_each_chunk(hidden, band * dim, |index, rows| {
            let mut patches = Vec::with_capacity(band * PATCH_VALUES);
            for (row, &position) in rows.chunks_mut(dim).zip(&positions[index * band..]) {
                row.copy_from_slice(bias);
                for channel in 0..LATENT_CHANNELS {
                    patches.extend(patch_offsets(clip, position, channel).map(|at| latent[at]));
                }
            }
            layer.add_product(rows, &patches);
            check_finite("the patch embedding", rows)
        })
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
        let layer @ Linear { bias, .. } = &self.patches.heads[step.expert as usize];
        let mut velocity = vec![0.0; clip.tokens() * PATCH_VALUES];
        math::try_for_each_chunk(&mut velocity, HEAD_BAND * PATCH_VALUES, |index, patches| {
            let tokens = patches.len() / PATCH_VALUES;
            (patches.chunks_mut(PATCH_VALUES)).for_each(|patch| patch.copy_from_slice(bias));
            let (band, rows) = (
                &hidden[index * HEAD_BAND * dim..],
                math::cached_rows(tokens),
            );
            let band = band[..tokens * dim].chunks(rows * dim);
            for (patches, rows) in patches.chunks_mut(rows * PATCH_VALUES).zip(band) {
                let normed = math::modulated_norm(rows, norm_shift, norm_scale, self.config.eps);
                layer.add_product(patches, &normed);
            }
            check_finite("the output of the last block or of the head", patches)
        })?;
        let positions = clip.positions();
        let plane_len = target.len() / LATENT_CHANNELS;
        math::try_for_each_chunk(target, plane_len, |channel, plane| {
            for (patch, &position) in velocity.chunks(PATCH_VALUES).zip(&positions) {
                for (corner, at) in patch_offsets(clip, position, 0).into_iter().enumerate() {
                    // Unlike a patch's inputs, its outputs have the channel fastest.
                    plane[at] += scale * patch[corner * LATENT_CHANNELS + channel];
                }
            }
            check_finite("the updated latent", plane)
        })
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
