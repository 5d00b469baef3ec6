//! Giving up VTCM, HMX and the clocks, on the DSP under QEMU.
//!
//! The guest dies if they are used while not held, or without the votes that its chip takes. It
//! spoils VTCM each time that it is taken, and moves it for each new context.

use heterovdiff_device::NpuBackend;
use heterovdiff_device::npu::Npu;
use heterovdiff_device::program::{Gemm, Matrix, Precision};

use super::qemu::{DSP, on_dsp};
use super::*;

const IDLE: &str = "HETEROVDIFF_NPU_IDLE";
const NEVER: &str = "1e9";
/// The program's kernels, of which each multiplies by a matrix.
const KERNELS: usize = 3;

/// Gives a closure that runs a program, and holds it to the instruction model's bits.
fn products(device: &Device) -> impl FnMut() -> Result<()> {
    let mut builder = Builder::new();
    let (matrix, row) = (Matrix::new(1, WIDTH, WIDTH), 4 * WIDTH);
    for index in 0..KERNELS {
        let product = Gemm::new(vector(0).at(index * row), matrix);
        builder.write(product, vector(0).at((index + 1) * row));
    }
    let runner = |device: &Device| {
        let mut prepared = device.prepare(builder.program().unwrap()).unwrap();
        let buffers = [(); 2].map(|()| device.allocate(4096).unwrap());
        let weights = Vec::from_iter((0..WIDTH * WIDTH).map(|at| (at as f32).sin()));
        let quantised = matrix.quantise(&mut buffers[1].write().unwrap(), &weights);
        quantised.unwrap();
        move || -> Result<Vec<u8>> {
            buffers[0].write()?.fill(0);
            fill(&buffers[0], 0, 0.7);
            prepared.run(&buffers.each_ref(), &[])?;
            Ok(buffers[0].read()?.to_vec())
        }
    };
    let expected = runner(&open(Backend::Model, None))().unwrap();
    assert!(expected[KERNELS * row..].iter().any(|&byte| byte != 0));
    let mut run = runner(device);
    move || run().map(|found| assert!(found == expected))
}

fn run_twice(device: &Device) {
    let mut run = products(device);
    (0..2).for_each(|_| run().unwrap());
}

fn release_between_runs(device: &Device) {
    let mut run = products(device);
    for _ in 0..2 {
        (0..2).for_each(|_| device.release_hardware().unwrap());
        (0..2).for_each(|_| run().unwrap());
    }
}

/// Gives `verify` how often HMX was powered, and how many turns the rival had.
fn tally(dsp: &str, idle: &str, check: impl FnOnce(&Device), verify: impl FnOnce(usize, usize)) {
    let dsp = format!("tally,vtcm=5,{dsp}");
    // A rival that is never served fails the test, and does not hang it.
    let limit = ("HETEROVDIFF_NPU_TIMEOUT", "300");
    if let Some(log) = on_dsp(&[(DSP, &dsp), (IDLE, idle), limit], None, check) {
        let (_, line) = log.split_once("power-ups: ").expect(&log);
        let mut numbers = line.split([' ', ',', '.']).flat_map(str::parse);
        verify(numbers.next().unwrap(), numbers.next().unwrap());
    }
}

#[test]
fn the_hardware_is_kept_between_runs_until_it_is_released() {
    tally("", NEVER, release_between_runs, |ups, _| assert_eq!(ups, 3));
}

#[test]
fn an_idle_session_releases_the_hardware() {
    // More than the requests of a start, which also power it up.
    const RUNS: usize = 8;
    let check = |device: &Device| {
        let mut run = products(device);
        (0..RUNS).for_each(|_| run().unwrap());
    };
    tally("", "0", check, |ups, _| assert!(ups > RUNS, "{ups}"));
}

#[test]
fn a_rival_has_its_turn_between_kernels() {
    tally("late-rival,stay=9", NEVER, run_twice, |ups, turns| {
        assert!(ups == 1 && turns > 2 * KERNELS, "{ups} {turns}");
    });
}

#[test]
fn a_rival_has_its_turn_while_no_request_runs() {
    tally("idle-rival,stay=6", NEVER, run_twice, |ups, turns| {
        assert_eq!((ups, turns), (1, 2));
    });
}

#[test]
fn without_cache_mode_a_rival_has_its_turn_between_requests() {
    let dsp = "late-rival,stay=6,lacks=_cache_mode,lacks=_cached";
    tally(dsp, NEVER, run_twice, |_, turns| assert_eq!(turns, 2));
}

#[test]
fn a_rival_that_stays_fails_one_run_with_a_clear_error() {
    let check = |device: &Device| {
        let mut run = products(device);
        let error = run().unwrap_err();
        assert!(matches!(error, Error::Busy { .. }), "{error}");
        let message = error.to_string();
        assert!(message.contains("another process may hold"), "{message}");
        run().unwrap();
    };
    tally("late-rival,stay=14", NEVER, check, |_, _| ());
}

#[test]
fn less_vtcm_after_a_release_gives_the_same_bits() {
    let dsp = "vtcm=8,late-busy-vtcm";
    tally(dsp, NEVER, release_between_runs, |_, _| ());
}

#[test]
fn the_next_request_takes_all_of_vtcm_once_it_is_free() {
    let check = |device: &Device| {
        let mut run = products(device);
        device.release_hardware().unwrap();
        run().unwrap();
        // Half of VTCM is taken only during programs.
        Npu::open(Backend::Qemu, Precision::default())
            .unwrap()
            .probe(0, 1)
            .unwrap();
    };
    for (dsp, last) in [("late-busy-vtcm", 8), ("busy-vtcm", 4)] {
        // The child repeats this loop, and has only its own DSP.
        let dsp = format!("tally,{dsp}");
        if std::env::var(DSP).is_ok_and(|own| own != dsp) {
            continue;
        }
        if let Some(log) = on_dsp(&[(DSP, &dsp), (IDLE, NEVER)], None, check) {
            assert!(log.contains(&format!("last VTCM: {last} MiB")), "{log}");
        }
    }
}

#[test]
fn a_device_releases_the_session_that_a_pipeline_opened() {
    let check = |device: &Device| {
        // As a pipeline opens it.
        let npu = Npu::open_or_emulate(NpuBackend::Qemu, Precision::default()).unwrap();
        npu.probe(0, 1).unwrap();
        device.release_hardware().unwrap();
        npu.probe(0, 1).unwrap();
    };
    tally("", NEVER, check, |ups, _| assert_eq!(ups, 2));
}

#[test]
fn a_v73_that_lacks_every_optional_function_works_and_alarms_nobody() {
    let lacking = "futex hvx_get_units sysenv sysmon destroy_client _cache_mode callback update";
    let lacking = Vec::from_iter(lacking.split(' ').map(|part| format!("lacks={part}")));
    let check = |device: &Device| {
        let described = "Hexagon under QEMU, 4 threads, 5 MiB of VTCM, int16";
        assert_eq!(device.describe(), described);
        release_between_runs(device);
    };
    let dsp = format!("chip=73,odd-codes,{}", lacking.join(","));
    tally(&dsp, NEVER, check, |ups, _| assert_eq!(ups, 3));
}

#[test]
fn a_later_chip_s_refusal_of_the_hmx_clock_is_reported_by_v73_s_build() {
    let check = |device: &Device| assert!(device.describe().contains("votes 0x500c refused"));
    tally("chip=75,no-clock-votes", NEVER, check, |_, _| ());
}

#[test]
fn other_engines_have_nothing_to_release() {
    for backend in [Backend::Cpu, Backend::Model] {
        open(backend, None).release_hardware().unwrap();
    }
}
