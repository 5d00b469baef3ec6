//! The operations on groups of tokens, in FP64.

use alloc::vec::Vec;

use heterovdiff_layout::program::Groups;

use super::values::{Values, indices};
use crate::ops::best;

/// The group of each of so many `tokens`.
pub(super) fn group_of_each(groups: &Groups, tokens: usize) -> Vec<usize> {
    let ranges = groups.ranges(tokens).enumerate();
    let each = ranges.flat_map(|(group, tokens)| tokens.map(move |_| group));
    each.collect()
}

pub(super) fn pool(input: &Values, groups: &Groups) -> Values {
    let [batches, tokens, heads, channels] = input.sizes;
    let ranges: Vec<_> = groups.ranges(tokens).collect();
    let sizes = [batches, ranges.len(), heads, channels];
    Values::from_fn(sizes, |[batch, group, head, channel]| {
        let members = ranges[group].clone();
        let values = members.map(|token| input.at([batch, token, head, channel]));
        values.sum::<f64>() / ranges[group].len() as f64
    })
}

pub(super) fn unpool([input, gate, pooled]: [Values; 3], groups: &Groups) -> Values {
    let group = group_of_each(groups, input.sizes[1]);
    Values::from_fn(input.sizes, |index @ [batch, token, head, channel]| {
        input.at(index) + gate.at(index) * pooled.at([batch, group[token], head, channel])
    })
}

/// The dot product of each query with each key, in the shape of a selection.
pub(super) fn products(queries: &Values, keys: &Values) -> Values {
    let [batches, tokens, heads, channels] = queries.sizes;
    let sizes = [batches, tokens, heads, keys.sizes[1]];
    Values::from_fn(sizes, |[batch, query, head, key]| {
        let key_head = head / (heads / keys.sizes[2]);
        let term = |[.., at]: [usize; 4]| {
            queries.at([batch, query, head, at]) * keys.at([batch, key, key_head, at])
        };
        indices([1, 1, 1, channels]).map(term).sum()
    })
}

pub(super) fn select(mut products: Values, count: usize) -> Values {
    for row in products.data.chunks_mut(products.sizes[3]) {
        let chosen = best(row, count);
        row.fill(0.0);
        chosen.into_iter().for_each(|key| row[key] = 1.0);
    }
    products
}
