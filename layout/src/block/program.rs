//! Wan's block as a program: the one description that the NPU, the GPU and the FP32 path run.
//!
//! ```text
//! hidden += gate * out(attention(rope(rms(q(x))), rope(rms(k(x))), v(x)))   x = modulated norm of hidden
//! hidden += out(attention(rms(q(x)), rms(k(context)), v(context)))          x = layer norm of hidden
//! hidden += gate * down(gelu(up(x)))                                        x = modulated norm of hidden
//! ```
//!
//! With a [`Sparsity`], self-attention is FastWan's. A capital is the mean of each cube, and a block
//! that has no gate leaves out the second term:
//!
//! ```text
//! attention(q, k, v, only the cubes with the largest Q K^T) + gate_projection(x) * attention(Q, K, V)
//! ```
//!
//! It lies here, and not with the rest of Wan, because the kernel crates' `block` functions run it too.

pub use super::sparsity::{Sparsity, cube_order};
use crate::program::{
    Activate, Activation, Attention, Builder, Element, Gemm, Matrix, Norm, Op, Pairing, Pool, Rope,
    Select, Shape, Tensor, Unpool, limits,
};
use crate::{
    BlockLayout, BlockShape, BlockVector, Expert, MatrixLayout, PassInputs, Projection, tile,
};

/// The slots of a [`BlockProgram`]'s buffers.
pub mod slot {
    /// The block's region.
    pub const WEIGHTS: usize = 0;
    /// `[tokens][dim]`, updated in place.
    pub const HIDDEN: usize = 1;
    /// As in [`PassInputs`](crate::PassInputs).
    pub const MODULATION: usize = 2;
    /// As in [`PassInputs`](crate::PassInputs).
    pub const ROPE: usize = 3;
    /// The context's rows.
    pub const CONTEXT: usize = 4;
    /// Cross-attention's keys and values. [`Part::Whole`](super::Part::Whole) has none.
    pub const CACHE: usize = 5;
}

/// How much of the block a program holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// All of it.
    Whole,
    /// Fills the cache, which serves every sampling step with the same expert and context.
    Context,
    /// The rest, which reads that cache.
    Forward,
}

/// What an operation is for, as errors and timings name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The norm before this projection.
    Norm(Projection),
    /// The GEMM, and what finishes its result: a norm, RoPE, an activation or a residual sum.
    Projection(Projection),
    /// Attention among the tokens.
    SelfAttention,
    /// In sparse self-attention: the means of the cubes' queries and keys, and the choice of cubes.
    Selection,
    /// Its coarse part: attention among the means, the gate's projection, and the gated sum.
    Coarse,
    /// Attention to the context.
    CrossAttention,
}

/// The stage of each operation, by its number.
pub type Stages = [Stage; BlockProgram::MAX_OPERATIONS];

/// One block at the sizes of one pass. Every size is fixed, so a run takes no lengths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockProgram<'a> {
    /// Where the weights are.
    pub layout: &'a BlockLayout,
    /// Whose adapters apply.
    pub expert: Expert,
    /// Rows of the hidden state.
    pub tokens: usize,
    /// Rows of the context.
    pub context_rows: usize,
    /// How many keys the context's last row stands for.
    pub last_row_count: u32,
    /// The type of the hidden state.
    pub hidden: Element,
    /// What self-attention skips, of tokens in cube order. With none it is dense, and has no gate.
    pub sparsity: Option<Sparsity>,
}

impl<'a> BlockProgram<'a> {
    /// Enough for any pass that is valid.
    pub const MAX_OPERATIONS: usize = 128;

    /// With an FP32 hidden state, and dense attention.
    #[must_use]
    pub fn new(layout: &'a BlockLayout, pass: &PassInputs<'_>) -> Self {
        Self {
            layout,
            expert: pass.expert,
            tokens: pass.tokens,
            context_rows: pass.context.rows.len() / layout.shape().dim(),
            last_row_count: pass.context.last_row_count,
            hidden: Element::F32,
            sparsity: None,
        }
    }

    /// Sets [`sparsity`](Self::sparsity).
    #[must_use]
    pub const fn with_sparsity(mut self, sparsity: Option<Sparsity>) -> Self {
        self.sparsity = sparsity;
        self
    }

