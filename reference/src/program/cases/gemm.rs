//! GEMMs alone.

use alloc::format;
use alloc::vec::Vec;

use heterovdiff_layout::program::Element::{self, BF16, F16, F32};
use heterovdiff_layout::program::{Gemm, Shape, Size};

use super::{List, shape};
use crate::program::Layout::{Gapped, HeadMajor, Spread, Transposed};
use crate::program::{Form, Measure};

pub(super) fn add(list: &mut List) {
    for &element in Element::ALL {
        list.case(format!("GEMM, {element:?} with a bias"), move |d| {
            let input = d.input(element, Shape::rows(Size::variable(0, 70), 96));
            let op = d.linear(input, 64);
            d.output(element, op);
            d.run(&[40]);
            d.run(&[1]);
        });
    }
    list.case("GEMM, odd sizes", |d| {
        let input = d.input(Form(F32, Gapped), Shape::rows(33, 45));
        let op = d.linear(input, 71);
        d.output(Form(F16, Gapped), op);
    });
    list.case("GEMM, one input and one output", |d| {
        let input = d.input(F16, Shape::rows(70, 1));
        let op = d.gemm(input, 1);
        d.output(F32, op);
    });
    list.case("GEMM, batches and heads", |d| {
        let input = d.input(Form(F16, HeadMajor), shape(2, Size::variable(0, 20), 3, 24));
        let op = d.linear(input, 80).with_heads(2);
        d.output(Form(F16, HeadMajor), op);
        d.run(&[17]);
    });
    list.case("GEMM, strided channels", |d| {
        let input = d.input(Form(BF16, Transposed), Shape::rows(9, 40));
        let op = d.gemm(input, 36);
        d.output(Form(F32, Spread), op);
    });
    for (rank, element) in [(32, F16), (5, F32)] {
        list.case(format!("GEMM, an adapter of rank {rank}"), move |d| {
            let input = d.input(F16, Shape::rows(35, 72));
            let op = d.linear(input, 48);
            let op = d.adapt(op, rank);
            d.output(element, op);
        });
    }
    for inputs in [1088, 16_424] {
        list.case(format!("GEMM, {inputs} inputs"), move |d| {
            let input = d.input(F16, Shape::rows(3, inputs));
            let op = d.linear(input, 32);
            d.output(F16, op);
        });
    }
    list.case("GEMM, 1100 outputs", |d| {
        let input = d.input(F16, Shape::rows(2, 32));
        let op = d.linear(input, 1100);
        d.output(F32, op);
    });
    list.case("GEMM, results past 65,504", |d| {
        let input = d.normal(F16, Shape::rows(5, 64), 0.0, 3000.0);
        let op = Gemm::new(input, d.matrix(64, 40, 50.0));
        d.output(F32, op);
        d.output(BF16, op);
    });
    list.case("GEMM, a row of zeros", |d| {
        let input = d.tensor(F16, Shape::rows(3, 64));
        d.fill(input, |rng, [_, row, ..]| (row % 2) as f32 * rng.gaussian());
        let op = d.gemm(input, 64);
        d.output(F16, op);
    });
    // The NPU takes these in integers, with an odd column tile. An outlier that meets only zeros
    // sends its row tile to wider arithmetic.
    for (name, rank, element) in [("rows", 0, F16), ("rows and an adapter", 8, F32)] {
        list.case(format!("GEMM, outliers in many {name}"), move |d| {
            let input = d.tensor(F16, Shape::rows(100, 64));
            d.fill(input, |rng, [_, row, _, column]| match (row, column) {
                (40, 7) => 2.0,
                (40, _) => 0.002 * rng.gaussian(),
                (70, 7) => 3.0,
                (70, _) => 0.1 * rng.gaussian(),
                _ => rng.gaussian(),
            });
            let mut weights = d.rng.gaussians(96 * 64, 0.0, 0.125);
            weights
                .iter_mut()
                .skip(7)
                .step_by(64)
                .for_each(|x| *x = 0.0);
            let op = Gemm::new(input, d.matrix_of(64, &weights));
            let op = if rank > 0 { d.adapt(op, rank) } else { op };
            d.output(element, op);
        });
    }
    // They meet only zeros, so the result is all of the other values, which one INT8 scale would lose.
    list.case("GEMM, outliers of 1,000", |d| {
        const LARGE: [usize; 3] = [6, 7, 90];
        let input = d.tensor(F16, Shape::rows(Size::variable(0, 37), 96));
        d.fill(input, |rng, [_, row, _, column]| {
            let is_large = LARGE[..row % 4].contains(&column);
            rng.gaussian() * if is_large { 1000.0 } else { 0.1 }
        });
        let mut weights = d.rng.gaussians(40 * 96, 0.0, 0.125);
        for column in weights.chunks_mut(96) {
            LARGE.iter().for_each(|&at| column[at] = 0.0);
        }
        let op = Gemm::new(input, d.matrix_of(96, &weights));
        d.output(F16, op);
        d.run(&[37]);
        d.run(&[4]);
    });
    // Each row of the input picks out one weight of each column.
    list.case("GEMM, dequantisation of every INT8 value", |d| {
        let input = d.tensor(F16, Shape::rows(255, 255));
        d.fill(input, |_, [_, row, _, column]| (row == column).into());
        let weight = |at: usize| {
            let (output, input) = (at / 255, at % 255);
            let scale = libm::exp2f(output as f32 * 0.677 - 13.0);
            (((input + output) % 255) as f32 - 127.0) * scale
        };
        let weights: Vec<_> = (0..32 * 255).map(weight).collect();
        let op = Gemm::new(input, d.matrix_of(255, &weights));
        d.output(F16, op);
        d.measure_by(Measure::Worst);
    });
}
