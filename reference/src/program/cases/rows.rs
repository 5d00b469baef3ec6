//! Row operations.

use alloc::format;
use alloc::vec::Vec;

use half::f16;
use heterovdiff_layout::program::Element::{self, BF16, F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Norm, Op, Pairing, Rope, Shape, Size, Tensor,
};

use super::{List, shape};
use crate::program::Layout::{self, Gapped, HeadMajor, Spread, Transposed};
use crate::program::{Draft, Form, Measure};

pub(super) fn add(list: &mut List) {
    copies(list);
    arithmetic(list, "add", Op::Add);
    arithmetic(list, "multiply", Op::Multiply);
    exponentials(list);
    activations(list);
    norms(list, "layer", Norm::layer);
    norms(list, "RMS", Norm::rms);
    rotations(list, Pairing::Adjacent);
    rotations(list, Pairing::SplitHalf);
}

/// An input that has all of `values`, in rows of 256. The last one fills up its row.
fn listed(draft: &mut Draft, element: Element, values: Vec<f32>) -> Tensor {
    let input = draft.tensor(element, Shape::rows(values.len().div_ceil(256), 256));
    draft.fill(input, move |_, [_, token, _, channel]| {
        values[(256 * token + channel).min(values.len() - 1)]
    });
    input
}

fn copies(list: &mut List) {
    for &from in Element::ALL {
        list.case(format!("copy, {from:?} to each type"), move |d| {
            let input = d.input(from, Shape::rows(5, 75));
            for &to in Element::ALL {
                d.output(to, Op::Copy(input));
            }
        });
    }
    list.case("copy, between layouts", |d| {
        let mut tensor = d.input(F16, shape(2, Size::variable(0, 7), 3, 10));
        for &layout in Layout::ALL.iter().rev() {
            tensor = d.output(Form(F16, layout), Op::Copy(tensor));
        }
        d.measure_by(Measure::Misrounded);
        d.run(&[7]);
        d.run(&[3]);
    });
    list.case("copy, broadcasting", |d| {
        let input = d.input(F32, shape(1, 5, 1, 20));
        d.output_as(F16, shape(2, 5, 3, 20), Op::Copy(input));
    });
    list.case("copy, a stride of 0", |d| {
        let rows = d.input(F32, shape(1, 9, 2, 20));
        d.output(F32, Op::Copy(rows.with_strides([0, 0, 20, 1])));
    });
    list.case("copy, past 65,504", |d| {
        let input = d.normal(F32, Shape::rows(3, 40), 0.0, 1e9);
        let narrow = d.output(BF16, Op::Copy(input));
        d.output(F32, Op::Copy(narrow));
    });
}

fn arithmetic(list: &mut List, name: &str, op: fn(Tensor, Tensor) -> Op) {
    list.case(format!("{name}, mixed types and layouts"), move |d| {
        let all = shape(2, Size::variable(0, 35), 2, 21);
        let a = d.input(Form(F16, HeadMajor), all);
        let b = d.input(Form(BF16, Transposed), all);
        d.output(Form(F32, Gapped), op(a, b));
        d.run(&[33]);
        d.run(&[1]);
    });
    list.case(format!("{name}, broadcasting each axis"), move |d| {
        let whole = d.input(F32, shape(2, 3, 2, 13));
        let parts = [
            [1, 3, 2, 13],
            [2, 1, 2, 13],
            [2, 3, 1, 13],
            [2, 3, 2, 1],
            [1; 4],
        ];
        for [batches, tokens, heads, channels] in parts {
            let part = d.input(F32, shape(batches, tokens, heads, channels));
            d.output(F32, op(part, whole));
        }
    });
    list.case(format!("{name}, a column and a row"), move |d| {
        let column = d.input(F16, Shape::rows(34, 1));
        let row = d.input(F16, Shape::vector(70));
        d.output(F16, op(column, row));
    });
    list.case(format!("{name}, in place, past 65,504"), move |d| {
        let state = d.normal(F32, Shape::rows(33, 96), 0.0, 1e5);
        let other = d.normal(BF16, Shape::rows(33, 96), 0.0, 1e5);
        d.builder.write(op(other, state), state);
    });
    list.case(format!("{name}, one tensor thrice"), move |d| {
        let state = d.input(Form(F16, Gapped), Shape::rows(3, 50));
        d.builder.write(op(state, state), state);
    });
    list.case(format!("{name}, a row of 40,000"), move |d| {
        let [a, b] = [F32, F16].map(|element| d.input(element, Shape::vector(40_000)));
        d.output(F32, op(a, b));
    });
}

fn exponentials(list: &mut List) {
    list.case("exp2, every FP16 input from -14 to 15", |d| {
        let all = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32());
        let input = listed(d, F16, all.filter(|x| (-14.0..=15.0).contains(x)).collect());
        d.output(F16, Op::Exp2(input));
        d.measure_by(Measure::Worst);
    });
    list.case("exp2, other types, far below 0", |d| {
        let input = d.tensor(Form(F32, Gapped), shape(2, 3, 2, 17));
        d.fill(input, |rng, [.., channel]| match channel {
            0 => -60_000.0,
            1 => -20.0,
            _ => f16::from_f32(rng.gaussian()).to_f32(),
        });
        d.output(Form(F32, HeadMajor), Op::Exp2(input));
        d.output(BF16, Op::Exp2(input));
    });
}

