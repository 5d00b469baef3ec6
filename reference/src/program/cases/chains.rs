//! Chains that engines fuse, and chains that look like them but must not be fused.

use alloc::format;

use heterovdiff_layout::program::Element::{BF16, F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Attention, Gemm, Norm, Op, Pairing, Rope, Shape, Size, Tensor,
};

use super::{List, shape};
use crate::program::Draft;

const TOKENS: Size = Size::variable(0, 40);
const WIDTH: usize = 128;
const HEAD: usize = 64;
const EPS: f32 = 1e-6;

pub(super) fn add(list: &mut List) {
    epilogues(list);
    residuals(list);
    hazards(list);
    list.case("chain, projections around attention", |d| {
        let input = d.input(F16, shape(2, TOKENS, 1, 48));
        let [q, k, v] = [2, 1, 1].map(|heads| {
            let op = d.linear(input, heads * 40).with_heads(heads);
            d.local(op)
        });
        let attended = d.local(Attention::new(q, k, v));
        let op = d.linear(attended, 48);
        d.output(F32, op);
        d.run(&[35]);
    });
    list.case("chain, a Llama layer", llama_layer);
    list.case("chain, a Wan layer", wan_layer);
}

/// A gain or a gate, near 1.
fn gain(d: &mut Draft, of: Tensor) -> Tensor {
    d.normal(
        F32,
        shape(1, 1, of.shape.heads, of.shape.channels),
        1.0,
        0.3,
    )
}

fn table(d: &mut Draft) -> Tensor {
    d.normal(F32, Shape::rows(TOKENS, HEAD), 0.0, 0.7)
}

/// A linear layer into heads.
fn project(d: &mut Draft, input: Tensor, heads: usize) -> Tensor {
    let op = d.linear(input, heads * HEAD).with_heads(heads);
    d.local(op)
}

fn rms_norm(d: &mut Draft, input: Tensor) -> Tensor {
    let gain = gain(d, input);
    d.local(Norm::rms(input, EPS).with_gain(gain))
}

fn modulated_norm(d: &mut Draft, input: Tensor) -> Norm {
    let [scale, shift] = [(); 2].map(|()| d.normal(F32, Shape::vector(WIDTH), 0.0, 0.25));
    let op = Norm::layer(input, EPS).with_modulation(scale);
    op.with_bias(shift)
}

/// `hidden += gemm`, through a gate if `is_gated`.
fn update(d: &mut Draft, hidden: Tensor, gemm: Gemm, is_gated: bool) {
    let mut term = d.builder.local_as(F32, gemm);
    if is_gated {
        let gate = gain(d, term);
        term = d.builder.local_as(F32, Op::Multiply(term, gate));
    }
    d.builder.write(Op::Add(hidden, term), hidden);
}

/// Shows the result of `op` by a copy. Engines fuse more when a result stays inside the device.
fn show(d: &mut Draft, op: impl Into<Op>) {
    let result = d.local(op);
    d.output(F32, Op::Copy(result));
}

fn epilogues(list: &mut List) {
    for &function in Activation::ALL {
        list.case(format!("chain, GEMM and {function:?}"), move |d| {
            let input = d.input(F16, Shape::rows(33, 64));
            let op = d.linear(input, 72);
            let up = d.local(op);
            show(d, Activate::new(function, up));
        });
        let name = format!("chain, two GEMMs and gated {function:?}");
        list.case(name, move |d| {
            let input = d.input(F16, Shape::rows(TOKENS, 64));
            let [gate, up] = [d.gemm(input, 72), d.linear(input, 72)].map(|op| d.local(op));
            let inner = d.local(Activate::new(function, gate).times(up));
            let op = d.gemm(inner, 32);
            d.output(F32, op);
            d.run(&[33]);
        });
    }
    list.case("chain, GEMM, RMS norm and RoPE", |d| {
        let (input, table) = (d.input(F16, Shape::rows(TOKENS, 64)), table(d));
        let projected = project(d, input, 2);
        let normalised = rms_norm(d, projected);
        show(d, Rope::new(normalised, table, Pairing::Adjacent));
        d.run(&[37]);
    });
    list.case("chain, GEMM, norm per head and RoPE", |d| {
        let (input, table) = (d.input(F16, Shape::rows(TOKENS, 64)), table(d));
        let projected = project(d, input, 2);
        let normalised = d.local(Norm::rms(projected, EPS).with_per_head(true));
        show(d, Rope::new(normalised, table, Pairing::SplitHalf));
        d.run(&[5]);
    });
}

