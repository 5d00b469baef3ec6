//! Choosing a device, importing buffers, and taking turns on them.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::thread;

use heterovdiff_device::program::Cause;
use rustix::fs::{MemfdFlags, memfd_create};

use super::*;

fn memfd(bytes: usize) -> File {
    let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(bytes as u64).unwrap();
    file
}

fn import(device: &Device, file: &File, bytes: usize) -> Result<Buffer> {
    device.import(file.try_clone().unwrap().into(), bytes)
}

/// The caller's pages are read and written in place, and may change between runs.
pub fn check_import(device: &Device) {
    // No whole page, and no padding after it.
    let (total, term) = (memfd(4 * WIDTH), memfd(4 * WIDTH));
    let buffers = [&total, &term].map(|file| import(device, file, 4 * WIDTH).unwrap());
    let mut prepared = summing(device, [vector(1)]);
    for (value, expected) in [(3.0_f32, 3.0), (4.0, 7.0)] {
        let values = [value; WIDTH];
        term.write_all_at(bytemuck::bytes_of(&values), 0).unwrap();
        prepared.run(&buffers.each_ref(), &[]).unwrap();
        let mut found = [0_f32; WIDTH];
        let bytes = bytemuck::bytes_of_mut(&mut found);
        total.read_exact_at(bytes, 0).unwrap();
        assert_eq!(found.map(f32::round), [expected; WIDTH]);
    }
}

fn every_engine() -> Vec<Device> {
    let gpu = cfg!(feature = "gpu").then_some(Backend::Gpu);
    let backends = [Backend::Model, Backend::Cpu].into_iter().chain(gpu);
    backends.map(|backend| open(backend, None)).collect()
}

#[test]
fn backends_go_by_name_and_none_stands_in_for_another() {
    for &backend in Backend::ALL {
        assert_eq!(backend.to_string().parse::<Backend>().unwrap(), backend);
    }
    let unknown = "auto".parse::<Backend>().unwrap_err().to_string();
    assert!(unknown.contains("fastrpc, qemu, model, gpu, cpu"));
    match Device::open(Backend::FastRpc) {
        Ok(device) => assert!(device.describe().contains("over FastRPC")),
        Err(error) => assert!(matches!(error, Error::Unavailable { .. }), "{error}"),
    }
}

#[test]
fn an_imported_memfd_is_used_in_place() {
    every_engine().iter().for_each(check_import);
}

#[test]
fn one_buffer_serves_every_engine_in_turn() {
    let devices = every_engine();
    let [total, term] = [(); 2].map(|()| filled(&devices[0], 4096, 0.0));
    let mut programs = Vec::from_iter(devices.iter().map(|one| summing(one, [vector(1)])));
    let mut expected = 0;
    for round in 1..=2 * devices.len() {
        fill(&term, 0, round as f32);
        let prepared = &mut programs[round % devices.len()];
        prepared.run(&[&total, &term], &[]).unwrap();
        expected += round;
        assert_eq!(sum(&total), expected);
    }
}

#[test]
fn a_bad_buffer_is_refused_with_its_cause() {
    let device = open(Backend::Cpu, None);
    let (pipe, _writer) = std::io::pipe().unwrap();
    let piped = device.import(pipe.into(), 1);
    for (outcome, words) in [
        (piped, "neither a DMA-BUF nor a memfd"),
        (import(&device, &memfd(100), 101), "101 bytes"),
        (import(&device, &memfd(0), 1), "1 bytes"),
        (device.allocate(0), "0 bytes"),
        (device.allocate(usize::MAX), "cannot have"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn shared_pages_may_be_read_twice_but_not_written() {
    let (device, file) = (open(Backend::Model, None), memfd(4096));
    let [one, other] = [(); 2].map(|()| import(&device, &file, 4096).unwrap());
    let total = filled(&device, 4096, 0.0);
    let mut prepared = summing(&device, [vector(1), vector(2)]);
    fill(&one, 0, 2.0);
    prepared.run(&[&total, &one, &one], &[]).unwrap();
    prepared.run(&[&total, &one, &other], &[]).unwrap();
    assert_eq!(sum(&total), 8);
    for buffers in [[&one, &total, &one], [&one, &total, &other]] {
        let cause = program_error(prepared.run(&buffers, &[])).cause;
        assert_eq!(cause, Cause::SharedBuffer { slot: 0, other: 2 });
    }
}

#[test]
fn a_thread_never_waits_for_its_own_guard() {
    let device = open(Backend::Cpu, None);
    let (total, term) = (filled(&device, 4096, 0.0), filled(&device, 4096, 1.0));
    let mut prepared = summing(&device, [vector(1)]);
    let buffers = [&total, &term];
    let mut run = || prepared.run(&buffers, &[]).map_err(|e| e.to_string());

    let guard = total.read().unwrap();
    assert!(run().unwrap_err().contains("guard of the buffer in slot 0"));
    assert!(total.write().is_err() && total.read().is_ok());
    drop(guard);
    let guard = term.write().unwrap();
    assert!(run().unwrap_err().contains("guard of the buffer in slot 1"));
    assert!(term.read().is_err());
    drop(guard);
    let _guard = term.read().unwrap();
    run().unwrap();
    assert_eq!(sum(&total), 1);
}

#[test]
fn runs_that_write_each_other_s_inputs_take_turns() {
    const RUNS: usize = 200;
    let device = open(Backend::Cpu, None);
    let [first, second] = [(); 2].map(|()| filled(&device, 4096, 0.0));
    let one = filled(&device, 4096, 1.0);
    thread::scope(|scope| {
        for (total, other) in [(&first, &second), (&second, &first)].repeat(2) {
            // The second half of the other's buffer holds zeros.
            let mut prepared = summing(&device, [vector(1).at(2048), vector(2)]);
            let buffers = [total, other, &one];
            scope.spawn(move || (0..RUNS).for_each(|_| prepared.run(&buffers, &[]).unwrap()));
        }
    });
    assert_eq!([sum(&first), sum(&second)], [2 * RUNS; 2]);
}

#[test]
fn a_waiting_run_holds_no_buffer_and_can_be_cancelled() {
    let device = open(Backend::Cpu, None);
    let (total, term) = (filled(&device, 4096, 0.0), filled(&device, 4096, 1.0));
    let (mut prepared, meeting) = (summing(&device, [vector(1)]), Barrier::new(2));
    let _guard = term.write().unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| {
            let asked = Cell::new(0);
            prepared.run_until(&[&total, &term], &[], &|| {
                let has_waited = asked.replace(asked.get() + 1) > 0;
                if has_waited {
                    meeting.wait();
                    meeting.wait();
                }
                has_waited
            })
        });
        meeting.wait();
        fill(&total, 0, 5.0);
        meeting.wait();
        let error = program_error(waiting.join().unwrap());
        assert_eq!(error.cause, Cause::Cancelled);
    });
    assert_eq!(sum(&total), 5);
}
