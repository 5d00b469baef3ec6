//! A transformer block in FP32 on the CPU: what the engines are measured against.

use std::collections::HashMap;

use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockVector, BlockWeights, Expert, PassInputs, Projection, QuantMatrix,
};

use crate::Result;
use crate::config::block_vectors;
use crate::error::{check_finite, check_len};
use crate::math::{self, Attention};

/// Tokens that go through the block together, once the keys and values of all are known.
const TOKEN_BAND: usize = 3072;

/// Does a block's matrix products elsewhere, for the column-split baseline of `bench stream`.
#[doc(hidden)]
pub trait Offload {
    /// The rows of `x` through `projection`, with its bias and adapter.
    fn project(&mut self, projection: Projection, x: &[f32]) -> Vec<f32>;
    /// Attention over queries, keys and values, whose last key counts `last_key_count` times.
    fn attend(&mut self, qkv: [&[f32]; 3], last_key_count: u32) -> Vec<f32>;
}

/// One block's weights. Parts that are never set are zero.
pub struct Fp32Block {
    layout: BlockLayout,
    matrices: [Vec<f32>; 10],
    adapters: HashMap<(Expert, Projection), [Vec<f32>; 2]>,
    /// By their offset in the layout.
    vectors: HashMap<usize, Vec<f32>>,
}

impl Fp32Block {
    /// A block of zeros.
    ///
    /// # Errors
    /// If the kernels cannot run the shape.
    pub fn new(shape: BlockShape) -> Result<Self> {
        let layout = BlockLayout::new(shape)?;
        let zeros = |vector| {
            let bytes = layout.vector(vector);
            (bytes.start, vec![0.0; bytes.len() / size_of::<f32>()])
        };
        Ok(Self {
            layout,
            matrices: Projection::ALL.map(|p| vec![0.0; layout.matrix(p).tiles().len()]),
            adapters: HashMap::new(),
            vectors: block_vectors().map(zeros).collect(),
        })
    }

    /// The weights that an INT8 region stands for.
    ///
    /// # Errors
    /// If one of them is not finite.
    pub fn dequantised(weights: BlockWeights<'_>) -> Result<Self> {
        let mut block = Self::vectors_of(weights)?;
        for projection in Projection::ALL {
            block.set_matrix(projection, dequantise(weights.matrix(projection)))?;
            for expert in Expert::ALL {
                if let Some([down, up]) = weights.adapter(expert, projection) {
                    block.set_adapter(expert, projection, dequantise(down), dequantise(up))?;
                }
            }
        }
        Ok(block)
    }

    /// A region's vectors alone, for [`Fp32Block::run_offloaded`].
    #[doc(hidden)]
    pub fn vectors_of(weights: BlockWeights<'_>) -> Result<Self> {
        let mut block = Self::new(*weights.layout().shape())?;
        for vector in block_vectors() {
            block.set_vector(vector, weights.vector(vector))?;
        }
        Ok(block)
    }

    /// Stores `weights`, row-major `[outputs][inputs]`.
    ///
    /// # Errors
    /// If the length is wrong or a value is not finite.
    pub fn set_matrix(
        &mut self,
        projection: Projection,
        weights: impl Into<Vec<f32>>,
    ) -> Result<()> {
        replace(
            "weights",
            &mut self.matrices[projection as usize],
            weights.into(),
        )
    }

    /// Stores an adapter of any rank: `down` is `[rank][inputs]` and `up` is `[outputs][rank]`,
    /// already multiplied by its strength.
    ///
    /// # Errors
    /// If the factors disagree or a value is not finite.
    pub fn set_adapter(
        &mut self,
        expert: Expert,
        projection: Projection,
        down: impl Into<Vec<f32>>,
        up: impl Into<Vec<f32>>,
    ) -> Result<()> {
        let (down, up) = (down.into(), up.into());
        let (inputs, outputs) = self.layout.shape().extent(projection);
        let rank = (down.len() / inputs).max(1);
        check_len("adapter's down factor", rank * inputs, down.len())?;
        check_len("adapter's up factor", rank * outputs, up.len())?;
        check_finite("an adapter", &down)?;
        check_finite("an adapter", &up)?;
        self.adapters.insert((expert, projection), [down, up]);
        Ok(())
    }

