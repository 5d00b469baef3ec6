//! The same checks through the real FastRPC code, on the DSP library under QEMU.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use heterovdiff_device::program::{Cause, Size};

use super::npu::*;
use super::*;

pub const DSP: &str = "HETEROVDIFF_QEMU_DSP";
const ADDITIONS: usize = 200;

/// The folder of the stand-in, brought up to date.
static BUILT: LazyLock<String> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch these, so a test's own values would cause rebuilds.
    let is_own = |name: &str| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST");
    for (name, _) in env::vars().filter(|(name, _)| is_own(name)) {
        cargo.env_remove(name);
    }
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let [folder, _] = printed(cargo.current_dir(root).args(["xtask", "dsp", "--qemu"]));
    folder.trim_end().into()
});

/// Its output and its messages.
fn printed(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{out}{err}");
    assert!(!err.contains("crashed"), "{out}{err}");
    [out, err]
}

/// A process has one DSP, which the environment shapes. So the test starts again in a new process,
/// and only that gets a device. The first gets the DSP's messages.
pub fn on_dsp(
    variables: &[(&str, &str)],
    window_bytes: Option<usize>,
    check: impl FnOnce(&Device),
) -> Option<String> {
    const IS_CHILD: &str = "HETEROVDIFF_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        check(&open(Backend::Qemu, window_bytes));
        return None;
    }
    let (mut child, test) = (Command::new(env::current_exe().unwrap()), thread::current());
    child.args(["--exact", test.name().unwrap(), "--include-ignored"]);
    child.env(IS_CHILD, "").env("HETEROVDIFF_QEMU", &*BUILT);
    let [out, err] = printed(child.envs(variables.iter().copied()));
    assert!(out.contains("1 passed"));
    Some(err)
}

#[test]
fn round_trips_errors_and_imports() {
    on_dsp(&[], None, |device| {
        check_one_round_trip(device);
        check_errors(device);
        buffers::check_import(device);
    });
}

#[test]
fn the_window_keeps_to_its_budget() {
    on_dsp(&[], Some(4 * MIB), |device| {
        check_cycle(device);
        check_long_buffer(device, 16 * MIB);
    });
}

#[test]
fn the_window_makes_do_with_less_than_its_budget() {
    on_dsp(&[(DSP, "map=4")], None, |device| {
        check_cycle(device);
        let cause = program_error(copy_far_rows(device, 5 * MIB)).cause;
        assert!(matches!(cause, Cause::Short { .. }), "{cause}");
        assert_eq!(copy_far_rows(device, 3 * MIB).unwrap(), 10);
    });
}

#[test]
fn a_dsp_with_one_mapping_for_each_descriptor_gets_whole_buffers() {
    on_dsp(&[(DSP, "one-mapping")], Some(8 * MIB), |device| {
        check_long_buffer(device, 4 * MIB);
    });
}

#[test]
fn more_than_four_gibibytes_pass_through_one_call() {
    on_dsp(&[], None, |device| {
        // 11 of these fit in the window, and the sum takes one.
        let mappings = cycle(device, 20, 256 * MIB);
        assert!((10..=14).contains(&mappings), "{mappings}");
        check_long_buffer(device, 2000 * MIB);
    });
}

/// Adds 1 to each value of slot 0, `ADDITIONS` times.
fn counting(device: &Device) -> (Prepared, [Buffer; 2]) {
    let shape = Shape::rows(Size::variable(0, 1 << 16), WIDTH);
    let rows = Tensor::new(0, Element::F32, shape);
    let mut builder = Builder::new();
    (0..ADDITIONS).for_each(|_| builder.write(Op::Add(rows, vector(1)), rows));
    let total = filled(device, rows.bytes(&[]).end, 0.0);
    let prepared = device.prepare(builder.program().unwrap()).unwrap();
    (prepared, [total, filled(device, 4096, 1.0)])
}

#[test]
fn another_thread_cancels_a_long_run() {
    on_dsp(&[], None, |device| {
        let (mut prepared, buffers) = counting(device);
        let (is_cancelled, (asked, questions)) = (&AtomicBool::new(false), mpsc::channel());
        let outcome = thread::scope(|scope| {
            // The first question comes before the call, and the others during it.
            scope.spawn(move || {
                is_cancelled.store(questions.iter().nth(20).is_some(), Ordering::SeqCst)
            });
            prepared.run_until(&buffers.each_ref(), &[1024], &move || {
                let _ = asked.send(());
                is_cancelled.load(Ordering::SeqCst)
            })
        });
        let error = program_error(outcome);
        assert_eq!(error.cause, Cause::Cancelled);
        assert_eq!(sum(&buffers[0]), error.operation);
        prepared.run(&buffers.each_ref(), &[1]).unwrap();
        assert_eq!(sum(&buffers[0]), error.operation + ADDITIONS);
    });
}

#[test]
#[ignore = "has to outlast a time limit"]
fn a_run_that_makes_progress_outlasts_the_time_limit() {
    on_dsp(&[("HETEROVDIFF_NPU_TIMEOUT", "3")], None, |device| {
        let (mut prepared, buffers) = counting(device);
        let start = Instant::now();
        let is_enough = || start.elapsed() > Duration::from_secs(7);
        let outcome = prepared.run_until(&buffers.each_ref(), &[1024], &is_enough);
        assert_eq!(program_error(outcome).cause, Cause::Cancelled);
    });
}

#[test]
fn a_dsp_that_dies_or_panics_in_a_program_is_a_clear_error() {
    for (fault, words) in [("die", "process died"), ("panic-lead", "a planted fault")] {
        // The child repeats this loop, and has only its own fault.
        if env::var(DSP).is_ok_and(|own| own != fault) {
            continue;
        }
        on_dsp(&[(DSP, fault)], None, |device| {
            let message = copy_far_rows(device, 4096).unwrap_err().to_string();
            assert!(message.contains("running a program"), "{message}");
            assert!(message.contains(words), "{message}");
        });
    }
}
