//! Forked children, callbacks that call back, and a process with no standard error.

use std::process::Command;

use crate::{Prefix, devices::qemu_folder, run};

/// The model is an artifact, since opening one starts threads.
fn check_pipelines(part: &str) {
    let prefix = Prefix::with("so");
    let program = prefix.link("tests/it/forked_pipelines.c", &[], &[]);
    run(Command::new(program).arg(prefix.artifact()).arg(part));
}

fn on_devices(prefix: &Prefix) -> Command {
    Command::new(prefix.link("tests/it/forked_devices.c", &[], &[]))
}

#[test]
fn a_child_generates_on_new_pipelines_and_is_refused_used_ones() {
    check_pipelines("forks");
}

#[test]
fn a_callback_cannot_enter_its_own_pipeline() {
    check_pipelines("callbacks");
}

#[test]
fn a_child_is_refused_its_parents_devices_and_does_them_no_harm() {
    let prefix = Prefix::with("so");
    let mut program = on_devices(&prefix);
    program.env("HETEROVDIFF_QEMU", qemu_folder());
    run(program.args(["cpu", "model", "qemu", "gpu"]));
}

#[test]
fn a_closed_standard_error_does_not_become_a_buffer() {
    run(on_devices(&Prefix::with("so")).arg("closed"));
}
