//! Values that must stop a run, with an error that names the operation.

use alloc::format;

use heterovdiff_layout::program::Element::{F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Attention, Gemm, Groups, Kind, Norm, Op, Pairing, Pool, Rope, Select,
    Shape, Tensor, Unpool,
};

use super::List;
use crate::program::Draft;

/// An `F32` input with one `value` among normal ones, in the last corner of its tiles.
fn spoilt(d: &mut Draft, value: f32) -> Tensor {
    let input = d.tensor(F32, Shape::rows(34, 34));
    d.fill(input, move |rng, index| match index {
        [0, 33, 0, 33] => value,
        _ => rng.gaussian(),
    });
    input
}

/// A sound input, and a sound operation, so that the one to blame is not the first.
fn sound(d: &mut Draft) -> Tensor {
    let input = d.input(F32, Shape::rows(34, 34));
    d.output(F32, Op::Copy(input));
    input
}

/// Adds an operation of this kind that reads `bad`.
fn read(d: &mut Draft, kind: Kind, bad: Tensor) {
    let other = sound(d);
    let op = match kind {
        Kind::Gemm => d.gemm(bad, 32).into(),
        Kind::Attention => Attention::new(other, other, bad).into(),
        Kind::Append => {
            let [keys, _] = d.cache(F16, bad.shape);
            return d.builder.write(Op::Append(bad), keys);
        }
        Kind::Pool => Pool::new(bad, Groups::of(8)).into(),
        Kind::Unpool => Unpool::new(other, other, bad, Groups::of(1)).into(),
        Kind::Select => Select::new(other, bad, 3).into(),
        Kind::Norm => Norm::layer(bad, 1e-6).into(),
        Kind::Rope => Rope::new(bad, other, Pairing::Adjacent).into(),
        Kind::Activate => Activate::new(Activation::Relu, bad).into(),
        Kind::Add => Op::Add(other, bad),
        Kind::Multiply => Op::Multiply(bad, other),
        Kind::Exp2 => Op::Exp2(bad),
        _ => Op::Copy(bad),
    };
    d.output(F32, op);
}

pub(super) fn add(list: &mut List) {
    for &kind in Kind::ALL {
        for (name, value) in [("NaN", f32::NAN), ("infinity", f32::NEG_INFINITY)] {
            list.case(format!("{}, refuses {name}", kind.name()), move |d| {
                let bad = spoilt(d, value);
                read(d, kind, bad);
            });
        }
    }
    // The CPU has the range for some of these, and must then be right.
    for kind in [Kind::Gemm, Kind::Append, Kind::Pool, Kind::Activate] {
        list.case(format!("{}, an input past FP16", kind.name()), move |d| {
            let bad = spoilt(d, 70_000.0);
            read(d, kind, bad);
        });
    }
    list.case("attention, a value past FP16", |d| {
        let bad = spoilt(d, 70_000.0);
        read(d, Kind::Attention, bad);
    });
    list.case("exp2, refuses 16", |d| {
        let bad = spoilt(d, 16.0);
        read(d, Kind::Exp2, bad);
    });
    for (name, value) in [("NaN", f32::NAN), ("infinity", f32::INFINITY)] {
        list.case(format!("attention, refuses {name} in a mask"), move |d| {
            let (mask, x) = (spoilt(d, value), sound(d));
            d.output(F16, Attention::new(x, x, x).with_mask(mask));
        });
    }
    list.case("attention, refuses NaN in a list", |d| {
        let (lists, x) = (spoilt(d, f32::NAN), sound(d));
        d.output(
            F16,
            Attention::new(x, x, x).with_lists(Groups::of(1), lists),
        );
    });
    list.case("unpool, refuses to overflow F16", |d| {
        let (bad, x) = (spoilt(d, 300.0), sound(d));
        d.output(F16, Unpool::new(x, bad, bad, Groups::of(1)));
    });
    // With a local result and whole vectors, engines take their tuned norms.
    let parameters: [fn(Norm, Tensor) -> Norm; 2] = [Norm::with_gain, Norm::with_bias];
    for (name, with) in ["gain", "bias"].into_iter().zip(parameters) {
        list.case(format!("norm, refuses NaN in a {name}"), move |d| {
            let input = d.input(F32, Shape::rows(3, 64));
            let bad = d.normal(F32, Shape::vector(64), f32::NAN, 0.0);
            let normalised = d.local(with(Norm::rms(input, 1e-6), bad));
            d.output(F32, Op::Copy(normalised));
        });
    }
    list.case("copy, refuses to overflow F16", |d| {
        let (bad, _) = (spoilt(d, -65_504.0), sound(d));
        d.output(F16, Op::Copy(bad));
    });
    for (name, value) in [("NaN", f32::NAN), ("to overflow F16", 65_504.0)] {
        list.case(format!("append, to a buffer, refuses {name}"), move |d| {
            let (bad, _) = (spoilt(d, value), sound(d));
            d.output_as(F16, Shape::rows(40, 34), Op::Append(bad));
        });
    }
    list.case("multiply, refuses to overflow F16", |d| {
        let (bad, _) = (spoilt(d, 300.0), sound(d));
        d.output(F16, Op::Multiply(bad, bad));
    });
    list.case("multiply, refuses to overflow F32", |d| {
        let (bad, _) = (spoilt(d, 1e25), sound(d));
        d.output(F32, Op::Multiply(bad, bad));
    });
    list.case("GEMM, refuses to overflow F16", |d| {
        let (bad, _) = (spoilt(d, 30_000.0), sound(d));
        let op = Gemm::new(bad, d.matrix(34, 32, 50.0));
        d.output(F16, op);
    });
}
