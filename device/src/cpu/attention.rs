//! Attention in every form: [`math::attend`], a band of queries at a time.

use std::borrow::Cow;

use super::view::View;
use super::{State, math};
use crate::program::{Attention, Cause, Groups};

pub(super) fn attention(
    state: &State<'_>,
    op: &Attention,
    operands: &[Cow<'_, [f32]>],
    result: &mut [f32],
) -> Result<(), Cause> {
    let [queries, keys] = [op.queries, op.keys].map(|one| state.view(&one));
    let mask = op.mask.map(|mask| state.view(&mask));
    let [batches, query_count, heads, head_dim] = queries.grid.sizes;
    let [_, key_count, key_heads, _] = keys.grid.sizes;
    let shape = math::Attention {
        heads,
        key_heads,
        head_dim,
        scale: op.scale.unwrap_or((head_dim as f32).sqrt().recip()),
    };
    // A key that stands for n equal ones has n times the weight.
    let last_key_bonus = (op.last_key_count.at(state.lengths) as f32).ln();
    let keys_seen_by = |query: usize| match op.causal {
        true => (key_count + query + 1).saturating_sub(query_count),
        false => key_count,
    };
    let (width, key_width) = (queries.grid.width(), keys.grid.width());
    let band = math::QUERY_BAND * math::threads();

    for (batch, result) in result.chunks_mut(query_count * width).enumerate() {
        let [q, k, v] = [0, 1, 2].map(|at| {
            let len = operands[at].len() / batches;
            &operands[at][batch * len..][..len]
        });
        if let Some((groups, lists)) = &op.lists {
            let lists = (state.view(lists), batch);
            sparse(state, shape, groups, lists, [q, k, v], result)?;
            continue;
        }
        let bands = q.chunks(band * width).zip(result.chunks_mut(band * width));
        for (first, (q, result)) in (0..).step_by(band).zip(bands) {
            state.proceed()?;
            let seen = keys_seen_by(first + q.len() / width - 1) * key_width;
            if seen == 0 {
                continue;
            }
            let adjust = |head, query, scores: &mut [f32]| {
                spoil_overflows(scores);
                if let Some(last) = scores.get_mut(key_count - 1) {
                    *last += last_key_bonus;
                }
                if let Some(mask) = mask {
                    let mut row = vec![0.0; scores.len()];
                    mask.read_head([batch, first + query, head], &mut row);
                    add_mask(scores, &row);
                }
                scores[keys_seen_by(first + query)..].fill(f32::NEG_INFINITY);
            };
            result.copy_from_slice(&math::attend(shape, [q, &k[..seen], &v[..seen]], adjust));
        }
    }
    Ok(())
}

/// One batch. Each group of queries attends to a copy of the keys and the values on its list.
fn sparse(
    state: &State<'_>,
    shape: math::Attention,
    groups: &Groups,
    (lists, batch): (View<'_>, usize),
    [q, k, v]: [&[f32]; 3],
    result: &mut [f32],
) -> Result<(), Cause> {
    let (size, heads) = (shape.head_dim, shape.heads);
    let (queries, keys) = (q.len() / (heads * size), k.len() / (shape.key_heads * size));
    let one_head = math::Attention {
        heads: 1,
        key_heads: 1,
        ..shape
    };
    for (group, rows) in groups.ranges(queries).enumerate() {
        state.proceed()?;
        let mut by_head = vec![0.0; heads * rows.len() * size];
        math::for_each_chunk(&mut by_head, rows.len() * size, |head, attended| {
            let mut flags = vec![0.0; groups.count(keys)];
            lists.read_head([batch, group, head], &mut flags);
            let listed = groups
                .ranges(keys)
                .zip(flags)
                .filter(|(_, flag)| *flag > 0.5);
            let seen = Vec::from_iter(listed.flat_map(|(keys, _)| keys));
            if seen.is_empty() {
                return;
            }
            let key_head = head / (heads / shape.key_heads);
            let q = gather(q, size, rows.clone().map(|query| query * heads + head));
            let places = seen.iter().map(|key| key * shape.key_heads + key_head);
            let [k, v] = [k, v].map(|all| gather(all, size, places.clone()));
            let adjust = |_, _, scores: &mut [f32]| spoil_overflows(scores);
            attended.copy_from_slice(&math::attend(one_head, [&q, &k, &v], adjust));
        });
        for (at, attended) in by_head.chunks(size).enumerate() {
            let (head, query) = (at / rows.len(), rows.start + at % rows.len());
            result[(query * heads + head) * size..][..size].copy_from_slice(attended);
        }
    }
    Ok(())
}

/// These `places` of `all`, each of `size` values.
fn gather(all: &[f32], size: usize, places: impl Iterator<Item = usize>) -> Vec<f32> {
    Vec::from_iter(places.map(|at| &all[at * size..][..size])).concat()
}

/// A score that overflowed must fail the run, and not pass for a hidden key's.
fn spoil_overflows(scores: &mut [f32]) {
    let overflowed = scores.iter_mut().filter(|score| score.is_infinite());
    overflowed.for_each(|score| *score = f32::NAN);
}

fn add_mask(scores: &mut [f32], mask: &[f32]) {
    for (score, &term) in scores.iter_mut().zip(mask) {
        *score = match term <= Attention::HIDDEN {
            true => f32::NEG_INFINITY,
            false => *score + term,
        };
    }
}