fn residuals(list: &mut List) {
    list.case("chain, a gated residual and a norm", |d| {
        let input = d.input(F16, Shape::rows(TOKENS, 64));
        let hidden = d.input(F32, Shape::rows(TOKENS, WIDTH));
        let op = d.linear(input, WIDTH);
        update(d, hidden, op, true);
        let op = modulated_norm(d, hidden);
        show(d, op);
        d.run(&[34]);
        d.run(&[1]);
    });
    // As in T5, whose feed-forward layers reach 83,962.
    list.case("chain, a residual past 65,504 and a norm", |d| {
        let input = d.normal(F16, Shape::rows(6, 96), 0.0, 2000.0);
        let hidden = d.normal(F32, Shape::rows(6, 64), 0.0, 50_000.0);
        let op = Gemm::new(input, d.matrix(96, 64, 40.0));
        update(d, hidden, op, false);
        let gain = gain(d, hidden);
        show(d, Norm::rms(hidden, EPS).with_gain(gain));
    });
    list.case("chain, a norm into a GEMM", |d| {
        let hidden = d.normal(F32, Shape::rows(TOKENS, WIDTH), 0.5, 2.0);
        let op = modulated_norm(d, hidden);
        let input = d.local(op);
        let op = d.linear(input, 32);
        d.output(F16, op);
        d.run(&[35]);
    });
    list.case("chain, a residual in locals", |d| {
        let input = d.input(BF16, Shape::rows(7, 50));
        let hidden = d.builder.local_as(F32, Op::Copy(input));
        let op = d.linear(hidden, 50);
        let term = d.local(op);
        let sum = d.builder.local_as(F32, Op::Add(term, hidden));
        d.output(F32, Norm::layer(sum, EPS));
    });
    list.case("chain, locals past 65,504", |d| {
        let input = d.normal(F32, Shape::rows(4, 40), 0.0, 1000.0);
        let squares = d.builder.local_as(BF16, Op::Multiply(input, input));
        let sum = d.builder.local_as(F32, Op::Add(squares, input));
        d.output(F16, Norm::rms(sum, EPS));
    });
}

fn hazards(list: &mut List) {
    list.case("chain, a product that is used twice", |d| {
        let input = d.input(F16, Shape::rows(9, 64));
        let product = project(d, input, 1);
        let active = d.local(Activate::new(Activation::GeluTanh, product));
        d.output(F16, Op::Add(active, product));
    });
    list.case("chain, an update that is used twice", |d| {
        let [input, hidden] = [F16, F32].map(|element| d.input(element, Shape::rows(9, 64)));
        let op = d.linear(input, 64);
        let term = d.builder.local_as(F32, op);
        d.builder.write(Op::Add(hidden, term), hidden);
        d.output(F32, Op::Copy(term));
    });
    list.case("chain, a product that the caller sees", |d| {
        let input = d.input(F16, Shape::rows(9, 64));
        let op = d.linear(input, 64);
        let product = d.output(F16, op);
        show(d, Activate::new(Activation::Silu, product));
    });
    list.case("chain, an input that is written over", |d| {
        let [hidden, other] = [(); 2].map(|()| d.input(F32, Shape::rows(9, 64)));
        let [first, second] = [d.linear(hidden, 64), d.linear(hidden, 64)];
        let gate = d.local(first);
        d.builder.write(Op::Copy(other), hidden);
        let up = d.local(second);
        show(d, Activate::new(Activation::Silu, gate).times(up));
    });
    list.case("chain, a GEMM added to its own input", |d| {
        let hidden = d.input(F32, Shape::rows(70, 96));
        let op = d.linear(hidden, 96);
        update(d, hidden, op, false);
    });
    list.case("chain, a local that is never read", |d| {
        let input = d.input(F16, Shape::rows(3, 32));
        project(d, input, 1);
        d.output(F32, Op::Copy(input));
    });
    list.case("chain, locals that broadcast", |d| {
        let time = d.input(F32, shape(2, 1, 1, 32));
        let hidden = d.input(F32, shape(2, 35, 1, HEAD));
        let [scale, shift] = [(); 2].map(|()| project(d, time, 1));
        let op = Norm::layer(hidden, EPS).with_modulation(scale);
        d.output(F32, op.with_bias(shift));
    });
    list.case("chain, a local as a mask", |d| {
        let [q, k, v] = [(); 3].map(|()| d.input(F16, shape(1, 34, 2, 32)));
        let slopes = d.input(F32, shape(1, 1, 2, 1));
        let distances = d.normal(F32, Shape::rows(34, 34), 0.0, 0.5);
        let mask = d.local(Op::Multiply(slopes, distances));
        d.output(F16, Attention::new(q, k, v).with_mask(mask));
    });
}

