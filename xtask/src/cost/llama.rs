//! Llama's layers as a program, built from public items as an embedder would.

use heterovdiff_layout::program::Element::{F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Attention, Builder, Error, Gemm, Matrix, Norm, Op, Pairing, Rope, Shape,
    Size, Tensor,
};
use hexagon_ops::Npu;

use super::workloads;

/// Tokens of the prompt that is modelled.
pub const PROMPT: usize = 1024;
/// Tokens of a prompt that llama.cpp gives a back end at once.
pub const GGML_PIECE: usize = 512;

pub const LLAMA_3_2_1B: Llama = Llama {
    layers: 16,
    heads: 32,
    kv_heads: 8,
    head_size: 64,
    ffn: 8192,
    vocabulary: 128_256,
};

const WEIGHTS: usize = 0;
const HIDDEN: usize = 1;
const TABLE: usize = 2;
const CACHES: usize = 3;
const LOGITS: usize = 4;

pub struct Llama {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub ffn: usize,
    pub vocabulary: usize,
}

impl Llama {
    fn dim(&self) -> usize {
        self.heads * self.head_size
    }

    /// A layer's weights, over `dim`.
    fn layer_outputs(&self) -> usize {
        2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.ffn
    }

    /// A multiply-add counts as two. Attention counts only the keys that each query sees.
    pub fn prefill_operations(&self, tokens: usize) -> f64 {
        let (outputs, scores) = (self.layer_outputs(), tokens * (tokens + 1) / 2);
        (self.layers * self.dim() * (2 * tokens * outputs + 4 * scores)) as f64
    }

    /// Of all layers' matrices and the output head.
    pub fn weights(&self) -> usize {
        self.dim() * (self.layers * self.layer_outputs() + self.vocabulary)
    }

    /// All layers and the last norm, on `tokens` new tokens that make `keys` in all.
    pub fn run(
        &self,
        npu: &mut Npu<'_>,
        form: Form,
        tokens: usize,
        keys: usize,
    ) -> Result<(), Error> {
        let lengths = [tokens, keys];
        let sizes = match form.is_ggml {
            true => lengths.map(Size::fixed),
            false => [Size::variable(0, PROMPT), Size::variable(1, 2 * PROMPT)],
        };
        workloads::run(npu, self.build(form, sizes).program()?, &[], &lengths)
    }

    fn build(&self, form: Form, [tokens, keys]: [Size; 2]) -> Builder<'static> {
        let (dim, head_size) = (self.dim(), self.head_size);
        let stored = Tensor::new(HIDDEN, F32, Shape::rows(tokens, dim));
        let table = Tensor::new(TABLE, F32, Shape::rows(tokens, head_size));
        let gain = Tensor::new(WEIGHTS, F32, Shape::vector(dim));
        let norm = |hidden| Norm::rms(hidden, 1e-5).with_gain(gain);
        let (mut weights_end, mut caches_end) = (gain.bytes(&[]).end, 0);
        let mut linear = |input: Tensor, outputs: usize| {
            let matrix = Matrix::new(WEIGHTS, input.shape.width(), outputs).at(weights_end);
            weights_end = matrix.bytes().end;
            Gemm::new(input, matrix)
        };

        let (mut builder, mut hidden) = (Builder::new(), stored);
        for _ in 0..self.layers {
            let cached = Shape::rows(keys, head_size).with_heads(self.kv_heads);
            let [keys, values] = form.cache(caches_end, cached);
            caches_end = values.bytes(&[]).end;
            let x = builder.local(norm(hidden));
            let qkv = [self.heads, self.kv_heads, self.kv_heads]
                .map(|heads| linear(x, heads * head_size).with_heads(heads));
            let [q, k, v] = form.project(&mut builder, qkv, table);
            builder.write(Op::Append(k), keys);
            builder.write(Op::Append(v), values);
            let x = builder.local(Attention::new(q, keys, values).with_causal(true));
            hidden = form.add(&mut builder, hidden, linear(x, dim));

            let x = builder.local(norm(hidden));
            let [gate, up] = [self.ffn; 2].map(|ffn| builder.local(linear(x, ffn)));
            let x = builder.local(Activate::new(Activation::Silu, gate).times(up));
            hidden = form.add(&mut builder, hidden, linear(x, dim));
        }
        builder.write(norm(hidden), stored);
        if form.has_head {
            let before = (tokens.most() - 1) * dim * F32.bytes();
            let last = Tensor::new(HIDDEN, F32, Shape::vector(dim)).at(before);
            let logits = Tensor::new(LOGITS, F32, Shape::vector(self.vocabulary));
            builder.write(linear(last, self.vocabulary), logits);
        }
        builder
    }
}

/// How the model is written as a program.
#[derive(Clone, Copy)]
pub struct Form {
    /// With fixed sizes, an FP32 residual in locals, and the order and the RoPE of ggml's graph.
    is_ggml: bool,
    /// Whether keys and values are token-major tensors, which attention tiles again in each run.
    pub has_plain_cache: bool,
    /// Whether the output head runs, on the last token.
    pub has_head: bool,
}

impl Form {
    /// As an embedder of programs would write it.
    pub const OWN: Self = Self {
        is_ggml: false,
        has_plain_cache: false,
        has_head: false,
    };
    /// As the ggml back end does.
    pub const GGML: Self = Self {
        is_ggml: true,
        has_plain_cache: true,
        has_head: true,
    };

    fn cache(self, offset: usize, shape: Shape) -> [Tensor; 2] {
        if !self.has_plain_cache {
            return Tensor::cache(CACHES, offset, F16, shape);
        }
        let keys = Tensor::new(CACHES, F16, shape).at(offset);
        [keys, keys.at(keys.bytes(&[]).end)]
    }

    /// The rotated queries and keys, and the values.
    fn project(self, builder: &mut Builder<'_>, qkv: [Gemm; 3], table: Tensor) -> [Tensor; 3] {
        if !self.is_ggml {
            let [q, k, v] = qkv.map(|gemm| builder.local(gemm));
            let [q, k] = [q, k].map(|x| builder.local(Rope::new(x, table, Pairing::SplitHalf)));
            return [q, k, v];
        }
        let rotated = |builder: &mut Builder<'_>, gemm| {
            let x = builder.local(gemm);
            builder.local(Rope::new(x, table, Pairing::Adjacent))
        };
        let [q, k, v] = qkv;
        let (q, v) = (rotated(builder, q), builder.local(v));
        [q, rotated(builder, k), v]
    }

    /// The residual stream after `update`.
    fn add(self, builder: &mut Builder<'_>, hidden: Tensor, update: Gemm) -> Tensor {
        if self.is_ggml {
            let update = builder.local_as(F32, update);
            return builder.local_as(F32, Op::Add(update, hidden));
        }
        let update = builder.local(update);
        builder.write(Op::Add(hidden, update), hidden);
        hidden
    }
}
