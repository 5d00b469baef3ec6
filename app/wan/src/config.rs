//! The sizes of a denoiser, and the Diffusers names and shapes of its tensors.

use heterovdiff_layout::{BlockLayout, BlockShape, BlockVector, Expert, Projection};
use serde::{Deserialize, Serialize};

use crate::clip::{LATENT_CHANNELS, PATCH_VALUES};
use crate::{Error, Result};

/// A tensor's name and shape.
pub(crate) type Named = (String, Vec<usize>);

const MAX_BLOCKS: usize = 256;
const MAX_EMBEDDER_INPUT: usize = 16384;

/// Part of an artifact's manifest, so its fields are part of the format.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Config {
    pub(crate) blocks: usize,
    pub(crate) heads: u32,
    pub(crate) head_dim: u32,
    pub(crate) ffn: u32,
    pub(crate) eps: f32,
    pub(crate) text_dim: usize,
    pub(crate) freq_dim: usize,
    pub(crate) experts: usize,
    pub(crate) ranks: [[u32; 10]; 2],
    /// Whether each block has FastWan's gate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) gated: bool,
}

impl Config {
    /// Checks every size. The other methods rely on this having passed.
    pub(crate) fn layout(&self) -> Result<BlockLayout> {
        let (text_dim, freq_dim) = (self.text_dim, self.freq_dim);
        let rule = if !(1..=MAX_BLOCKS).contains(&self.blocks) {
            format!("1 to {MAX_BLOCKS} blocks, not {}", self.blocks)
        } else if !(1..=MAX_EMBEDDER_INPUT).contains(&text_dim) {
            format!("a text width up to {MAX_EMBEDDER_INPUT}, not {text_dim}")
        } else if !(1..=MAX_EMBEDDER_INPUT).contains(&freq_dim) || freq_dim % 2 == 1 {
            format!("an even freq_dim up to {MAX_EMBEDDER_INPUT}, not {freq_dim}")
        } else if !(1..=Expert::ALL.len()).contains(&self.experts) {
            format!("one expert or two, not {}", self.experts)
        } else {
            let mut shape = BlockShape::new(self.heads, self.head_dim, self.ffn);
            (shape.eps, shape.ranks) = (self.eps, self.ranks);
            return Ok(BlockLayout::with_gate(shape, self.gated)?);
        };
        Err(Error::unsupported(format!("a model must have {rule}")))
    }

    pub(crate) fn dim(&self) -> usize {
        self.heads as usize * self.head_dim as usize
    }

    pub(crate) fn experts(&self) -> &'static [Expert] {
        &Expert::ALL[..self.experts]
    }

    /// The tensors outside the blocks.
    pub(crate) fn outer_tensors(&self) -> Vec<Named> {
        let dim = self.dim();
        let patches = vec![dim, LATENT_CHANNELS, 1, 2, 2];
        let mut tensors = vec![
            ("patch_embedding.weight".into(), patches),
            ("patch_embedding.bias".into(), vec![dim]),
            ("scale_shift_table".into(), vec![1, 2, dim]),
        ];
        for &expert in self.experts() {
            let layer = |name| embedder(expert, name);
            for (layer, outputs, inputs) in [
                (layer("time_embedder.linear_1"), dim, self.freq_dim),
                (layer("time_embedder.linear_2"), dim, dim),
                (layer("time_proj"), 6 * dim, dim),
                (layer("text_embedder.linear_1"), dim, self.text_dim),
                (layer("text_embedder.linear_2"), dim, dim),
                (head(expert).into(), PATCH_VALUES, dim),
            ] {
                tensors.push((format!("{layer}.weight"), vec![outputs, inputs]));
                tensors.push((format!("{layer}.bias"), vec![outputs]));
            }
        }
        tensors
    }
}

/// The name of one of `expert`'s time or text layers.
pub(crate) fn embedder(expert: Expert, layer: &str) -> String {
    match expert {
        Expert::Semantic => format!("condition_embedder.{layer}"),
        Expert::Detail => format!("condition_embedder_lora.{layer}"),
    }
}

/// The name of `expert`'s output layer.
pub(crate) fn head(expert: Expert) -> &'static str {
    match expert {
        Expert::Semantic => "proj_out",
        Expert::Detail => "proj_out_lora",
    }
}

/// The name of a projection inside its block.
pub(crate) fn projection_layer(projection: Projection) -> &'static str {
    match projection {
        Projection::SelfQ => "attn1.to_q",
        Projection::SelfK => "attn1.to_k",
        Projection::SelfV => "attn1.to_v",
        Projection::SelfOut => "attn1.to_out.0",
        Projection::CrossQ => "attn2.to_q",
        Projection::CrossK => "attn2.to_k",
        Projection::CrossV => "attn2.to_v",
        Projection::CrossOut => "attn2.to_out.0",
        Projection::FfnUp => "ffn.net.0.proj",
        Projection::FfnDown => "ffn.net.2",
    }
}

/// The name of [the gate](BlockLayout::gate) inside its block.
pub(crate) const GATE_LAYER: &str = "to_gate_compress";

/// The vectors of a block other than its biases, with their names inside it.
pub(crate) const NAMED_VECTORS: [(BlockVector, &str); 7] = [
    (BlockVector::Modulation, "scale_shift_table"),
    (BlockVector::SelfQGain, "attn1.norm_q.weight"),
    (BlockVector::SelfKGain, "attn1.norm_k.weight"),
    (BlockVector::CrossQGain, "attn2.norm_q.weight"),
    (BlockVector::CrossKGain, "attn2.norm_k.weight"),
    (BlockVector::CrossNormGain, "norm2.weight"),
    (BlockVector::CrossNormBias, "norm2.bias"),
];

/// Every vector that a checkpoint may hold for a block.
pub(crate) fn block_vectors() -> impl Iterator<Item = BlockVector> {
    let biases = Projection::ALL.map(BlockVector::Bias);
    biases
        .into_iter()
        .chain(NAMED_VECTORS.map(|(vector, _)| vector))
        .chain([BlockVector::GateBias])
}
