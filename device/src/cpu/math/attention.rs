//! Exact attention, in memory linear in the keys.

use super::{Mat, MatMut, for_each_chunk, matmul, softmax};

/// Queries whose scores one thread holds at a time.
pub(crate) const QUERY_BAND: usize = 192;

#[derive(Clone, Copy)]
pub struct Attention {
    pub heads: usize,
    /// Each serves a run of adjacent query heads.
    pub key_heads: usize,
    pub head_dim: usize,
    /// Multiplies every score.
    pub scale: f32,
}

/// `q` and the result have rows of `heads * head_dim`, and `k` and `v` of `key_heads * head_dim`.
/// `bias(head, query, scores)` may change one query's scaled scores before the softmax.
pub fn attend(
    shape: Attention,
    [q, k, v]: [&[f32]; 3],
    bias: impl Fn(usize, usize, &mut [f32]) + Sync,
) -> Vec<f32> {
    let width = shape.heads * shape.head_dim;
    let keys = k.len() / (shape.key_heads * shape.head_dim);
    let mut out = vec![0.0; q.len()];
    for_each_chunk(&mut out, QUERY_BAND * width, |band, out| {
        let (first, queries) = (band * QUERY_BAND, out.len() / width);
        let mut scores = vec![0.0; queries * keys];
        for head in 0..shape.heads {
            let column = head * shape.head_dim;
            let key_head = head / (shape.heads / shape.key_heads);
            let of_key_head = |all| head_of(all, keys, key_head, shape);
            matmul(
                MatMut::new(&mut scores, queries, keys),
                Mat::with_stride(&q[first * width + column..], queries, shape.head_dim, width),
                of_key_head(k).t(),
                false,
            );
            for (query, row) in (first..).zip(scores.chunks_mut(keys)) {
                row.iter_mut().for_each(|score| *score *= shape.scale);
                bias(head, query, row);
                softmax(row);
            }
            matmul(
                MatMut::with_stride(&mut out[column..], queries, shape.head_dim, width),
                Mat::new(&scores, queries, keys),
                of_key_head(v),
                false,
            );
        }
    });
    out
}

fn head_of(all: &[f32], rows: usize, key_head: usize, shape: Attention) -> Mat<'_> {
    Mat::with_stride(
        &all[key_head * shape.head_dim..],
        rows,
        shape.head_dim,
        shape.key_heads * shape.head_dim,
    )
}
