//! One transformer block: self-attention, cross-attention and a feed-forward layer.

mod sparse;
mod weights;

use alloc::vec;
use alloc::vec::Vec;

use heterovdiff_layout::wan::Sparsity;
use heterovdiff_layout::{BlockVector, PassInputs, Projection};
pub use weights::FloatBlock;

use crate::attention::{Problem, Shape};
use crate::ops::{gelu, layer_norm, matmul, rms_norm, rotate, widen};

impl FloatBlock {
    /// The block's output for `hidden`, `[tokens][dim]`.
    #[must_use]
    pub fn forward(&self, inputs: &PassInputs<'_>, hidden: &[f32]) -> Vec<f64> {
        self.forward_rows(inputs, hidden, &(0..inputs.tokens).collect::<Vec<_>>())
    }

    /// The output of the given `rows` only. They still attend to every token.
    #[must_use]
    pub fn forward_rows(
        &self,
        inputs: &PassInputs<'_>,
        hidden: &[f32],
        rows: &[usize],
    ) -> Vec<f64> {
        self.forward_sparse(inputs, None, hidden, rows)
    }

    /// The same, with FastWan's self-attention if there is a `sparsity`.
    #[doc(hidden)]
    #[must_use]
    pub fn forward_sparse(
        &self,
        inputs: &PassInputs<'_>,
        sparsity: Option<Sparsity>,
        hidden: &[f32],
        rows: &[usize],
    ) -> Vec<f64> {
        let pass = Pass {
            block: self,
            inputs,
            sparsity,
            dim: self.shape().dim(),
            eps: self.shape().eps.into(),
        };
        let hidden = widen(hidden);
        let mut x = pass.pick(&hidden, rows);
        let attended = pass.self_attention(&hidden, rows);
        add_gated(&mut x, &attended, &pass.modulation(GATE));
        let attended = pass.cross_attention(&x);
        add_gated(&mut x, &attended, &vec![1.0; pass.dim]);
        let mut inner = pass.project(Projection::FfnUp, &pass.modulated(&x, FFN));
        inner.iter_mut().for_each(|value| *value = gelu(*value));
        add_gated(
            &mut x,
            &pass.project(Projection::FfnDown, &inner),
            &pass.modulation(FFN + GATE),
        );
        x
    }
}

// Rows of the modulation. The feed-forward layer's three follow self-attention's.
const SHIFT: usize = 0;
const SCALE: usize = 1;
const GATE: usize = 2;
const FFN: usize = 3;

struct Pass<'a> {
    block: &'a FloatBlock,
    inputs: &'a PassInputs<'a>,
    sparsity: Option<Sparsity>,
    dim: usize,
    eps: f64,
}

impl Pass<'_> {
    fn self_attention(&self, hidden: &[f64], rows: &[usize]) -> Vec<f64> {
        let h = self.modulated(hidden, 0);
        let head_dim = self.block.shape().head_dim as usize;
        let rotated = |projection, gain, tokens: &[usize]| {
            let mut y = self.normed_projection(projection, gain, &self.pick(&h, tokens));
            for (row, token) in y.chunks_mut(self.dim).zip(tokens) {
                rotate(row, &self.inputs.rope[token * head_dim..][..head_dim]);
            }
            y
        };
        let all: Vec<_> = (0..self.inputs.tokens).collect();
        let q = |tokens| rotated(Projection::SelfQ, BlockVector::SelfQGain, tokens);
        let k = rotated(Projection::SelfK, BlockVector::SelfKGain, &all);
        let v = self.project(Projection::SelfV, &h);
        let attended = match self.sparsity {
            Some(sparsity) => self.sparse_attention(sparsity, [&h, &q(&all), &k, &v], rows),
            None => self.attend(q(rows), k, v, 1),
        };
        self.project(Projection::SelfOut, &attended)
    }

    fn cross_attention(&self, x: &[f64]) -> Vec<f64> {
        let [gain, bias] = [BlockVector::CrossNormGain, BlockVector::CrossNormBias]
            .map(|vector| widen(self.block.vector(vector)));
        let context = widen(self.inputs.context.rows);
        let q = self.normed_projection(
            Projection::CrossQ,
            BlockVector::CrossQGain,
            &self.normed(x, &gain, &bias),
        );
        let k = self.normed_projection(Projection::CrossK, BlockVector::CrossKGain, &context);
        let v = self.project(Projection::CrossV, &context);
        self.project(
            Projection::CrossOut,
            &self.attend(q, k, v, self.inputs.context.last_row_count),
        )
    }

    fn attend(&self, q: Vec<f64>, k: Vec<f64>, v: Vec<f64>, last_key_count: u32) -> Vec<f64> {
        let block = self.block.shape();
        let shape = Shape::new(
            q.len() / self.dim,
            k.len() / self.dim,
            block.heads as usize,
            block.head_dim as usize,
        );
        Problem {
            last_key_count,
            ..Problem::unmasked(shape, q, k, v)
        }
        .expected()
    }

    fn project(&self, projection: Projection, x: &[f64]) -> Vec<f64> {
        let (inputs, _) = self.block.shape().extent(projection);
        let mut y = matmul(x, self.block.matrix(projection), inputs);
        let bias = self.block.vector(BlockVector::Bias(projection));
        y.iter_mut()
            .zip(bias.iter().cycle())
            .for_each(|(y, &bias)| *y += f64::from(bias));
        if let Some([down, up]) = self.block.adapter(self.inputs.expert, projection) {
            let delta = matmul(&matmul(x, down, inputs), up, down.len() / inputs);
            add_gated(&mut y, &delta, &[1.0]);
        }
        y
    }

    /// A projection, then an RMS norm over all heads together.
    fn normed_projection(&self, projection: Projection, gain: BlockVector, x: &[f64]) -> Vec<f64> {
        let mut y = self.project(projection, x);
        for row in y.chunks_mut(self.dim) {
            rms_norm(row, self.eps);
            row.iter_mut()
                .zip(self.block.vector(gain))
                .for_each(|(y, &gain)| *y *= f64::from(gain));
        }
        y
    }

    fn modulated(&self, x: &[f64], first_row: usize) -> Vec<f64> {
        let gain: Vec<f64> = self
            .modulation(first_row + SCALE)
            .iter()
            .map(|scale| 1.0 + scale)
            .collect();
        self.normed(x, &gain, &self.modulation(first_row + SHIFT))
    }

    fn normed(&self, x: &[f64], gain: &[f64], bias: &[f64]) -> Vec<f64> {
        let mut y = x.to_vec();
        for row in y.chunks_mut(self.dim) {
            layer_norm(row, self.eps);
            row.iter_mut()
                .zip(gain)
                .zip(bias)
                .for_each(|((y, gain), bias)| *y = *y * gain + bias);
        }
        y
    }

    fn modulation(&self, row: usize) -> Vec<f64> {
        let table = self.block.vector(BlockVector::Modulation);
        let channels = row * self.dim..(row + 1) * self.dim;
        channels
            .map(|at| f64::from(table[at]) + f64::from(self.inputs.modulation[at]))
            .collect()
    }

    fn pick(&self, x: &[f64], rows: &[usize]) -> Vec<f64> {
        rows.iter()
            .flat_map(|row| &x[row * self.dim..][..self.dim])
            .copied()
            .collect()
    }
}

fn add_gated(x: &mut [f64], update: &[f64], gate: &[f64]) {
    for ((x, update), gate) in x.iter_mut().zip(update).zip(gate.iter().cycle()) {
        *x += gate * update;
    }
}
