//! What every command has in common.

use crate::support::{Run, heterovdiff};

#[test]
fn every_command_has_help() {
    let commands = "demo generate convert encode decode plan bench calibrate compare inspect \
                    doctor selftest";
    for command in commands.split(' ') {
        let help = heterovdiff([command, "--help"]).succeeds();
        assert!(help.contains(&format!("Usage: heterovdiff {command}")));
    }
}