    /// Those of self-attention's two products, a multiply-add counted as two. If it is sparse, every
    /// cube counts as equally likely to be chosen.
    #[must_use]
    pub fn attention_operations(&self) -> u64 {
        let dense = self.pair_operations(self.tokens);
        self.sparsity.map_or(dense, |Sparsity { groups, chosen }| {
            dense / groups.count(self.tokens).max(1) as u64 * chosen as u64
        })
    }

    /// Those of the whole block, likewise.
    #[must_use]
    pub fn operations(&self) -> u64 {
        let shape = self.layout.shape();
        let dense = shape.operations(self.expert, self.tokens, self.context_rows);
        let more = self.sparsity.map_or(0, |sparsity| {
            let coarse = self.pair_operations(sparsity.groups.count(self.tokens));
            let gate = 2 * self.tokens as u64 * (shape.dim() as u64).pow(2);
            self.layout.gate().map_or(coarse / 2, |_| coarse + gate)
        });
        dense - self.pair_operations(self.tokens) + self.attention_operations() + more
    }

    /// Those of dense attention among so many `rows`.
    fn pair_operations(&self, rows: usize) -> u64 {
        4 * (rows as u64).pow(2) * self.layout.shape().dim() as u64
    }

    /// The keys and the values in [`slot::CACHE`].
    #[must_use]
    pub fn cache(&self) -> [Tensor; 2] {
        Tensor::cache(slot::CACHE, 0, Element::F16, self.heads(self.context_rows))
    }

    /// Adds the operations of `part` to `builder`. The result names the stages of only those.
    pub fn describe(&self, part: Part, builder: &mut Builder<'_>) -> Stages {
        self.describe_in_bands(part, self.tokens, builder)
    }

    /// Likewise, with the feed-forward layer in bands of about `rows` tokens. That saves memory on
    /// an engine that holds every local whole.
    pub fn describe_in_bands(&self, part: Part, rows: usize, builder: &mut Builder<'_>) -> Stages {
        let mut writer = Writer {
            block: *self,
            builder,
            stages: [Stage::SelfAttention; Self::MAX_OPERATIONS],
        };
        if part == Part::Context {
            writer.context(Some(self.cache()));
            return writer.stages;
        }
        let hidden = Tensor::new(slot::HIDDEN, self.hidden, self.rows(self.tokens));
        // These come first, so that none parts a GEMM from the operations that are fused with it.
        let attention = writer.modulation(0, Projection::SelfQ, Projection::SelfOut);
        let feed_forward = writer.modulation(3, Projection::FfnUp, Projection::FfnDown);
        writer.self_attention(hidden, &attention);
        let context = match part {
            Part::Whole => writer.context(None),
            _ => self.cache(),
        };
        writer.cross_attention(hidden, context);

        // A band's inner activations must also stay within the limit on a tensor's size.
        let shape = self.layout.shape();
        let most = limits::VALUES / shape.ffn as usize / tile::SIDE * tile::SIDE;
        let band = rows.max(self.tokens.div_ceil(MAX_BANDS)).clamp(1, most);
        for first in (0..self.tokens).step_by(band) {
            let rows = self.rows(band.min(self.tokens - first));
            let offset = first.saturating_mul(shape.dim() * self.hidden.bytes());
            let hidden = Tensor::new(slot::HIDDEN, self.hidden, rows).at(offset);
            writer.feed_forward(hidden, &feed_forward);
        }
        writer.stages
    }

    fn rows(&self, count: usize) -> Shape {
        Shape::rows(count, self.layout.shape().dim())
    }

    /// Rows as attention takes them.
    fn heads(&self, count: usize) -> Shape {
        let shape = self.layout.shape();
        Shape::rows(count, shape.head_dim as usize).with_heads(shape.heads as usize)
    }

    fn vector(&self, vector: BlockVector, shape: Shape) -> Tensor {
        Tensor::new(slot::WEIGHTS, Element::F32, shape).at(self.layout.vector(vector).start)
    }

    fn eps(&self) -> f32 {
        self.layout.shape().eps.max(1e-30)
    }
}

const fn matrix(at: MatrixLayout) -> Matrix {
    Matrix::new(slot::WEIGHTS, at.inputs, at.outputs).at(at.offset)
}

