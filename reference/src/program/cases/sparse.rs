//! Block-sparse attention, and the operations on groups that go with it.

use heterovdiff_layout::program::Element::{BF16, F16, F32};
use heterovdiff_layout::program::{Attention, Groups, Op, Pool, Select, Size, Unpool};

use super::attention::operands;
use super::{List, shape};
use crate::program::Layout::{Gapped, HeadMajor, Transposed};
use crate::program::{Draft, Form, Measure};

/// As the cubes of a video come: whole tiles first, and then several groups to a tile.
fn cubes() -> Groups {
    Groups::in_runs([(1, 64), (1, 32), (3, 16), (1, 8)])
}

/// Groups that straddle tiles, at odd tokens too.
fn ragged() -> Groups {
    Groups::in_runs([(1, 45), (2, 1), (1, 7)])
}

/// Gives `op` lists for each batch and head.
fn with_lists(d: &mut Draft, op: Attention, groups: Groups) -> Attention {
    let [queries, keys] = [op.queries, op.keys].map(|one| groups.count(one.shape.tokens.most()));
    let all = op.queries.shape;
    let lists = d.lists(F16, shape(all.batches, queries, all.heads, keys));
    op.with_lists(groups, lists)
}

pub(super) fn add(list: &mut List) {
    attention(list);
    pools(list);
    selections(list);
}

fn attention(list: &mut List) {
    list.case("attention, sparse, cubes", |d| {
        let op = operands(d, F16, shape(1, 157, 1, 64), 157, 1);
        let op = with_lists(d, op, cubes());
        d.output(F16, op);
    });
    list.case("attention, sparse, ragged groups whose counts vary", |d| {
        let queries = shape(1, Size::variable(0, 60), 2, 20);
        let op = operands(d, Form(F32, Gapped), queries, Size::variable(1, 75), 1);
        let op = with_lists(d, op, ragged());
        d.output(Form(BF16, HeadMajor), op.with_scale(0.15));
        d.run(&[60, 75]);
        d.run(&[3, 46]);
    });
    list.case("attention, sparse, one list for all", |d| {
        let op = operands(d, F16, shape(2, 20, 2, 32), 40, 2);
        let lists = d.tensor(Form(F32, Gapped), shape(1, 1, 1, 5));
        d.fill(lists, |_, [.., group]| (group % 2) as f32);
        d.output(F16, op.with_lists(Groups::of(9), lists));
    });
    list.case("attention, sparse, local lists for all batches", |d| {
        let op = operands(d, F16, shape(2, 20, 1, 32), 40, 1);
        let lists = d.lists(F16, shape(1, 2, 1, 4));
        let lists = d.local(Op::Copy(lists));
        d.output(F16, op.with_lists(Groups::of(10), lists));
    });
    list.case("attention, sparse, huge keys that are skipped", |d| {
        let op = operands(d, F16, shape(1, 20, 1, 32), 100, 1);
        let is_skipped = |group: usize| group % 3 != 1;
        for tensor in [op.keys, op.values] {
            d.fill(tensor, move |rng, [_, key, ..]| {
                rng.half_gaussians(1, 0.0, if is_skipped(key / 20) { 1000.0 } else { 1.0 })[0]
            });
        }
        let lists = d.tensor(F16, shape(1, 1, 1, 5));
        d.fill(lists, move |_, [.., group]| f32::from(!is_skipped(group)));
        d.output(F16, op.with_lists(Groups::of(20), lists));
    });
    // One channel sets the scores of each group apart. The queries' own keys are skipped.
    list.case("attention, sparse, a moving peak", |d| {
        let op = operands(d, F16, shape(1, 6, 1, 32), 2100, 1);
        d.fill(op.queries, |rng, [_, query, _, channel]| match channel {
            0 => 8.0 * query as f32 - 16.0,
            _ => rng.half_gaussians(1, 0.0, 1.0)[0],
        });
        d.fill(op.keys, |rng, [_, key, _, channel]| match channel {
            0 => (key / 64) as f32,
            _ => rng.half_gaussians(1, 0.0, 1.0)[0],
        });
        let lists = d.tensor(F16, shape(1, 1, 1, 33));
        d.fill(lists, |_, [.., group]| {
            f32::from([9, 20, 32].contains(&group))
        });
        d.output(F16, op.with_lists(Groups::of(64), lists));
        d.note_large_scores();
    });
}

