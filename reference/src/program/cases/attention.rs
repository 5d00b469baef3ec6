//! Attention on plain buffers.

use alloc::format;

use heterovdiff_layout::program::Element::{BF16, F16, F32};
use heterovdiff_layout::program::{Attention, Shape, Size};

use super::{FEW_KEYS, List, shape};
use crate::attention::{self, Case as Hard};
use crate::program::Layout::{Gapped, HeadMajor, Spread, Transposed};
use crate::program::{Draft, Form};

/// One of the inputs that break low-precision attention, with so many keys and a sample of queries.
fn hard_input(draft: &mut Draft, case: Hard, keys: usize) {
    const CHANNELS: usize = 128;
    // With large scores a few keys decide each query, so a small sample's error is noisy.
    let is_noisy = case == Hard::LargeScores && keys > FEW_KEYS;
    let queries = if is_noisy { 256 } else { 32 };
    let problem = case.problem(attention::Shape::new(queries, keys, 1, CHANNELS), 7);
    let [q, k, v] = [problem.q, problem.k, problem.v].map(|values| {
        let tensor = draft.tensor(F16, Shape::rows(values.len() / CHANNELS, CHANNELS));
        draft.fill(tensor, move |_, [_, row, _, at]| {
            values[row * CHANNELS + at]
        });
        tensor
    });
    draft.output(F16, Attention::new(q, k, v));
    if case == Hard::LargeScores {
        draft.note_large_scores();
    }
}

/// Normal operands, with `keys` keys in `key_heads` heads.
pub(super) fn operands(
    draft: &mut Draft,
    form: impl Into<Form> + Copy,
    queries: Shape,
    keys: impl Into<Size>,
    key_heads: usize,
) -> Attention {
    let keys = shape(queries.batches, keys, key_heads, queries.channels);
    let [q, k, v] = [queries, keys, keys].map(|shape| draft.input(form, shape));
    Attention::new(q, k, v)
}

pub(super) fn add(list: &mut List, keys: usize) {
    for &case in Hard::ALL {
        let name = format!("attention, {case:?}, {keys} keys");
        list.case(name, move |d| hard_input(d, case, keys));
    }
    shapes(list);
    options(list);
    masks(list);
}

fn shapes(list: &mut List) {
    for channels in [1, 40, 64, 72, 512] {
        list.case(format!("attention, heads of {channels}"), move |d| {
            let (queries, heads) = if channels > 100 { (5, 1) } else { (35, 2) };
            let op = operands(d, F16, shape(1, queries, heads, channels), 45, heads);
            d.output(F16, op);
        });
    }
    list.case("attention, lengths that vary", |d| {
        let queries = shape(1, Size::variable(0, 40), 1, 32);
        let op = operands(d, F16, queries, Size::variable(1, 100), 1);
        d.output(F16, op);
        for lengths in [[33, 65], [1, 1], [2, 100], [32, 31]] {
            d.run(&lengths);
        }
    });
    // With so many of each, the NPU's 8-bit precision makes the scores in integers.
    list.case("attention, 65 queries on 70 keys", |d| {
        let op = operands(d, F16, shape(1, 65, 1, 32), 70, 1);
        d.output(F16, op);
    });
    list.case("attention, head-major batches", |d| {
        let op = operands(d, Form(F32, HeadMajor), shape(2, 9, 2, 32), 37, 2);
        d.output(Form(F32, HeadMajor), op);
    });
    list.case("attention, mixed types and strides", |d| {
        let forms = [Form(BF16, Gapped), Form(F32, Spread), Form(F16, Transposed)];
        let [q, k, v] = forms.map(|form| d.input(form, shape(1, 11, 2, 20)));
        d.output(Form(BF16, Gapped), Attention::new(q, k, v));
    });
    list.case("attention, packed in one buffer", |d| {
        let mut q = d.input(F16, shape(1, 20, 3 * 2, 32));
        q.shape.heads = 2;
        d.output(F16, Attention::new(q, q.at(128), q.at(256)));
    });
    for (queries, key_heads) in [(1, 2), (13, 2), (34, 1)] {
        let name = format!("attention, {queries} queries, 6 heads on {key_heads}");
        list.case(name, move |d| {
            let op = operands(d, F16, shape(1, queries, 6, 32), 40, key_heads);
            d.output(F16, op.with_causal(true));
        });
    }
}

