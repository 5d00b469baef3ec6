//! Runs a command again and again, with one thread after another failing to start.

use std::process::Command;

use crate::support::*;

/// Which threads fail in round n.
#[derive(Clone, Copy, Debug)]
pub enum Refuse {
    /// The nth of the command's own, and no other.
    Nth,
    /// Any, a driver's too, that would make more than n, as under `ulimit -u`.
    Beyond,
}

/// Runs `command` in a new folder each round, until no thread fails. Each run must succeed, or give
/// an error that speaks of a thread. `check` gets the folder, and whether it succeeded.
#[track_caller]
pub fn sweep(
    refuse: Refuse,
    command: impl Fn(&Folder) -> Command,
    mut check: impl FnMut(&Folder, bool),
) {
    let tools = Folder::new();
    let library = tools.join("no_thread.so");
    let mut cc = Command::new("cc");
    cc.flags("-shared -fPIC -Wall -Werror").flag("-o", &library);
    cc.arg(in_repository("tests/it/faults/no_thread.c"));
    cc.succeeds();
    let variable = match refuse {
        Refuse::Nth => "NO_THREAD_NTH",
        Refuse::Beyond => "NO_THREAD_MOST",
    };
    // Only the command gets the library. The limit on time ends a hang.
    let line = format!(
        "set -- timeout -s KILL 60 env LD_PRELOAD='{}' \"$@\"",
        library.display()
    );
    for round in 0.. {
        let (folder, mark) = (Folder::new(), tools.join(round.to_string()));
        let mut run = limited(&line, &command(&folder));
        run.env(variable, round.to_string());
        run.env("NO_THREAD_MARK", &mark);
        // So that a large machine takes no more rounds.
        run.envs([("RAYON_NUM_THREADS", "2"), ("POCL_MAX_PTHREAD_COUNT", "2")]);
        let output = run.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let is_sound = match output.status.code() {
            Some(0) => true,
            Some(1) => mark.exists() && said.contains("thread"),
            _ => false,
        };
        assert!(
            is_sound && !said.contains("panicked"),
            "{refuse:?} {round}: {}\n{said}",
            output.status
        );
        check(&folder, output.status.success());
        if !mark.exists() {
            assert!(round > 0, "it starts no thread");
            return;
        }
    }
}
