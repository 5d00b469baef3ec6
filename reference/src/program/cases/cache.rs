//! Appends. A cache's bytes are each engine's own, so they are judged through attention.

use alloc::format;

use heterovdiff_layout::program::Element::{self, BF16, F16, F32};
use heterovdiff_layout::program::{Attention, Builder, Op, Shape, Size, Tensor};

use super::{List, shape};
use crate::program::Layout::{Dense, Gapped, HeadMajor, Spread, Transposed};
use crate::program::{Draft, Form, Measure};

/// Length 0 counts the new tokens, and length 1 all that the cache then holds.
struct Decoder {
    queries: Tensor,
    new: [Tensor; 2],
    cache: [Tensor; 2],
    output: Tensor,
}

impl Decoder {
    /// Two query heads share each head of `cached`.
    fn new(d: &mut Draft, form: Form, element: Element, cached: Shape, most_new: usize) -> Self {
        let mut new = cached;
        new.tokens = Size::variable(0, most_new);
        let queries = new.with_heads(2 * new.heads);
        let decoder = Self {
            queries: d.input(form, queries),
            new: [new; 2].map(|shape| d.input(form, shape)),
            cache: d.cache(element, cached),
            output: d.tensor(F32, queries),
        };
        decoder.write(d, new.tokens);
        decoder
    }

    /// Starts a new program, for so many new tokens.
    fn write(&self, d: &mut Draft, tokens: Size) {
        let cut = |mut tensor: Tensor| {
            tensor.shape.tokens = tokens;
            tensor
        };
        let [keys, values] = self.cache;
        d.builder = Builder::new();
        d.builder.write(Op::Append(cut(self.new[0])), keys);
        d.builder.write(Op::Append(cut(self.new[1])), values);
        let op = Attention::new(cut(self.queries), keys, values);
        d.builder.write(op.with_causal(true), cut(self.output));
    }
}

fn capacity(tokens: usize) -> Size {
    Size::variable(1, tokens)
}

pub(super) fn add(list: &mut List) {
    list.case("append, prefill then decode", |d| {
        let decoder = Decoder::new(d, F16.into(), F16, shape(1, capacity(70), 1, 64), 32);
        d.run(&[31, 31]);
        decoder.write(d, Size::ONE);
        for keys in 32..=34 {
            d.run(&[1, keys]);
        }
    });
    list.case("append, across tile edges", |d| {
        Decoder::new(d, F32.into(), F32, shape(1, capacity(101), 1, 32), 70);
        for lengths in [[5, 5], [60, 65], [31, 96], [5, 101]] {
            d.run(&lengths);
        }
    });
    list.case("append, after a rollback", |d| {
        let decoder = Decoder::new(d, F16.into(), F16, shape(1, capacity(70), 1, 32), 40);
        d.run(&[21, 21]);
        // These values are so large that the least trace of them would show after the rollback.
        d.fill(decoder.new[1], |rng, _| 10_000.0 * rng.gaussian());
        d.run(&[40, 61]);
        d.fill(decoder.new[1], |rng, _| rng.gaussian());
        for lengths in [[2, 23], [12, 35], [3, 3]] {
            d.run(&lengths);
        }
    });
    list.case("append, batches and heads of 40", |d| {
        let form = Form(BF16, HeadMajor);
        Decoder::new(d, form, F16, shape(2, capacity(37), 2, 40), 34);
        d.run(&[3, 3]);
        d.run(&[33, 36]);
    });
    list.case("append, heads of 512", |d| {
        Decoder::new(d, Form(F32, Gapped), F32, shape(1, capacity(5), 1, 512), 3);
        d.run(&[3, 3]);
        d.run(&[1, 4]);
    });
    list.case("append, read by a later program", |d| {
        let decoder = Decoder::new(d, F16.into(), F16, shape(1, capacity(40), 1, 32), 40);
        let mask = d.mask(F16, Shape::vector(capacity(40)));
        d.run(&[38, 38]);
        d.builder = Builder::new();
        let op = Attention::new(decoder.queries, decoder.cache[0], decoder.cache[1]);
        let op = op.with_mask(mask).with_last_key_count(3);
        d.builder.write(op, decoder.output);
        d.run(&[4, 38]);
        d.run(&[4, 19]);
    });
    list.case("append, keys alone", |d| {
        let [q, k, v] = [(); 3].map(|()| d.input(F16, shape(1, 35, 1, 32)));
        let [keys, _] = d.cache(F16, k.shape);
        d.builder.write(Op::Append(k), keys);
        d.output(F16, Attention::new(q, keys, v));
    });
    add_plain(list);
}