fn options(list: &mut List) {
    for (queries, keys) in [(70, 70), (40, 20), (3, 1060)] {
        let name = format!("attention, causal, {queries} on {keys} keys");
        list.case(name, move |d| {
            let op = operands(d, F16, shape(1, queries, 1, 32), keys, 1);
            d.output(F16, op.with_causal(true));
        });
    }
    list.case("attention, a scale", |d| {
        let op = operands(d, F16, shape(1, 8, 1, 64), 50, 1);
        d.output(F16, op.with_scale(0.05));
        d.output(F32, op.with_scale(1.0 / 4096.0));
    });
    list.case("attention, the last key's count", |d| {
        let op = operands(d, F16, shape(1, 10, 2, 32), Size::variable(0, 40), 2);
        d.output(F16, op.with_last_key_count(9));
        d.output(F16, op.with_last_key_count(Size::variable(1, 512)));
        d.run(&[33, 480]);
        d.run(&[6, 1]);
    });
}

fn masks(list: &mut List) {
    let forms = [
        ("a shared mask", Form::from(F16), [1, 34, 1]),
        ("a mask per head", Form(F32, HeadMajor), [1, 34, 2]),
        ("a mask of one row", Form(BF16, Gapped), [2, 1, 1]),
        (
            "a mask per batch and head",
            Form(F16, Transposed),
            [2, 34, 2],
        ),
    ];
    for (name, form, [batches, queries, heads]) in forms {
        list.case(format!("attention, {name}"), move |d| {
            let keys = Size::variable(0, 50);
            let op = operands(d, F16, shape(2, 34, 2, 32), keys, 1);
            let mask = d.mask(form, shape(batches, queries, heads, keys));
            d.output(F16, op.with_mask(mask));
            d.run(&[41]);
        });
    }
    list.case("attention, queries that see no key", |d| {
        let op = operands(d, F16, shape(1, 9, 1, 32), 40, 1);
        let mask = d.tensor(F32, Shape::rows(9, 40));
        let terms = [0.0, f32::NEG_INFINITY, Attention::HIDDEN, -20_000.0];
        d.fill(mask, move |_, [_, query, ..]| terms[query % 4]);
        d.output(F16, op.with_mask(mask));
    });
    list.case("attention, huge keys that are hidden", |d| {
        let op = operands(d, F16, shape(1, 20, 1, 32), 70, 1);
        let is_stale = |key: usize| key % 3 == 1;
        for tensor in [op.keys, op.values] {
            d.fill(tensor, move |rng, [_, key, ..]| {
                rng.half_gaussians(1, 0.0, if is_stale(key) { 1000.0 } else { 1.0 })[0]
            });
        }
        let mask = d.tensor(F16, Shape::rows(1, 70));
        let terms = [0.0, f32::NEG_INFINITY];
        d.fill(mask, move |_, [.., key]| terms[usize::from(is_stale(key))]);
        d.output(F16, op.with_mask(mask));
    });
    list.case("attention, a moving peak", |d| {
        let op = operands(d, F16, shape(1, 6, 1, 32), 1100, 1);
        let mask = d.tensor(F16, Shape::rows(6, 1100));
        // Far from the first keys and from the queries' own, and higher again after 1,024 keys.
        d.fill(mask, |_, [_, query, _, key]| match key {
            500..540 => 150.0 * query as f32,
            1030..1050 if query % 2 == 1 => 300.0 * query as f32,
            _ => 0.0,
        });
        d.output(F16, op.with_mask(mask));
    });
    list.case("attention, every option at once", |d| {
        let op = operands(d, Form(F32, Gapped), shape(2, 7, 4, 40), 38, 2);
        let mask = d.mask(F32, shape(1, 7, 4, 38));
        let op = op.with_mask(mask).with_causal(true).with_scale(0.1);
        d.output(Form(F32, HeadMajor), op.with_last_key_count(5));
    });
}
