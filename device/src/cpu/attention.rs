//! Attention in every form: [`math::attend`], a band of queries at a time.

use std::borrow::Cow;

use super::{State, math};
use crate::program::{Attention, Cause};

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
        let bands = q.chunks(band * width).zip(result.chunks_mut(band * width));
        for (first, (q, result)) in (0..).step_by(band).zip(bands) {
            state.proceed()?;
            let seen = keys_seen_by(first + q.len() / width - 1) * key_width;
            if seen == 0 {
                continue;
            }
            let adjust = |head, query, scores: &mut [f32]| {
                // A score that overflowed must fail the run, and not pass for a hidden key's.
                let overflowed = scores.iter_mut().filter(|score| score.is_infinite());
                overflowed.for_each(|score| *score = f32::NAN);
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

fn add_mask(scores: &mut [f32], mask: &[f32]) {
    for (score, &term) in scores.iter_mut().zip(mask) {
        *score = match term <= Attention::HIDDEN {
            true => f32::NEG_INFINITY,
            false => *score + term,
        };
    }
}
