//! A transformer block in FP32 on the CPU: what the engines are measured against.
//!
//! It runs the same program as they do, with FP32 weights in the place of each GEMM's INT8 ones.

use std::borrow::Cow;
use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use heterovdiff_device::{Bytes, run_on_slices};
use heterovdiff_layout::program::{self, Builder, Cause, Op};
use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity, Stage, slot};
use heterovdiff_layout::{
    BlockLayout, BlockShape, BlockVector, BlockWeights, Expert, PassInputs, Projection, QuantMatrix,
};

use crate::config::block_vectors;
use crate::error::{check_finite, check_len};
use crate::{Error, Result, math};

/// Tokens that go through the feed-forward layer together.
const TOKEN_BAND: usize = 3072;

/// Does a block's matrix products elsewhere, for the column-split baseline of `bench stream`.
#[doc(hidden)]
pub trait Offload {
    /// The rows of `x` through `projection`, with its bias and adapter.
    fn project(&mut self, projection: Projection, x: &[f32]) -> Vec<f32>;
    /// The same through the gate.
    fn project_gate(&mut self, x: &[f32]) -> Vec<f32>;
    /// The fine part of sparse attention over queries, keys and values, with its selection.
    fn attend_sparsely(&mut self, qkv: [&[f32]; 3], sparsity: Sparsity) -> Vec<f32>;
    /// Attention over queries, keys and values, whose last key counts `last_key_count` times.
    fn attend(&mut self, qkv: [&[f32]; 3], last_key_count: u32) -> Vec<f32>;
}

/// One block's weights. Parts that are never set are zero.
pub struct Fp32Block {
    layout: BlockLayout,
    matrices: [Vec<f32>; 10],
    /// Empty if the layout has none.
    gate: Vec<f32>,
    adapters: HashMap<(Expert, Projection), [Vec<f32>; 2]>,
    /// The block's region, of which only the vectors are ever touched.
    region: Vec<f32>,
    sparsity: Option<Sparsity>,
}

impl Fp32Block {
    /// A block of zeros.
    ///
    /// # Errors
    /// If the kernels cannot run the shape.
    pub fn new(shape: BlockShape) -> Result<Self> {
        Ok(Self::of_layout(BlockLayout::new(shape)?))
    }

    pub(crate) fn of_layout(layout: BlockLayout) -> Self {
        Self {
            layout,
            matrices: Projection::ALL.map(|p| vec![0.0; layout.matrix(p).tiles().len()]),
            gate: vec![0.0; layout.gate().map_or(0, |gate| gate.tiles().len())],
            adapters: HashMap::new(),
            region: vec![0.0; layout.bytes() / size_of::<f32>()],
            sparsity: None,
        }
    }

    /// With sparse self-attention, on tokens in cube order.
    #[doc(hidden)]
    #[must_use]
    pub fn with_sparsity(self, sparsity: Option<Sparsity>) -> Self {
        Self { sparsity, ..self }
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
        block.set_gate(weights.gate().map(dequantise).unwrap_or_default())?;
        Ok(block)
    }

    /// A region's vectors alone, for [`Fp32Block::run_offloaded`].
    #[doc(hidden)]
    pub fn vectors_of(weights: BlockWeights<'_>) -> Result<Self> {
        let mut block = Self::of_layout(*weights.layout());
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
        replace_matrix(&mut self.matrices[projection as usize], weights.into())
    }