fn activations(list: &mut List) {
    for &function in Activation::ALL {
        list.case(format!("activation, {function:?}"), move |d| {
            let input = d.normal(F16, Shape::rows(33, 70), 0.0, 2.0);
            d.output(F16, Activate::new(function, input));
        });
        list.case(format!("activation, gated {function:?}"), move |d| {
            let all = shape(2, Size::variable(0, 9), 1, 45);
            let input = d.normal(Form(F32, Gapped), all, 0.0, 2.0);
            let factor = d.input(BF16, all);
            d.output(F32, Activate::new(function, input).times(factor));
            d.run(&[6]);
        });
        list.case(format!("activation, {function:?} far from 0"), move |d| {
            let input = d.normal(F16, Shape::rows(2, 64), 0.0, 10_000.0);
            d.builder.write(Activate::new(function, input), input);
        });
    }
    list.case("activation, gated by halves of one row", |d| {
        let mut gate = d.input(F16, Shape::rows(5, 2 * 48));
        gate.shape.channels = 48.into();
        let op = Activate::new(Activation::Silu, gate).times(gate.at(48 * 2));
        d.output(BF16, op);
    });
    list.case("activation, a factor past 65,504", |d| {
        let input = d.input(F16, Shape::rows(4, 40));
        let factor = d.normal(F32, Shape::vector(40), 0.0, 1e6);
        d.output(
            F32,
            Activate::new(Activation::GeluTanh, input).times(factor),
        );
    });
}

fn norms(list: &mut List, kind: &str, norm: fn(Tensor, f32) -> Norm) {
    let name = |form| format!("norm, {kind}, {form}");
    list.case(name("plain"), move |d| {
        let input = d.normal(F32, Shape::rows(Size::variable(0, 40), 100), 1.0, 3.0);
        d.output(F32, norm(input, 1e-6));
        d.run(&[35]);
        d.run(&[1]);
    });
    list.case(name("gain and bias"), move |d| {
        let input = d.normal(Form(F16, HeadMajor), shape(2, 5, 3, 40), 0.5, 1.0);
        let gain = d.normal(BF16, shape(1, 1, 3, 40), 1.0, 0.5);
        let bias = d.input(F16, shape(1, 1, 3, 40));
        d.output(F16, norm(input, 1e-5).with_gain(gain).with_bias(bias));
        d.output(Form(BF16, Gapped), norm(input, 1e-5).with_bias(bias));
    });
    for (form, tokens) in [("modulated per batch", 1), ("modulated per token", 33)] {
        list.case(name(form), move |d| {
            let input = d.normal(F32, shape(2, 33, 1, 64), 0.5, 1.0);
            let [scale, shift] = [0.5, 1.0].map(|x| d.normal(F32, shape(2, tokens, 1, 64), 0.0, x));
            let op = norm(input, 1e-6).with_modulation(scale).with_bias(shift);
            d.output(F32, op);
        });
    }
    list.case(name("per head, in place"), move |d| {
        let input = d.normal(Form(F32, Gapped), shape(1, 6, 3, 72), 0.5, 1.0);
        let gain = d.normal(F32, Shape::vector(72), 1.0, 0.5);
        let op = norm(input, 1e-6).with_per_head(true).with_gain(gain);
        d.builder.write(op, input);
    });
    list.case(name("where eps counts"), move |d| {
        let input = d.normal(Form(BF16, Spread), Shape::rows(20, 7), 0.0, 0.03);
        d.output(Form(F32, Transposed), norm(input, 1e-3));
    });
    list.case(name("a large mean, past 65,504"), move |d| {
        let input = d.normal(F32, Shape::rows(3, 200), 1e6, 1e5);
        d.output(F32, norm(input, 1e-6));
    });
    list.case(name("zeros"), move |d| {
        let input = d.normal(F16, Shape::rows(2, 48), 0.0, 0.0);
        d.output(F16, norm(input, 1e-30));
    });
    list.case(name("the widest row"), move |d| {
        let input = d.normal(F16, Shape::rows(2, 16_384), 0.5, 1.0);
        d.output(F32, norm(input, 1e-6));
    });
}

fn rotations(list: &mut List, pairing: Pairing) {
    for channels in [2, 40, 64, 72, 512] {
        let name = format!("RoPE, {pairing:?}, heads of {channels}");
        list.case(name, move |d| {
            let tokens = Size::variable(0, if channels > 100 { 4 } else { 34 });
            let input = d.input(F32, shape(1, tokens, 2, channels));
            let table = d.normal(F32, Shape::rows(tokens, channels), 0.0, 0.7);
            d.output(F32, Rope::new(input, table, pairing));
            d.run(&[tokens.most() - 1]);
        });
    }
    let name = format!("RoPE, {pairing:?}, batches in place");
    list.case(name, move |d| {
        let input = d.input(Form(F16, HeadMajor), shape(2, 5, 3, 24));
        let table = d.normal(Form(BF16, Gapped), shape(2, 5, 3, 24), 0.0, 0.7);
        d.builder.write(Rope::new(input, table, pairing), input);
    });
}
