//! flan-t5-small, whose last feed-forward layer in the encoder leaves the range of FP16.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;
use heterovdiff_device::program::*;
use heterovdiff_device::{Backend, Device};
use heterovdiff_examples::{Folder, Weights};

use crate::support::*;

static MODEL: LazyLock<PathBuf> = LazyLock::new(|| download(REPOSITORY));
const REPOSITORY: &str = "google/flan-t5-small";

fn feed_forward(backend: Backend, input: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
    let (width, inner) = (512, 1024);
    let folder = Folder::open(&MODEL, "t5", REPOSITORY)?;
    let device = Device::open(backend)?;
    let hidden = Tensor::new(0, Element::F32, Shape::rows(input.len(), width));
    let name = |part| format!("encoder.block.7.layer.1.{part}");

    let (mut weights, mut program) = (Weights::new(&folder, &device, 1), Builder::new());
    let gain = weights.vector(&name("layer_norm.weight"), width)?;
    let x = program.local(Norm::rms(hidden, 1e-6).with_gain(gain));
    let gate = program.local(weights.linear(&name("DenseReluDense.wi_0"), x, inner)?);
    let up = program.local(weights.linear(&name("DenseReluDense.wi_1"), x, inner)?);
    let x = program.local(Activate::new(Activation::GeluTanh, gate).times(up));
    let down = weights.linear(&name("DenseReluDense.wo"), x, width)?;
    program.write(down, hidden);

    let program = program.program()?;
    let buffers = weights.into_buffers(program)?;
    let buffers: Vec<_> = buffers.iter().collect();
    (buffers[0].write()?.floats_mut()).copy_from_slice(&input.concat());
    device.prepare(program)?.run(&buffers, &[])?;
    let output = buffers[0].read()?;
    Ok(output.floats().chunks(width).map(Vec::from).collect())
}

fn check(backend: Backend, bound: f64) {
    let found = feed_forward(backend, &expected("t5.input")).unwrap();
    let peak = (found.iter().flatten()).fold(0.0, |peak, one| one.abs().max(peak));
    assert!(peak > 80_000.0, "{peak}");
    let error = worst_error(&found, &expected("t5.int8_output"));
    let what = format!("T5 on {backend}, reaching {peak:.0}, error");
    hold(&what, error, bound);
}

#[test]
fn a_result_past_fp16_passes_on_the_cpu() {
    check(Backend::Cpu, 1e-4);
}

#[test]
fn a_result_past_fp16_passes_on_the_npu_model() {
    check(Backend::Model, 0.002);
}

#[test]
fn a_result_past_fp16_passes_under_qemu() {
    // FastRPC is set up through the environment, so the test runs in a process of its own.
    let mut alone = Command::new(env::current_exe().unwrap());
    alone.args(["--ignored", "--nocapture", "t5::alone_under_qemu"]);
    let report = succeeds(alone.env("HETEROVDIFF_QEMU", &*EMULATOR));
    let figure = report.lines().find(|line| line.contains("T5 on qemu"));
    println!("{}", figure.unwrap());
}

#[test]
#[ignore = "the test above runs it"]
fn alone_under_qemu() {
    check(Backend::Qemu, 0.002);
}

#[test]
fn a_result_past_fp16_passes_on_the_gpu() {
    check(Backend::Gpu, 0.03);
}
