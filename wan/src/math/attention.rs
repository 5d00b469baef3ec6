//! Exact attention, in memory linear in the keys.

use rayon::prelude::*;

use super::{Mat, MatMut, matmul, softmax};

/// Queries whose scores one thread holds at a time.
const QUERY_BAND: usize = 192;

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub(crate) heads: usize,
    pub(crate) head_dim: usize,
    /// Multiplies every score.
    pub(crate) scale: f32,
}

/// `q`, `k`, `v` and the result have rows of `heads * head_dim`. `bias(head, query, scores)` may
/// change one query's scaled scores before the softmax.
pub(crate) fn attend(
    shape: Attention,
    [q, k, v]: [&[f32]; 3],
    bias: impl Fn(usize, usize, &mut [f32]) + Sync,
) -> Vec<f32> {
    let width = shape.heads * shape.head_dim;
    let keys = k.len() / width;
    let mut out = vec![0.0; q.len()];
    let bands = out.par_chunks_mut(QUERY_BAND * width);
    bands.enumerate().for_each(|(band, out)| {
        let (first, queries) = (band * QUERY_BAND, out.len() / width);
        let mut scores = vec![0.0; queries * keys];
        for head in 0..shape.heads {
            let column = head * shape.head_dim;
            let of_head = |all, rows| head_of(all, rows, column, shape);
            matmul(
                MatMut::new(&mut scores, queries, keys),
                of_head(&q[first * width..], queries),
                of_head(k, keys).t(),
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
                of_head(v, keys),
                false,
            );
        }
    });
    out
}

fn head_of(all: &[f32], rows: usize, column: usize, shape: Attention) -> Mat<'_> {
    Mat::with_stride(
        &all[column..],
        rows,
        shape.head_dim,
        shape.heads * shape.head_dim,
    )
}
