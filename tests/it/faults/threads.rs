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
