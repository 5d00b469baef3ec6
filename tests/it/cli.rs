//! What every command has in common.

use crate::support::{Run, heterovdiff};

#[test]
fn a_reader_that_has_gone_causes_no_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = heterovdiff(["plan"]).stdout(writer).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn every_command_has_help() {
    let commands = "demo generate convert encode decode plan bench calibrate compare inspect \
                    doctor selftest";
    for command in commands.split(' ') {
        let help = heterovdiff([command, "--help"]).succeeds();
        assert!(help.contains(&format!("Usage: heterovdiff {command}")));
    }
}