fn pools(list: &mut List) {
    list.case("pool, cubes", |d| {
        let input = d.input(F16, shape(1, 157, 2, 32));
        d.output(F16, Pool::new(input, cubes()));
    });
    list.case("pool, many ragged groups in batches", |d| {
        let input = d.normal(Form(F32, Gapped), shape(2, 290, 1, 5), 1.0, 1.0);
        d.output(Form(BF16, Transposed), Pool::new(input, ragged()));
    });
    // The NPU keeps such a result transposed, as attention's values.
    list.case("chain, a pool of a GEMM's result", |d| {
        let input = d.normal(F16, shape(1, 70, 1, 32), 1.0, 0.5);
        let values = d.linear(input, 64).with_heads(2);
        let values = d.local(values);
        d.output(F32, Pool::new(values, ragged()));
    });
    list.case("unpool, cubes", |d| {
        let [input, gate, pooled] = [157, 157, 7].map(|rows| d.input(F16, shape(1, rows, 1, 64)));
        d.output(F16, Unpool::new(input, gate, pooled, cubes()));
    });
    list.case("unpool, many ragged groups in batches", |d| {
        let form = Form(F32, Gapped);
        let [input, gate, pooled] = [290, 290, 38].map(|rows| d.input(form, shape(2, rows, 1, 5)));
        d.output(
            Form(F32, HeadMajor),
            Unpool::new(input, gate, pooled, ragged()),
        );
    });
}

fn selections(list: &mut List) {
    list.case("select, 14 of 70 keys", |d| {
        let [queries, keys] = [35, 70].map(|rows| d.input(F16, shape(1, rows, 1, 64)));
        d.output(F16, Select::new(queries, keys, 14));
    });
    // Small whole numbers have exact products, and many are equal.
    list.case("select, ties in batches of grouped heads", |d| {
        let [queries, keys] = [(5, 2), (37, 1)].map(|(rows, heads)| {
            let tensor = d.tensor(Form(F32, Gapped), shape(2, rows, heads, 3));
            d.fill(tensor, |rng, _| rng.below(3) as f32 - 1.0);
            tensor
        });
        for count in [1, 20, 37] {
            d.output(Form(BF16, HeadMajor), Select::new(queries, keys, count));
        }
        d.measure_by(Measure::Misrounded);
    });
    // Each group has a direction of its own, so its choice is far from a tie.
    list.case("chain, video sparse attention", |d| {
        let (groups, rows) = (cubes(), shape(1, 157, 1, 64));
        let [q, k, v, gate] = [(); 4].map(|()| d.input(F16, rows));
        for (tensor, neighbours) in [(q, 2), (k, 1)] {
            d.fill(tensor, move |rng, [_, token, _, channel]| {
                let ahead = (channel + 7 - groups.containing(token)) % 7;
                let is_raised = channel < 14 && ahead < neighbours;
                rng.half_gaussians(1, if is_raised { 2.0 } else { 0.0 }, 0.7)[0]
            });
        }
        let [mean_q, mean_k, mean_v] = [q, k, v].map(|rows| d.local(Pool::new(rows, groups)));
        let lists = d.local(Select::new(mean_q, mean_k, 2));
        let fine = d.local(Attention::new(q, k, v).with_lists(groups, lists));
        let coarse = d.local(Attention::new(mean_q, mean_k, mean_v));
        d.output(F32, Unpool::new(fine, gate, coarse, groups));
    });
}