/// The largest pass needs this many bands of the widest feed-forward layer.
const MAX_BANDS: usize = 16;

/// How the sampling step changes a layer: its norm is scaled and shifted, and its update gated.
struct Modulation {
    shift: Tensor,
    scale: Tensor,
    gate: Tensor,
}

struct Writer<'a, 'b> {
    block: BlockProgram<'a>,
    builder: &'a mut Builder<'b>,
    stages: Stages,
}

impl Writer<'_, '_> {
    fn self_attention(&mut self, hidden: Tensor, modulation: &Modulation) {
        let input = self.modulated_norm(hidden, modulation, Projection::SelfQ);
        let head_dim = self.block.layout.shape().head_dim as usize;
        let angles = Shape::rows(hidden.shape.tokens, head_dim);
        let table = Tensor::new(slot::ROPE, Element::F32, angles);
        let [queries, keys] = [
            (Projection::SelfQ, BlockVector::SelfQGain),
            (Projection::SelfK, BlockVector::SelfKGain),
        ]
        .map(|(projection, gain)| {
            let normalised = self.project_and_normalise(projection, input, gain);
            let rope = Rope::new(normalised, table, Pairing::Adjacent);
            self.builder.local(rope)
        });
        let values = self.project(Projection::SelfV, input);
        self.begin(Stage::SelfAttention);
        let attention = Attention::new(queries, keys, values);
        let attended = match self.block.sparsity {
            Some(sparsity) => self.sparse_attention(attention, sparsity, input),
            None => self.builder.local(attention),
        };
        let update = self.project(Projection::SelfOut, attended);
        self.add_gated(hidden, update, modulation);
    }

    /// `input` is what the queries, the keys and the values were projected from.
    fn sparse_attention(&mut self, dense: Attention, sparsity: Sparsity, input: Tensor) -> Tensor {
        let Sparsity { groups, chosen } = sparsity;
        self.begin(Stage::Selection);
        let [queries, keys] =
            [dense.queries, dense.keys].map(|rows| self.builder.local(Pool::new(rows, groups)));
        let lists = self.builder.local(Select::new(queries, keys, chosen));
        self.begin(Stage::SelfAttention);
        let fine = self.builder.local(dense.with_lists(groups, lists));
        let Some(gate) = self.block.layout.gate() else {
            return fine;
        };

        // The gate comes last, so that it can take the room of the keys.
        self.begin(Stage::Coarse);
        let values = self.builder.local(Pool::new(dense.values, groups));
        let coarse = self.builder.local(Attention::new(queries, keys, values));
        let bias = self.block.vector(BlockVector::GateBias, self.block.rows(1));
        let gate = Gemm::new(input, matrix(gate)).with_bias(bias);
        let gate = self.builder.local(gate.with_heads(fine.shape.heads));
        self.builder.local(Unpool::new(fine, gate, coarse, groups))
    }

    /// Cross-attention's keys and values, which are also stored in `cache` if there is one.
    fn context(&mut self, cache: Option<[Tensor; 2]>) -> [Tensor; 2] {
        let rows = self.block.rows(self.block.context_rows);
        let context = Tensor::new(slot::CONTEXT, Element::F32, rows);
        let keys = self.project_and_normalise(Projection::CrossK, context, BlockVector::CrossKGain);
        if let Some([cached, _]) = cache {
            self.builder.write(Op::Append(keys), cached);
        }
        let values = self.project(Projection::CrossV, context);
        if let Some([_, cached]) = cache {
            self.builder.write(Op::Append(values), cached);
        }
        [keys, values]
    }

    fn cross_attention(&mut self, hidden: Tensor, [keys, values]: [Tensor; 2]) {
        let block = self.block;
        self.begin(Stage::Norm(Projection::CrossQ));
        let norm = Norm::layer(hidden, block.eps())
            .with_gain(block.vector(BlockVector::CrossNormGain, block.rows(1)))
            .with_bias(block.vector(BlockVector::CrossNormBias, block.rows(1)));
        let input = self.builder.local(norm);
        let queries =
            self.project_and_normalise(Projection::CrossQ, input, BlockVector::CrossQGain);
        self.begin(Stage::CrossAttention);
        let attention = Attention::new(queries, keys, values);
        let count = block.last_row_count.min(u32::MAX - 1);
        let attention = attention.with_last_key_count(count as usize);
        let attended = self.builder.local(attention);
        let update = self.project(Projection::CrossOut, attended);
        self.builder.write(Op::Add(hidden, update), hidden);
    }