    /// Stores `values`. Those that only a quantised path uses are ignored.
    ///
    /// # Errors
    /// If the length is wrong or a value is not finite.
    pub fn set_vector(&mut self, vector: BlockVector, values: impl Into<Vec<f32>>) -> Result<()> {
        match self.vectors.get_mut(&self.layout.vector(vector).start) {
            Some(stored) => replace("block vector", stored, values.into()),
            None => Ok(()),
        }
    }

    /// Applies the block to `hidden`, row-major `[tokens][dim]`. Scratch is twice the hidden state
    /// plus a band of rows.
    ///
    /// # Errors
    /// If the inputs do not fit the block, or the result is not finite.
    pub fn run(&self, pass: &PassInputs<'_>, hidden: &mut [f32]) -> Result<()> {
        self.run_observed(pass, hidden, &mut |_, _| {})
    }

    /// Like [`Fp32Block::run`], and shows `observe` the input of every projection, a band of whole
    /// rows at a time.
    ///
    /// # Errors
    /// As for [`Fp32Block::run`].
    pub fn run_observed(
        &self,
        pass: &PassInputs<'_>,
        hidden: &mut [f32],
        observe: &mut dyn FnMut(Projection, &[f32]),
    ) -> Result<()> {
        let mut products = OwnProducts {
            block: self,
            expert: pass.expert,
            observe,
        };
        self.run_offloaded(pass, hidden, &mut products)
    }

    /// Like [`Fp32Block::run`], with `products` in place of the block's own matrices.
    #[doc(hidden)]
    pub fn run_offloaded(
        &self,
        pass: &PassInputs<'_>,
        hidden: &mut [f32],
        products: &mut dyn Offload,
    ) -> Result<()> {
        let shape = self.layout.shape();
        pass.validate(shape)?;
        check_len("hidden state", pass.tokens * shape.dim(), hidden.len())?;
        let mut modulation = pass.modulation.to_vec();
        math::add(&mut modulation, self.vector(BlockVector::Modulation));
        let rows = std::array::from_fn(|row| &modulation[row * shape.dim()..][..shape.dim()]);
        let mut run = Run {
            block: self,
            shape,
            pass,
            modulation: rows,
            products,
        };
        run.apply(hidden);
        check_finite("the block's output", hidden)
    }

    fn vector(&self, vector: BlockVector) -> &[f32] {
        &self.vectors[&self.layout.vector(vector).start]
    }
}

fn replace(what: &'static str, stored: &mut Vec<f32>, values: Vec<f32>) -> Result<()> {
    check_len(what, stored.len(), values.len())?;
    check_finite(what, &values)?;
    *stored = values;
    Ok(())
}

fn dequantise(matrix: QuantMatrix<'_>) -> Vec<f32> {
    let mut weights = Vec::with_capacity(matrix.inputs * matrix.outputs);
    for (output, scale) in matrix.scales.iter().enumerate() {
        weights.extend((0..matrix.inputs).map(|i| f32::from(matrix.level(i, output)) * scale));
    }
    weights
}

struct OwnProducts<'a> {
    block: &'a Fp32Block,
    expert: Expert,
    observe: &'a mut dyn FnMut(Projection, &[f32]),
}

impl Offload for OwnProducts<'_> {
    fn project(&mut self, projection: Projection, x: &[f32]) -> Vec<f32> {
        (self.observe)(projection, x);
        let bias = self.block.vector(BlockVector::Bias(projection));
        let mut y = math::linear(x, &self.block.matrices[projection as usize], bias);
        if let Some([down, up]) = self.block.adapters.get(&(self.expert, projection)) {
            let rank = up.len() / bias.len();
            math::add_product(&mut y, &math::linear(x, down, &vec![0.0; rank]), up, rank);
        }
        y
    }

    fn attend(&mut self, inputs: [&[f32]; 3], last_key_count: u32) -> Vec<f32> {
        let block = self.block.layout.shape();
        let shape = Attention {
            heads: block.heads as usize,
            key_heads: block.heads as usize,
            head_dim: block.head_dim as usize,
            scale: (block.head_dim as f32).sqrt().recip(),
        };
        let last_key_bias = (last_key_count as f32).ln();
        math::attend(shape, inputs, |_, _, scores| {
            scores[scores.len() - 1] += last_key_bias;
        })
    }
}

