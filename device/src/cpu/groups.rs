//! The operations on groups of tokens: pool, unpool and select.

use std::iter::zip;

use super::State;
use super::math::{self, Mat, MatMut};
use super::view::check_range;
use crate::program::{Cause, Element, Pool, Select, Unpool};

pub(super) fn pool(state: &State<'_>, op: &Pool, result: &mut [f32]) -> Result<(), Cause> {
    let input = state.view(&op.input);
    let (rows, tokens, width) = (input.dense()?, input.grid.sizes[1], input.grid.width());
    let groups = op.groups.count(tokens);
    math::for_each_chunk(result, width, |at, mean| {
        let members = op.groups.range(at % groups, tokens);
        let share = (members.len() as f32).recip();
        for token in members {
            let row = &rows[(at / groups * tokens + token) * width..];
            zip(&mut *mean, row).for_each(|(mean, value)| *mean += share * value);
        }
    });
    Ok(())
}

pub(super) fn unpool(state: &State<'_>, op: &Unpool, result: &mut [f32]) -> Result<(), Cause> {
    let [input, gate, pooled] = [op.input, op.gate, op.pooled].map(|one| state.view(&one));
    let (tokens, groups, width) = (
        input.grid.sizes[1],
        pooled.grid.sizes[1],
        input.grid.width(),
    );
    let [input, gate, pooled] = [input.dense()?, gate.dense()?, pooled.dense()?];
    math::for_each_chunk(result, width, |row, sums| {
        let group = row / tokens * groups + op.groups.containing(row % tokens);
        let gated = zip(&gate[row * width..], &pooled[group * width..]);
        for ((sum, input), (gate, pooled)) in zip(zip(sums, &input[row * width..]), gated) {
            *sum = input + gate * pooled;
        }
    });
    Ok(())
}

pub(super) fn select(state: &State<'_>, op: &Select, result: &mut [f32]) -> Result<(), Cause> {
    let [queries, keys] = [op.queries, op.keys].map(|one| state.view(&one));
    let ([_, query_count, heads, head_dim], [_, key_count, key_heads, _]) =
        (queries.grid.sizes, keys.grid.sizes);
    let (width, key_width) = (queries.grid.width(), keys.grid.width());
    let (q, k) = (queries.dense()?, keys.dense()?);
    let flags = heads * key_count;
    for (batch, result) in result.chunks_mut(query_count * flags).enumerate() {
        for head in 0..heads {
            let q = &q[batch * query_count * width + head * head_dim..];
            let k = &k[batch * key_count * key_width + head / (heads / key_heads) * head_dim..];
            math::matmul(
                MatMut::with_stride(
                    &mut result[head * key_count..],
                    query_count,
                    key_count,
                    flags,
                ),
                Mat::with_stride(q, query_count, head_dim, width),
                Mat::with_stride(k, key_count, head_dim, key_width).t(),
                false,
            );
        }
    }
    check_range(Element::F32, result)?;
    math::for_each_chunk(result, key_count, |_, scores| {
        let mut order = Vec::from_iter(0..key_count);
        // The sort is stable, so the earlier of equal keys wins. Adding zero makes both zeros equal.
        order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        for (rank, key) in order.into_iter().enumerate() {
            scores[key] = f32::from(rank < op.count);
        }
    });
    Ok(())
}
