//! Round trips, errors, cancelling and the window, on the instruction model.
//! [`super::qemu`] repeats the checks.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use heterovdiff_device::program::{Cause, Gemm, Kind, Matrix, limits};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::*;

pub const MIB: usize = 1 << 20;

/// The round trips of one run, and the pieces that it maps.
pub fn cost(device: &Device, prepared: &mut Prepared, buffers: &[&Buffer]) -> [u64; 2] {
    let before = device.counts();
    prepared.run(buffers, &[]).unwrap();
    let after = device.counts();
    let round_trips = after.round_trips - before.round_trips;
    [round_trips, after.mappings - before.mappings]
}

pub fn check_one_round_trip(device: &Device) {
    let (total, term) = (filled(device, 4096, 0.0), filled(device, 4096, 1.0));
    let mut prepared = summing(device, [vector(1); 20]);
    // The driver hears once of each buffer, of the program's own and of the mailbox.
    assert_eq!(cost(device, &mut prepared, &[&total, &term]), [5, 4]);
    fill(&term, 0, 2.0);
    assert_eq!(cost(device, &mut prepared, &[&total, &term]), [1, 0]);
    assert_eq!(sum(&total), 60);

    // A new buffer may get the descriptor of a dropped one, but not its mapping.
    drop(term);
    let term = filled(device, 4096, 3.0);
    assert_eq!(cost(device, &mut prepared, &[&total, &term]), [2, 1]);
    assert_eq!(sum(&total), 120);
}

#[test]
fn a_prepared_program_counts_the_scratch_of_its_locals() {
    let scratch = |backend, tokens: usize| {
        let rows = Tensor::new(0, Element::F32, Shape::rows(tokens, MIB / 4));
        let mut builder = Builder::new();
        let local = builder.local_as(Element::F32, Op::Copy(rows));
        builder.write(Op::Add(rows, local), rows);
        let prepared = open(backend, None).prepare(builder.program().unwrap());
        prepared.unwrap().scratch_bytes()
    };
    for tokens in [1, 8] {
        assert_eq!(scratch(Backend::Model, tokens) / MIB, tokens);
    }
    assert_eq!(scratch(Backend::Cpu, 8), 0);
}

pub fn check_errors(device: &Device) {
    let mut builder = Builder::new();
    builder.write(Op::Add(vector(0), vector(1)), vector(0));
    let halves = Tensor::new(2, Element::F16, Shape::vector(WIDTH));
    builder.write(Op::Copy(vector(0)), halves);
    let outcome = |device: &Device, value| {
        let mut prepared = device.prepare(builder.program().unwrap()).unwrap();
        let buffers = [0.0, value, 0.0].map(|value| filled(device, 4096, value));
        prepared.run(&buffers.each_ref(), &[])
    };
    for (value, expected) in [
        (1e6, (1, Some(Kind::Copy), Cause::Overflow)),
        (f32::NAN, (0, Some(Kind::Add), Cause::NotFinite)),
    ] {
        let error = program_error(outcome(device, value));
        assert_eq!((error.operation, error.kind, error.cause), expected);
        let on_cpu = program_error(outcome(&open(Backend::Cpu, None), value));
        assert_eq!(error, on_cpu);
    }
    outcome(device, 1.0).unwrap();
}

/// Cycles through `count` buffers of `bytes` each, and gives the pieces that a later run maps.
pub fn cycle(device: &Device, count: usize, bytes: usize) -> u64 {
    let last = bytes - 4 * WIDTH;
    let term = |slot| {
        let buffer = device.allocate(bytes).unwrap();
        fill(&buffer, last, (slot % 7) as f32);
        buffer
    };
    let buffers: Vec<_> = (0..=count).map(term).collect();
    let buffers: Vec<_> = buffers.iter().collect();
    let mut prepared = summing(device, (1..=count).map(|slot| vector(slot).at(last)));
    prepared.run(&buffers, &[]).unwrap();
    let [round_trips, mappings] = cost(device, &mut prepared, &buffers);
    assert_eq!(round_trips, 1);
    let once: usize = (1..=count).map(|slot| slot % 7).sum();
    assert_eq!(sum(buffers[0]), 2 * once);
    mappings
}

/// `device` has room for 4 MiB.
pub fn check_cycle(device: &Device) {
    // 14 of these fit beside the sum. Dropping the least recently used would map all 20 anew.
    let mappings = cycle(device, 20, MIB / 4);
    assert!((6..=10).contains(&mappings), "{mappings}");
}

/// One buffer of `bytes` holds the sum, terms all over it, and a matrix across its middle.
pub fn check_long_buffer(device: &Device, bytes: usize) {
    let buffer = filled(device, bytes, 0.0);
    let offsets = (1..=16).map(|index| index * (bytes / 16) - 4096);
    let matrix = Matrix::new(0, WIDTH, WIDTH).at(bytes / 2 - 512);
    matrix
        .quantise(&mut buffer.write().unwrap(), &[1.0 / 32.0; WIDTH * WIDTH])
        .unwrap();
    let mut builder = Builder::new();
    for (index, offset) in offsets.enumerate() {
        fill(&buffer, offset, index as f32);
        builder.write(Op::Add(vector(0), vector(0).at(offset)), vector(0));
    }
    let mean = builder.local(Gemm::new(vector(0), matrix));
    builder.write(Op::Add(vector(0), mean), vector(0));
    let mut prepared = device.prepare(builder.program().unwrap()).unwrap();
    prepared.run(&[&buffer], &[]).unwrap();
    assert_eq!(sum(&buffer), 240);
    fill(&buffer, 0, 0.0);
    assert_eq!(cost(device, &mut prepared, &[&buffer])[0], 1);
    assert_eq!(sum(&buffer), 240);
}

