//! Programs and devices, from C.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::{Prefix, run, valgrind};

const EXAMPLE: &str = "examples/attention.c";

/// The folder of the DSP that QEMU runs, brought up to date.
pub fn qemu_folder() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts watch these, so a test's own values would cause rebuilds.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST") {
            cargo.env_remove(name);
        }
    }
    let said = run(cargo.current_dir("..").args(["xtask", "dsp", "--qemu"]));
    String::from_utf8(said).unwrap().trim_end().into()
}

/// The example holds its result to the bound, and names the device.
#[track_caller]
fn example_says(command: &mut Command, device: &str) {
    let said = String::from_utf8(run(command)).unwrap();
    assert!(
        said.contains(device) && said.contains("error 0.00"),
        "{said}"
    );
}

/// Runs `programs.c` with these arguments: a device, and parts.
#[track_caller]
fn check(start: impl FnOnce(PathBuf) -> Command, arguments: &str) {
    let prefix = Prefix::with("so");
    let libraries = ["-lm", "-pthread", "-l:libOpenCL.so.1"];
    let program = prefix.link("tests/it/programs.c", &[], &libraries);
    run(start(program).args(arguments.split(' ')));
}

#[test]
fn the_example_and_programs_run_through_fastrpc_under_qemu() {
    let (prefix, folder) = (Prefix::with("so"), qemu_folder());
    let on_qemu = |program| {
        let mut command = Command::new(program);
        command.env("HETEROVDIFF_QEMU", &folder);
        command
    };
    let example = prefix.link(EXAMPLE, &[], &["-lm"]);
    example_says(on_qemu(example).arg("qemu"), "under QEMU");
    check(on_qemu, "qemu layer memfd refusals");
    let dying = |program| {
        let mut command = on_qemu(program);
        command.env("HETEROVDIFF_QEMU_DSP", "die");
        command
    };
    check(dying, "qemu dying");
}

#[test]
fn the_example_is_clean_under_valgrind_on_the_instruction_model() {
    let prefix = Prefix::with("so");
    let example = prefix.link(EXAMPLE, &[], &["-lm"]);
    example_says(valgrind(example).arg("model"), "instruction model");
}

#[test]
fn misuse_is_clean_under_valgrind() {
    check(valgrind, "model misuse memfd");
}

#[test]
fn programs_run_on_the_instruction_model() {
    check(
        Command::new,
        "model layer refusals cancel self_test precision",
    );
}

#[test]
fn programs_run_on_the_cpu() {
    check(
        Command::new,
        "cpu layer memfd refusals misuse cancel precision",
    );
}

#[test]
fn programs_run_on_the_gpu_and_on_the_callers_queue() {
    check(Command::new, "gpu layer memfd refusals cl_mem");
}
