//! Buffers, runs, cancelling and the NPU's window, through the public interface.

#![cfg(all(feature = "cpu", feature = "npu"))]

mod buffers;
mod npu;
mod qemu;
mod sharing;

use heterovdiff_device::program::{self, Builder, Element, Op, Shape, Tensor};
use heterovdiff_device::{Backend, Buffer, Device, Error, Options, Prepared, Result};

/// Values in each vector of these tests.
const WIDTH: usize = 32;

fn open(backend: Backend, window_bytes: Option<usize>) -> Device {
    let mut options = Options::default();
    options.npu_window_bytes = window_bytes;
    Device::open_with(backend, &options).unwrap()
}

fn vector(slot: usize) -> Tensor {
    Tensor::new(slot, Element::F32, Shape::vector(WIDTH))
}

/// Adds each of `terms` in turn to the vector in slot 0.
fn summing(device: &Device, terms: impl IntoIterator<Item = Tensor>) -> Prepared {
    let mut builder = Builder::new();
    for term in terms {
        builder.write(Op::Add(vector(0), term), vector(0));
    }
    device.prepare(builder.program().unwrap()).unwrap()
}

/// Sets the vector at byte `offset`.
fn fill(buffer: &Buffer, offset: usize, value: f32) {
    buffer.write().unwrap().floats_mut()[offset / 4..][..WIDTH].fill(value);
}

/// A buffer that starts with a vector of `value`.
fn filled(device: &Device, bytes: usize, value: f32) -> Buffer {
    let buffer = device.allocate(bytes).unwrap();
    fill(&buffer, 0, value);
    buffer
}

/// The whole number in every value of the first vector. The NPU's sums are not exact to the bit.
#[track_caller]
fn sum(buffer: &Buffer) -> usize {
    let values = buffer.read().unwrap().floats()[..WIDTH].to_vec();
    let whole = values[0].round();
    let is_close = |value: &f32| (value - whole).abs() < 0.25;
    assert!(values.iter().all(is_close), "{values:?}");
    whole as usize
}

#[track_caller]
fn program_error<T: std::fmt::Debug>(outcome: Result<T>) -> program::Error {
    match outcome {
        Err(Error::Program(error)) => error,
        other => panic!("{other:?}"),
    }
}