/// One application of a block.
struct Run<'a> {
    block: &'a Fp32Block,
    shape: &'a BlockShape,
    pass: &'a PassInputs<'a>,
    /// Shift, scale and gate for self-attention, then for the feed-forward layer.
    modulation: [&'a [f32]; 6],
    products: &'a mut dyn Offload,
}

impl Run<'_> {
    fn apply(&mut self, hidden: &mut [f32]) {
        let band = TOKEN_BAND * self.shape.dim();
        let ropes = self
            .pass
            .rope
            .chunks(TOKEN_BAND * self.shape.head_dim as usize);
        let (mut keys, mut values) = (Vec::with_capacity(hidden.len()), Vec::new());
        values.reserve_exact(hidden.len());
        for (x, rope) in hidden.chunks(band).zip(ropes.clone()) {
            let h = self.modulated(x, 0);
            let k = self.normed(Projection::SelfK, BlockVector::SelfKGain, &h);
            keys.extend(self.rotated(k, rope));
            values.extend(self.products.project(Projection::SelfV, &h));
        }
        let context = self.pass.context.rows;
        let context_keys = self.normed(Projection::CrossK, BlockVector::CrossKGain, context);
        let context_values = self.products.project(Projection::CrossV, context);
        for (x, rope) in hidden.chunks_mut(band).zip(ropes) {
            self.self_attention(x, rope, &keys, &values);
            self.cross_attention(x, &context_keys, &context_values);
            self.feed_forward(x);
        }
    }

    fn self_attention(&mut self, x: &mut [f32], rope: &[f32], keys: &[f32], values: &[f32]) {
        let h = self.modulated(x, 0);
        let q = self.normed(Projection::SelfQ, BlockVector::SelfQGain, &h);
        let mixed = self
            .products
            .attend([&self.rotated(q, rope), keys, values], 1);
        let update = self.products.project(Projection::SelfOut, &mixed);
        add_gated(x, &update, self.modulation[2]);
    }

    fn cross_attention(&mut self, x: &mut [f32], keys: &[f32], values: &[f32]) {
        let gain = self.block.vector(BlockVector::CrossNormGain);
        let bias = self.block.vector(BlockVector::CrossNormBias);
        let h = math::layer_norm(x, gain, bias, self.shape.eps);
        let q = self.normed(Projection::CrossQ, BlockVector::CrossQGain, &h);
        let mixed = self
            .products
            .attend([&q, keys, values], self.pass.context.last_row_count);
        math::add(x, &self.products.project(Projection::CrossOut, &mixed));
    }

    fn feed_forward(&mut self, x: &mut [f32]) {
        let h = self.modulated(x, 3);
        let mut inner = self.products.project(Projection::FfnUp, &h);
        math::map_in_place(&mut inner, math::gelu);
        let update = self.products.project(Projection::FfnDown, &inner);
        add_gated(x, &update, self.modulation[5]);
    }

    fn modulated(&self, x: &[f32], shift_row: usize) -> Vec<f32> {
        let (shift, scale) = (self.modulation[shift_row], self.modulation[shift_row + 1]);
        math::modulated_norm(x, shift, scale, self.shape.eps)
    }

    fn normed(&mut self, projection: Projection, gain: BlockVector, x: &[f32]) -> Vec<f32> {
        let mut y = self.products.project(projection, x);
        math::rms_norm(&mut y, self.block.vector(gain), self.shape.eps);
        y
    }

    fn rotated(&self, mut x: Vec<f32>, rope: &[f32]) -> Vec<f32> {
        let turns = rope.chunks(self.shape.head_dim as usize);
        for (row, turns) in x.chunks_mut(self.shape.dim()).zip(turns) {
            let turns = turns.as_chunks().0.iter().cycle();
            for ([a, b], [cos, sin]) in row.as_chunks_mut().0.iter_mut().zip(turns) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
        x
    }
}

fn add_gated(x: &mut [f32], update: &[f32], gate: &[f32]) {
    for ((value, update), gate) in x.iter_mut().zip(update).zip(gate.iter().cycle()) {
        *value += gate * update;
    }
}

#[cfg(test)]
mod tests;
