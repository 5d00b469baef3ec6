//! What every command has in common.

use crate::support::*;

#[test]
fn a_reader_that_has_gone_causes_no_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = heterovdiff("plan").stdout(writer).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(output.status.code(), Some(141));
}

#[test]
fn a_full_standard_output_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();
    heterovdiff("plan").stdout(full).refuses(&["stdout"]);
}

#[test]
fn every_command_has_help() {
    let commands = "demo generate convert encode decode plan bench calibrate compare inspect \
                    doctor selftest";
    for command in commands.split(' ') {
        let usage = format!("Usage: heterovdiff {command}");
        heterovdiff(command).arg("--help").prints(&[&usage]);
    }
}
