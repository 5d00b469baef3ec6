//! Threads that cannot start.

use std::collections::BTreeSet;
use std::process::Command;

use super::no_thread::{Refuse, sweep};
use crate::support::*;

/// However few threads start, `command` writes the same bytes to `output`.
fn works_alike(command: impl Fn(&Folder) -> Command, output: &str) {
    let mut results = BTreeSet::new();
    sweep(Refuse::Beyond, command, |folder, succeeded| {
        assert!(succeeded);
        results.insert(read(&folder.join(output)));
    });
    assert_eq!(results.len(), 1);
}

/// `decode` of a latent that it writes in `folder`.
fn decode(folder: &Folder, engine: &str) -> Command {
    let latent = folder.join("latent.safetensors");
    write_tensor(&latent, "latent", &[1, 16, 1, 2, 2], &[0.5; 64]);
    let mut command = Golden::small().command("decode --latent latent.safetensors -o v.y4m");
    command.flag("--decode-on", engine).current_dir(folder);
    command
}

#[test]
fn work_on_the_cpu_needs_no_thread() {
    let golden = Golden::small();
    for (line, output) in [
        ("encode --prompt a --model", "e.safetensors"),
        ("convert", "m.hvd"),
    ] {
        let command = |folder: &Folder| {
            let mut command = heterovdiff(line);
            command.arg(golden.checkpoint());
            command.flag("-o", folder.join(output));
            command
        };
        works_alike(command, output);
    }
    works_alike(|folder| decode(folder, "cpu"), "v.y4m");
}

#[test]
fn the_instruction_model_without_a_thread_leaves_no_file() {
    let check = |folder: &Folder, succeeded| {
        assert_eq!(names(folder).len(), 1 + usize::from(succeeded));
    };
    sweep(Refuse::Nth, |folder| decode(folder, "npu"), check);
}

#[test]
fn opencl_is_not_started_without_room_for_its_threads() {
    sweep(Refuse::Beyond, |_| heterovdiff("doctor"), |_, _| {});
}

#[test]
fn on_a_terminal_the_progress_bar_does_without_its_thread() {
    const ON_A_TERMINAL: &str = "import pty, sys, os; \
        sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:], lambda terminal: \
        (said := os.read(terminal, 4096), os.write(2, said))[0])))";
    let command = |folder: &Folder| {
        let mut command = Golden::small().generate_speck(folder, 1);
        command.flags("--schedule fp32 -o v.y4m");
        command.env("TERM", "xterm");
        limited(
            &format!("set -- /usr/bin/python3 -c '{ON_A_TERMINAL}' \"$@\""),
            &command,
        )
    };
    sweep(Refuse::Nth, command, |folder, succeeded| {
        assert_eq!(folder.join("v.y4m").exists(), succeeded);
    });
}