fn llama_layer(d: &mut Draft) {
    let (hidden, table) = (d.input(F32, Shape::rows(TOKENS, WIDTH)), table(d));
    let [keys, values] = d.cache(F16, shape(1, Size::variable(1, 64), 1, HEAD));
    let input = rms_norm(d, hidden);
    let [q, k, v] = [2, 1, 1].map(|heads| {
        let op = d.gemm(input, heads * HEAD).with_heads(heads);
        d.local(op)
    });
    let [q, k] = [q, k].map(|x| d.local(Rope::new(x, table, Pairing::SplitHalf)));
    d.builder.write(Op::Append(k), keys);
    d.builder.write(Op::Append(v), values);
    let attended = d.local(Attention::new(q, keys, values).with_causal(true));
    let op = d.gemm(attended, WIDTH);
    update(d, hidden, op, false);

    let input = rms_norm(d, hidden);
    let [gate, up] = [d.gemm(input, 96), d.gemm(input, 96)].map(|op| d.local(op));
    let inner = d.local(Activate::new(Activation::Silu, gate).times(up));
    let op = d.gemm(inner, WIDTH);
    update(d, hidden, op, false);
    d.run(&[33, 33]);
    d.run(&[1, 34]);
}

fn wan_layer(d: &mut Draft) {
    let (hidden, table) = (d.input(F32, Shape::rows(TOKENS, WIDTH)), table(d));
    let op = modulated_norm(d, hidden);
    let input = d.local(op);
    let [q, k] = [(); 2].map(|()| {
        let projected = project(d, input, 2);
        let normalised = rms_norm(d, projected);
        d.local(Rope::new(normalised, table, Pairing::Adjacent))
    });
    let v = project(d, input, 2);
    let attended = d.local(Attention::new(q, k, v));
    let op = d.linear(attended, WIDTH);
    let op = d.adapt(op, 32);
    update(d, hidden, op, true);

    let context = d.input(F32, Shape::rows(Size::variable(1, 8), WIDTH));
    let (gain, bias) = (gain(d, hidden), d.input(F32, Shape::vector(WIDTH)));
    let input = d.local(Norm::layer(hidden, EPS).with_gain(gain).with_bias(bias));
    let [q, k] = [input, context].map(|rows| {
        let projected = project(d, rows, 2);
        rms_norm(d, projected)
    });
    let v = project(d, context, 2);
    let attended = d.local(Attention::new(q, k, v).with_last_key_count(Size::variable(2, 512)));
    let op = d.linear(attended, WIDTH);
    update(d, hidden, op, false);

    let op = modulated_norm(d, hidden);
    let input = d.local(op);
    let op = d.linear(input, 160);
    let up = d.local(op);
    let inner = d.local(Activate::new(Activation::GeluTanh, up));
    let op = d.linear(inner, WIDTH);
    update(d, hidden, op, true);
    d.run(&[36, 5, 20]);
}