    fn feed_forward(&mut self, hidden: Tensor, modulation: &Modulation) {
        let input = self.modulated_norm(hidden, modulation, Projection::FfnUp);
        let inner = self.project(Projection::FfnUp, input);
        let inner = self
            .builder
            .local(Activate::new(Activation::GeluTanh, inner));
        let update = self.project(Projection::FfnDown, inner);
        self.add_gated(hidden, update, modulation);
    }

    fn begin(&mut self, stage: Stage) {
        let rest = self.stages.iter_mut().skip(self.builder.count());
        rest.for_each(|later| *later = stage);
    }

    fn project(&mut self, projection: Projection, input: Tensor) -> Tensor {
        self.begin(Stage::Projection(projection));
        let BlockProgram { layout, expert, .. } = self.block;
        let weights = matrix(layout.matrix(projection));
        let bias = self.block.vector(
            BlockVector::Bias(projection),
            Shape::vector(weights.outputs),
        );
        let mut gemm = Gemm::new(input, weights).with_bias(bias);
        gemm.adapter = layout.adapter(expert, projection).map(|it| it.map(matrix));
        use Projection::{CrossK, CrossQ, CrossV, SelfK, SelfQ, SelfV};
        if let SelfQ | SelfK | SelfV | CrossQ | CrossK | CrossV = projection {
            gemm.heads = layout.shape().heads as usize;
        }
        self.builder.local(gemm)
    }

    fn project_and_normalise(
        &mut self,
        projection: Projection,
        input: Tensor,
        gain: BlockVector,
    ) -> Tensor {
        let norm = Norm::rms(self.project(projection, input), self.block.eps());
        let gain = self.block.vector(gain, self.block.heads(1));
        self.builder.local(norm.with_gain(gain))
    }

    /// Three rows of the block's modulation table from `first_row` on, each plus the same row of
    /// the pass's, for the layer that starts and ends with these projections.
    fn modulation(&mut self, first_row: usize, start: Projection, end: Projection) -> Modulation {
        let table = self
            .block
            .vector(BlockVector::Modulation, self.block.rows(1));
        let mut sum = |row: usize, stage: Stage| {
            self.begin(stage);
            let offset = (first_row + row) * table.shape.width() * size_of::<f32>();
            let of_pass = Tensor::new(slot::MODULATION, Element::F32, table.shape).at(offset);
            let sum = Op::Add(table.at(table.offset + offset), of_pass);
            self.builder.local_as(Element::F32, sum)
        };
        Modulation {
            shift: sum(0, Stage::Norm(start)),
            scale: sum(1, Stage::Norm(start)),
            gate: sum(2, Stage::Projection(end)),
        }
    }

    fn modulated_norm(&mut self, hidden: Tensor, by: &Modulation, before: Projection) -> Tensor {
        self.begin(Stage::Norm(before));
        let norm = Norm::layer(hidden, self.block.eps()).with_modulation(by.scale);
        self.builder.local(norm.with_bias(by.shift))
    }

    fn add_gated(&mut self, hidden: Tensor, update: Tensor, modulation: &Modulation) {
        let gated = self.builder.local(Op::Multiply(update, modulation.gate));
        self.builder.write(Op::Add(hidden, gated), hidden);
    }
}

impl BlockShape {
    /// Operations in one block, a multiply-add counted as two.
    #[must_use]
    pub fn operations(&self, expert: Expert, tokens: usize, context_rows: usize) -> u64 {
        let projections: u64 = Projection::ALL
            .into_iter()
            .map(|projection| {
                let rows = match projection {
                    Projection::CrossK | Projection::CrossV => context_rows,
                    _ => tokens,
                };
                let (inputs, outputs) = self.extent(projection);
                let per_row = inputs * outputs + self.rank(expert, projection) * (inputs + outputs);
                2 * rows as u64 * per_row as u64
            })
            .sum();
        projections + 4 * tokens as u64 * (tokens + context_rows) as u64 * self.dim() as u64
    }
}
