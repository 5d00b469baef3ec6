//! What the conformance cases are too small for: several panels and bands.

use std::cell::Cell;

use heterovdiff_reference::program::interpret;
use heterovdiff_reference::{Rng, bounds, metrics};

use super::gemm::{BAND_ROWS, PANEL_VALUES};
use super::math::QUERY_BAND;
use crate::program::{Attention, Builder, Cause, Element, Gemm, Matrix, Op, Shape, Tensor};
use crate::{Backend, Device, Error};

const INPUT: usize = 0;
const OUTPUT: usize = 1;
const WEIGHTS: usize = 2;

/// Holds `op` to FP64, and then cancels it at its last chance, which must lie inside it.
fn check(op: Op, shape: Shape) {
    let mut builder = Builder::new();
    builder.write(op, Tensor::new(OUTPUT, Element::F32, shape));
    let program = builder.program().unwrap();
    let (device, mut rng) = (Device::open(Backend::Cpu).unwrap(), Rng::new(1));
    let allocate = |slot| device.allocate(program.buffer_bytes(slot).max(4)).unwrap();
    let buffers = [&allocate(INPUT), &allocate(OUTPUT), &allocate(WEIGHTS)];
    (buffers[INPUT].write().unwrap().floats_mut()).fill_with(|| rng.gaussian());
    for (_, matrix) in op.matrices() {
        let weights = rng.gaussians(matrix.inputs * matrix.outputs, 0.0, 1.0);
        let mut bytes = buffers[WEIGHTS].write().unwrap();
        matrix.quantise(&mut bytes, &weights).unwrap();
    }

    let mut expected = buffers.map(|buffer| buffer.read().unwrap().floats().to_vec());
    let mut bytes = (expected.each_mut()).map(|one| bytemuck::cast_slice_mut(one));
    interpret(program, &mut bytes, &[]).unwrap();

    let mut prepared = device.prepare(program).unwrap();
    let mut run = |cancel_at| {
        let chances = Cell::new(0);
        let is_cancelled = || chances.replace(chances.get() + 1) + 1 == cancel_at;
        let outcome = prepared.run_until(&buffers, &[], &is_cancelled);
        outcome.map(|()| chances.get())
    };
    let chances = run(0).unwrap();
    let error = metrics::relative_l2(buffers[OUTPUT].read().unwrap().floats(), &expected[OUTPUT]);
    assert!(error <= bounds::FP32_OPERATION, "{error}");
    // Before the run, before the operation, and before each of two parts.
    assert!(chances >= 4, "{chances}");
    assert!(matches!(run(chances), Err(Error::Program(error)) if error.cause == Cause::Cancelled));
}

#[test]
fn a_gemm_of_several_panels_or_bands() {
    for (rows, inputs, outputs) in [(3, 1000, PANEL_VALUES / 1000 + 9), (BAND_ROWS + 3, 5, 7)] {
        let input = Tensor::new(INPUT, Element::F32, Shape::rows(rows, inputs));
        let gemm = Gemm::new(input, Matrix::new(WEIGHTS, inputs, outputs));
        check(gemm.into(), Shape::rows(rows, outputs));
    }
}

#[test]
fn masked_causal_attention_of_several_bands() {
    let queries = QUERY_BAND * super::math::threads() + 5;
    let tensor = |shape| Tensor::new(INPUT, Element::F32, shape);
    let shape = Shape::rows(queries, 4).with_heads(2);
    let keys = tensor(Shape::rows(40, 4));
    let attention = Attention::new(tensor(shape), keys.at(4), keys.at(8))
        .with_mask(tensor(Shape::rows(queries, 40)))
        .with_causal(true);
    check(attention.into(), shape);
}