    pub(crate) fn set_gate(&mut self, weights: Vec<f32>) -> Result<()> {
        replace_matrix(&mut self.gate, weights)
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
        if block_vectors().any(|used| used == vector) {
            let (values, bytes) = (values.into(), self.layout.vector(vector));
            let stored = cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut self.region)[bytes]);
            check_len("block vector", stored.len(), values.len())?;
            check_finite("block vector", &values)?;
            stored.copy_from_slice(&values);
        }
        Ok(())
    }

    /// Applies the block to `hidden`, row-major `[tokens][dim]`, with dense attention. Scratch is four
    /// times the hidden state, or a band of the feed-forward layer's rows.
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
        self.run_program(
            pass,
            hidden,
            &mut |stage, _, operands| match (stage, operands) {
                (Stage::Projection(projection), [x]) => {
                    observe(projection, x);
                    Some(self.project(pass.expert, projection, x))
                }
                // Its input is that of the queries, which `observe` has seen.
                (Stage::Coarse, [x]) => Some(math::linear(
                    x,
                    &self.gate,
                    self.vector(BlockVector::GateBias),
                )),
                _ => None,
            },
        )
    }

    /// Like [`Fp32Block::run`], with `products` in place of the block's own matrices.
    #[doc(hidden)]
    pub fn run_offloaded(
        &self,
        pass: &PassInputs<'_>,
        hidden: &mut [f32],
        products: &mut dyn Offload,
    ) -> Result<()> {
        self.run_program(
            pass,
            hidden,
            &mut |stage, op, operands| match (stage, op, operands) {
                (Stage::Projection(projection), _, [x]) => Some(products.project(projection, x)),
                (Stage::Coarse, _, [x]) => Some(products.project_gate(x)),
                (_, Op::Attention(op), [q, k, v]) => Some(match (stage, self.sparsity) {
                    (Stage::SelfAttention, Some(sparsity)) => {
                        products.attend_sparsely([q, k, v], sparsity)
                    }
                    _ => products.attend([q, k, v], op.last_key_count.most() as u32),
                }),
                _ => None,
            },
        )
    }

    fn run_program(
        &self,
        pass: &PassInputs<'_>,
        hidden: &mut [f32],
        substitute: &mut Substitute<'_>,
    ) -> Result<()> {
        let shape = self.layout.shape();
        pass.validate(shape)?;
        check_len("hidden state", pass.tokens * shape.dim(), hidden.len())?;
        let block = BlockProgram::new(&self.layout, pass).with_sparsity(self.sparsity);
        let mut builder = Builder::new();
        let stages = block.describe_in_bands(Part::Whole, TOKEN_BAND, &mut builder);

        let mut buffers = [const { Bytes::Read(&[]) }; slot::CACHE];
        buffers[slot::WEIGHTS] = Bytes::Read(cast_slice(&self.region));
        buffers[slot::HIDDEN] = Bytes::Written(cast_slice_mut(hidden));
        buffers[slot::MODULATION] = Bytes::Read(cast_slice(pass.modulation));
        buffers[slot::ROPE] = Bytes::Read(cast_slice(pass.rope));
        buffers[slot::CONTEXT] = Bytes::Read(cast_slice(pass.context.rows));
        let outcome = builder.program().and_then(|program| {
            run_on_slices(program, buffers.into(), &mut |number, op, operands| {
                substitute(stages[number], op, operands)
            })
        });
        outcome.map_err(|error: program::Error| match error.cause {
            Cause::NotFinite => Error::not_finite("the block's output"),
            _ => Error::Invalid(format!("the block cannot run in FP32: {error}")),
        })
    }

    fn vector(&self, vector: BlockVector) -> &[f32] {
        cast_slice(&cast_slice::<_, u8>(&self.region)[self.layout.vector(vector)])
    }

    fn project(&self, expert: Expert, projection: Projection, x: &[f32]) -> Vec<f32> {
        let bias = self.vector(BlockVector::Bias(projection));
        let mut y = math::linear(x, &self.matrices[projection as usize], bias);
        if let Some([down, up]) = self.adapters.get(&(expert, projection)) {
            let rank = up.len() / bias.len();
            math::add_product(&mut y, &math::linear(x, down, &vec![0.0; rank]), up, rank);
        }
        y
    }
}

/// May give the result of a GEMM or an attention, from its operands.
type Substitute<'a> = dyn FnMut(Stage, &Op, &[Cow<'_, [f32]>]) -> Option<Vec<f32>> + 'a;

fn replace_matrix(stored: &mut Vec<f32>, weights: Vec<f32>) -> Result<()> {
    check_len("weights", stored.len(), weights.len())?;
    check_finite("weights", &weights)?;
    *stored = weights;
    Ok(())
}

pub(crate) fn dequantise(matrix: QuantMatrix<'_>) -> Vec<f32> {
    let mut weights = Vec::with_capacity(matrix.inputs * matrix.outputs);
    for (output, scale) in matrix.scales.iter().enumerate() {
        weights.extend((0..matrix.inputs).map(|i| f32::from(matrix.level(i, output)) * scale));
    }
    weights
}

#[cfg(test)]
mod tests;
