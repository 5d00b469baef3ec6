//! A standard output or error that is full, or whose reader has gone.

use std::fs::File;
use std::process::Stdio;

use crate::support::*;

fn full() -> Stdio {
    File::create("/dev/full").unwrap().into()
}

fn without_reader() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn a_lost_standard_error_fails_the_command_after_its_videos_are_made() {
    for (stderr, code) in [(full(), 1), (without_reader(), 141)] {
        let folder = Folder::new();
        let mut command = Golden::small().generate_speck(&folder, 2);
        command.flags("--schedule fp32 -o out/v.y4m").stderr(stderr);
        command.exits_with(&[code]);
        assert_eq!(names(&folder.join("out")), ["v-0001.y4m", "v-0002.y4m"]);
    }
}

#[test]
fn a_lost_standard_output_does_not_hide_an_error() {
    let folder = Folder::new();
    let mut command = Golden::small().generate_speck(&folder, 1);
    command.flags("--schedule fp32 --json -o v.y4m");
    limited("trap '' XFSZ; ulimit -f 1", &command)
        .stdout(without_reader())
        .refuses(&["too large"]);
}

#[test]
fn the_gpu_process_serves_with_a_full_standard_error() {
    let folder = Folder::new();
    let socket = folder.join("gpu.socket");
    let mut gpu = heterovdiff("gpu-process --socket");
    // It finds no socket, and says that it waits.
    let mut gpu = gpu.arg(&socket).stderr(full()).spawn().unwrap();
    let mut owner = Golden::small().generate_speck(&folder, 1);
    owner.flags("--cut 5 --json -o v.y4m");
    owner.flag("--gpu-socket", &socket);
    let report = limited("set -- timeout -s KILL 60 \"$@\"", &owner).prints_json();
    assert_eq!(report["videos"][0]["cut"], 5);
    gpu.wait().unwrap();
}