/// Appends to plain buffers, where the judge sees any other byte that changes.
fn add_plain(list: &mut List) {
    for (element, layout) in [
        (F16, Dense),
        (F16, Transposed),
        (BF16, Gapped),
        (BF16, Spread),
        (F32, HeadMajor),
    ] {
        let name = format!("append, to a buffer, {element:?} {layout:?}");
        list.case(name, move |d| {
            let new = d.input(F32, shape(2, Size::variable(0, 34), 3, 21));
            let all = shape(2, capacity(70), 3, 21);
            d.output_as(Form(element, layout), all, Op::Append(new));
            if element != F32 {
                d.measure_by(Measure::Misrounded);
            }
            for lengths in [[34, 34], [1, 1], [1, 36], [33, 70]] {
                d.run(&lengths);
            }
        });
    }
    list.case("append, to a buffer, a row of 4,160 from a local", |d| {
        let input = d.input(F32, shape(1, 3, 1, 4160));
        for element in [F16, F32] {
            let new = d.builder.local_as(element, Op::Copy(input));
            d.output_as(F16, shape(1, capacity(8), 1, 4160), Op::Append(new));
        }
        d.run(&[0, 6]);
    });
    list.case("append, to a buffer, with the range of F32", |d| {
        let new = d.normal(F32, shape(1, 1, 1, 70), 0.0, 1e6);
        d.output_as(F32, shape(1, 5, 1, 70), Op::Append(new));
    });
    // As in ggml: rows go in as one head, and length 2 counts the keys, which may pass the new ones.
    for tokens in [1, 35] {
        let name = format!("append, to a buffer that attention reads, {tokens} new");
        list.case(name, move |d| {
            let x = d.input(F32, shape(1, tokens, 1, 64));
            let [keys, values] = [(); 2].map(|()| {
                let read = d.input(F16, shape(1, Size::variable(2, 70), 2, 32));
                let written = shape(1, capacity(70), 1, 64);
                let written = Tensor::new(read.place.slot().unwrap_or(0), F16, written);
                let new = d.gemm(x, 64);
                let new = d.local(new);
                d.builder.write(Op::Append(new), written);
                read
            });
            let queries = d.input(F16, shape(1, tokens, 4, 32));
            d.output(F32, Attention::new(queries, keys, values).with_causal(true));
            for [held, keys] in [[tokens, tokens], [37, 37], [40, 64], [70, 69]] {
                d.run(&[0, held, keys]);
            }
        });
    }
    // An engine may neither put off the first GEMM's read of its bias, nor keep its quantised input.
    list.case(
        "append, to a buffer that GEMMs read before and after",
        |d| {
            let (rows, new) = (shape(1, 4, 1, 64), shape(1, 2, 1, 64));
            let [x, residual, new] = [rows, rows, new].map(|shape| d.input(F32, shape));
            let last_row = Tensor::new(x.place.slot().unwrap_or(0), F32, Shape::vector(64));
            let gemm = d.gemm(x, 64).with_bias(last_row.at(3 * 64 * F32.bytes()));
            let before = d.builder.local_as(F32, gemm);
            d.builder.write(Op::Append(new), x);
            d.output(F32, Op::Add(residual, before));
            d.output(F32, gemm);
        },
    );
}