/// Copies two rows that lie `apart` bytes apart, so that their tensor spans as much.
pub fn copy_far_rows(device: &Device, apart: usize) -> Result<usize> {
    let (output, rows) = (filled(device, 4096, 0.0), filled(device, apart + 4096, 1.0));
    fill(&rows, apart, 9.0);
    let shape = Shape::rows(2, WIDTH);
    let input = Tensor::new(1, Element::F32, shape).with_strides([0, apart / 4, 0, 1]);
    let mut builder = Builder::new();
    builder.write(Op::Copy(input), Tensor::new(0, Element::F32, shape));
    builder.write(Op::Add(vector(0), vector(0).at(4 * WIDTH)), vector(0));
    let mut prepared = device.prepare(builder.program()?)?;
    prepared.run(&[&output, &rows], &[])?;
    Ok(sum(&output))
}

#[test]
fn a_run_is_one_round_trip() {
    check_one_round_trip(&open(Backend::Model, None));
}

#[test]
fn errors_come_back_as_the_cpu_words_them() {
    check_errors(&open(Backend::Model, None));
}

#[test]
fn a_cancelled_run_stops_between_kernels_and_the_device_goes_on() {
    let device = open(Backend::Model, None);
    let (total, one) = (filled(&device, 4096, 0.0), filled(&device, 4096, 1.0));
    let (mut prepared, asked) = (summing(&device, [vector(1); 50]), Cell::new(0));
    let is_cancelled = || asked.replace(asked.get() + 1) == 10;
    let error = program_error(prepared.run_until(&[&total, &one], &[], &is_cancelled));
    assert_eq!((error.operation, error.cause), (9, Cause::Cancelled));
    assert_eq!(sum(&total), 9);

    let panics = || asked.replace(asked.get() + 1) == 13 && panic!("the caller's own");
    let run = AssertUnwindSafe(|| prepared.run_until(&[&total, &one], &[], &panics));
    assert!(panic::catch_unwind(run).is_err());
    prepared.run(&[&total, &one], &[]).unwrap();
    assert_eq!(sum(&total), 9 + 1 + 50);
}

#[test]
fn the_heartbeat_also_follows_the_phases_inside_kernels() {
    const KERNELS: usize = 1100;
    let device = open(Backend::Model, None);
    let buffers = [(); 2].map(|()| filled(&device, 4096, 0.0));
    let (mut prepared, asked) = (summing(&device, [vector(1); KERNELS]), Cell::new(0));
    // The instruction model asks once before the call, and once at each heartbeat.
    let count = || asked.replace(asked.get() + 1) == usize::MAX;
    prepared
        .run_until(&buffers.each_ref(), &[], &count)
        .unwrap();
    assert!(asked.get() > 1 + KERNELS, "{}", asked.get());
}

#[test]
fn most_of_a_full_window_is_found_again_in_the_next_run() {
    let device = open(Backend::Model, Some(4 * MIB));
    check_cycle(&device);
    assert_eq!(cycle(&device, 12, MIB / 4), 0);
}

#[test]
fn another_program_s_pieces_give_way() {
    let device = open(Backend::Model, Some(4 * MIB));
    let model = || [(); 12].map(|()| filled(&device, MIB / 4, 0.0));
    let mut prepared = summing(&device, (1..12).map(vector));
    let (first, second) = (model(), model());
    prepared.run(&first.each_ref(), &[]).unwrap();
    let mappings = [(); 3].map(|()| cost(&device, &mut prepared, &second.each_ref())[1]);
    assert_eq!(mappings[2], 0, "{mappings:?}");
}

#[test]
fn every_slot_can_have_a_buffer_of_its_own() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let device = open(Backend::Model, None);
    assert_eq!(cycle(&device, limits::SLOTS - 1, 4096), 0);
}

#[test]
fn a_buffer_longer_than_the_window_is_mapped_in_pieces() {
    check_long_buffer(&open(Backend::Model, Some(2 * MIB)), 16 * MIB);
}

#[test]
fn an_operand_may_be_longer_than_a_piece_but_not_than_the_window() {
    let device = open(Backend::Model, Some(4 * MIB));
    let error = program_error(copy_far_rows(&device, 4 * MIB));
    let is_named = matches!(error.cause, Cause::Short { what: "DSP address space", needed, found }
        if found == 4 * MIB && needed > found);
    assert!(is_named && error.operation == 0, "{error}");
    assert_eq!(copy_far_rows(&device, 3 * MIB).unwrap(), 10);
}

#[test]
fn a_window_that_cannot_work_is_refused_early() {
    for bytes in [0, MIB - 1, 4096 * MIB] {
        let mut options = Options::default();
        options.npu_window_bytes = Some(bytes);
        let refusal = Device::open_with(Backend::Model, &options).unwrap_err();
        assert!(refusal.to_string().contains("from 1 MiB to under 4 GiB"));
    }
    let rows = Tensor::new(0, Element::F32, Shape::rows(1024, 1024));
    let mut builder = Builder::new();
    let square = builder.local_as(Element::F32, Op::Multiply(rows, rows));
    builder.write(Op::Add(square, square), rows);
    let outcome = open(Backend::Model, Some(MIB)).prepare(builder.program().unwrap());
    assert!(matches!(program_error(outcome).cause, Cause::Short { .. }));
}
