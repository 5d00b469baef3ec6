//! Attention in every form that the kernels offer.

mod cases;

use alloc::vec;
use alloc::vec::Vec;
use core::iter::zip;

pub use cases::Case;

use crate::ops::dot;
use crate::rng::Rng;

/// The sizes of an attention call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Query rows.
    pub queries: usize,
    /// Key and value rows.
    pub keys: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. Query head `h` reads head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Channels of one head.
    pub head_dim: usize,
}

impl Shape {
    /// A shape in which every query head has its own keys.
    #[must_use]
    pub const fn new(queries: usize, keys: usize, heads: usize, head_dim: usize) -> Self {
        Self {
            queries,
            keys,
            heads,
            kv_heads: heads,
            head_dim,
        }
    }
}

/// `softmax(q k / sqrt(head_dim) + mask) v`, on tensors of `[rows][heads][head_dim]`.
#[derive(Clone, Debug)]
pub struct Problem<T = f32> {
    /// The sizes.
    pub shape: Shape,
    /// Queries.
    pub q: Vec<T>,
    /// Keys.
    pub k: Vec<T>,
    /// Values.
    pub v: Vec<T>,
    /// The last query sees every key, and each earlier one a key fewer.
    pub causal: bool,
    /// `[queries][keys]`, added to the scores of every head. Minus infinity hides a key.
    pub mask: Option<Vec<f32>>,
    /// How many equal keys the last one stands for.
    pub last_key_count: u32,
}

impl Problem {
    /// Standard normal tensors that FP16 holds exactly, with no mask.
    #[must_use]
    pub fn gaussian(shape: Shape, seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let mut draw =
            |rows: usize, heads: usize| rng.half_gaussians(rows * heads * shape.head_dim, 0.0, 1.0);
        let q = draw(shape.queries, shape.heads);
        let k = draw(shape.keys, shape.kv_heads);
        Self::unmasked(shape, q, k, draw(shape.keys, shape.kv_heads))
    }
}

impl<T: Copy + Into<f64>> Problem<T> {
    /// A problem in which every query sees every key once.
    #[must_use]
    pub const fn unmasked(shape: Shape, q: Vec<T>, k: Vec<T>, v: Vec<T>) -> Self {
        Self {
            shape,
            q,
            k,
            v,
            causal: false,
            mask: None,
            last_key_count: 1,
        }
    }

    /// The output, `[queries][heads][head_dim]`. A query that sees no key gives zeros.
    #[must_use]
    pub fn expected(&self) -> Vec<f64> {
        let (heads, head_dim) = (self.shape.heads, self.shape.head_dim);
        let mut output = vec![0.0; self.shape.queries * heads * head_dim];
        for (index, row) in output.chunks_exact_mut(head_dim).enumerate() {
            let (query, head) = (index / heads, index % heads);
            for (weight, value) in zip(self.probabilities(query, head), self.rows(&self.v, head)) {
                zip(&mut *row, value).for_each(|(sum, &value)| *sum += weight * value.into());
            }
        }
        output
    }

    /// One query's scaled and masked score for each key.
    #[must_use]
    pub fn scores(&self, query: usize, head: usize) -> Vec<f64> {
        let (Shape { queries, keys, .. }, head_dim) = (self.shape, self.shape.head_dim);
        let q = &self.q[(query * self.shape.heads + head) * head_dim..][..head_dim];
        let score = |(key, k): (usize, &[T])| {
            if self.causal && key + queries > query + keys {
                return f64::NEG_INFINITY;
            }
            let mask = self
                .mask
                .as_ref()
                .map_or(0.0, |mask| mask[query * keys + key]);
            let is_last = key + 1 == keys;
            let count = if is_last { self.last_key_count } else { 1 };
            dot(q, k) / libm::sqrt(head_dim as f64) + f64::from(mask) + libm::log(count.into())
        };
        self.rows(&self.k, head).enumerate().map(score).collect()
    }

    /// The softmax of [`scores`](Self::scores), or zeros if every key is hidden.
    #[must_use]
    pub fn probabilities(&self, query: usize, head: usize) -> Vec<f64> {
        let scores = self.scores(query, head);
        let peak = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| libm::exp(score - peak)).collect();
        let total = weights.iter().sum::<f64>().max(1.0);
        weights.iter().map(|weight| weight / total).collect()
    }

    /// The rows of a key or value tensor that query head `head` reads.
    fn rows<'a>(&self, tensor: &'a [T], head: usize) -> impl Iterator<Item = &'a [T]> + use<'a, T> {
        let group = self.shape.heads / self.shape.kv_heads;
        let rows = tensor.chunks_exact(self.shape.head_dim);
        rows.skip(head / group).step_by(self.shape.kv_heads)
    }
}
