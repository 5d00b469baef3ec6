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

pub const LLAMA_3_2_1B: Llama = Llama {
    layers: 16,
    heads: 32,
    kv_heads: 8,
    head_size: 64,
    ffn: 8192,
};

const WEIGHTS: usize = 0;
const HIDDEN: usize = 1;
const TABLE: usize = 2;
const CACHES: usize = 3;

pub struct Llama {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub ffn: usize,
}

impl Llama {
    fn dim(&self) -> usize {
        self.heads * self.head_size
    }

    /// A multiply-add counts as two. Attention counts only the keys that each query sees.
    pub fn prefill_operations(&self, tokens: usize) -> f64 {
        let outputs = 2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.ffn;
        let scores = tokens * (tokens + 1) / 2;
        (self.layers * self.dim() * (2 * tokens * outputs + 4 * scores)) as f64
    }

    /// All layers and the last norm, on `tokens` new tokens that make `keys` in all.
    pub fn run(&self, npu: &mut Npu<'_>, tokens: usize, keys: usize) -> Result<(), Error> {
        workloads::run(npu, self.build().program()?, &[], &[tokens, keys])
    }

    fn build(&self) -> Builder<'static> {
        let (tokens, keys) = (Size::variable(0, PROMPT), Size::variable(1, 2 * PROMPT));
        let (dim, head_size) = (self.dim(), self.head_size);
        let hidden = Tensor::new(HIDDEN, F32, Shape::rows(tokens, dim));
        let table = Tensor::new(TABLE, F32, Shape::rows(tokens, head_size));
        let gain = Tensor::new(WEIGHTS, F32, Shape::vector(dim));
        let norm = Norm::rms(hidden, 1e-5).with_gain(gain);
        let (mut weights_end, mut caches_end) = (gain.bytes(&[]).end, 0);
        let mut linear = |input: Tensor, outputs: usize| {
            let matrix = Matrix::new(WEIGHTS, input.shape.width(), outputs).at(weights_end);
            weights_end = matrix.bytes().end;
            Gemm::new(input, matrix)
        };

        let mut builder = Builder::new();
        for _ in 0..self.layers {
            let cached = Shape::rows(keys, head_size).with_heads(self.kv_heads);
            let [keys, values] = Tensor::cache(CACHES, caches_end, F16, cached);
            caches_end = values.bytes(&[]).end;
            let x = builder.local(norm);
            let [q, k, v] = [self.heads, self.kv_heads, self.kv_heads]
                .map(|heads| builder.local(linear(x, heads * head_size).with_heads(heads)));
            let [q, k] = [q, k].map(|x| builder.local(Rope::new(x, table, Pairing::SplitHalf)));
            builder.write(Op::Append(k), keys);
            builder.write(Op::Append(v), values);
            let x = builder.local(Attention::new(q, keys, values).with_causal(true));
            let x = builder.local(linear(x, dim));
            builder.write(Op::Add(hidden, x), hidden);

            let x = builder.local(norm);
            let [gate, up] = [self.ffn; 2].map(|ffn| builder.local(linear(x, ffn)));
            let x = builder.local(Activate::new(Activation::Silu, gate).times(up));
            let x = builder.local(linear(x, dim));
            builder.write(Op::Add(hidden, x), hidden);
        }
        builder.write(norm, hidden);
        builder
    }
}
