//! What a run leaves when a signal ends it.

use std::{path::Path, process::Command};

use rustix::process::Signal;

use super::disk::*;
use crate::support::*;

fn encode(folder: &Path, output: &str) -> Command {
    let mut command = Golden::small().command("encode --prompt a");
    command.flag("-o", output).current_dir(folder);
    command
}

fn convert(folder: &Path) -> Command {
    let mut command = heterovdiff("convert -o m.hvd");
    command
        .arg(Golden::small().checkpoint())
        .current_dir(folder);
    command
}

#[test]
fn no_partial_file_outlives_a_signal_that_can_be_caught() {
    let (disk, folder) = (Disk::new(), Folder::new());
    five_frames(&folder, "--prompt old -o old/").succeeds();
    let before = tree(&folder);
    let generate = |output| five_frames(&folder, &format!("--prompt a -o {output}"));
    let alone = [
        Signal::INT,
        Signal::TERM,
        Signal::HUP,
        Signal::QUIT,
        Signal::XCPU,
        Signal::USR1,
        Signal::ABORT,
        Signal::POWER,
    ];
    let encodes = alone.map(|signal| (encode(&folder, "e"), 1, vec![signal]));
    // The first of two only asks it to stop.
    let twice = || vec![Signal::INT, Signal::TERM];
    let mut bench = Golden::small().command("bench generate");
    bench.env("TMPDIR", &*folder);
    let others = [
        (bench, 1, twice()),
        (convert(&folder), 1, twice()),
        (generate("v.mp4"), 2, twice()),
        (generate("v.mp4 --save-latent z"), 1, twice()),
        (generate("new/"), 5, twice()),
        (generate("old/"), 5, vec![Signal::QUIT]),
    ];
    for (mut command, nth, signals) in encodes.into_iter().chain(others) {
        let Held { running, .. } = disk.hold(disk.plain(&mut command), nth);
        assert_ne!(tree(&folder), before, "{command:?} has no partial file");
        signals.iter().for_each(|&signal| running.signal(signal));
        let (code, said) = running.wait();
        assert!(code.is_none_or(|code| code > 128), "{code:?} {said}");
        assert_eq!(tree(&folder), before, "{command:?} after {signals:?}");
    }
}

#[test]
fn a_killed_run_leaves_nothing_where_a_file_needs_no_name() {
    let (disk, folder) = (Disk::new(), Folder::new());
    let generate = five_frames(&folder, "--prompt a -o v.mp4 --save-latent z");
    for mut command in [encode(&folder, "e"), generate] {
        drop(disk.hold(&mut command, 1));
        assert_eq!(names(&folder), [""; 0]);
    }
}

#[test]
fn a_later_run_clears_what_a_killed_one_left_but_not_a_live_ones() {
    let (disk, folder) = (Disk::new(), Folder::new());
    let generate = |output| five_frames(&folder, &format!("--prompt a -o {output}"));
    generate("old/").succeeds();
    let live = [(encode(&folder, "live"), 1), (generate("alive/"), 3)];
    let killed = [
        (encode(&folder, "dead"), 1),
        (generate("new/"), 3),
        (generate("old/"), 3),
    ];
    let hold = |(mut command, nth)| disk.hold(disk.plain(&mut command), nth);
    let live = live.map(hold);
    drop(killed.map(hold));
    disk.plain(&mut generate("old/")).succeeds();
    live.into_iter().for_each(Held::succeeds);
    assert_eq!(names(&folder), ["alive", "live", "old"]);
    assert_eq!(names(&folder.join("old")).len(), 5);
    assert_eq!(tree(&folder.join("old")), tree(&folder.join("alive")));
}

#[test]
fn a_limit_on_file_size_is_an_error() {
    let folder = Folder::new();
    let mut generate = Golden::small().command("generate --frames 5 --width 32 --height 32");
    generate
        .flags("--sigmas 1 --schedule fp32 --prompt a -o v.safetensors")
        .current_dir(&folder);
    limited("ulimit -f 100", &convert(&folder)).refuses(&["m.hvd", "too large"]);
    limited("ulimit -f 100", &generate).refuses(&["v.safetensors", "too large", "kept"]);
    assert_eq!(names(&folder), ["v.latent.safetensors"]);
}

#[test]
fn the_latent_survives_a_kill_during_the_decode() {
    let (disk, folder, golden) = (Disk::new(), Folder::new(), Golden::small());
    let generate = || {
        let mut command = golden.command("generate -q --frames 1 --width 128 --height 128");
        command.flags("--sigmas 1 --schedule fp32 --prompt a -o v.mp4");
        command.current_dir(&folder);
        command
    };
    // The first is the latent's, and the second the video's.
    drop(disk.hold(&mut generate(), 2));
    assert_eq!(names(&folder), ["v.mp4.undecoded.safetensors"]);
    generate().warns(&["was killed", "v.latent.safetensors"]);
    assert_eq!(names(&folder), ["v.latent.safetensors", "v.mp4"]);

    let mut decode = golden.command("decode --latent v.latent.safetensors -o kept.mp4");
    decode.current_dir(&folder).succeeds();
    assert!(read(&folder.join("kept.mp4")) == read(&folder.join("v.mp4")));

    // It has room for one latent of 16 KiB, and no more.
    let small = "mount -t tmpfs -o size=24k none .; cd \"$PWD\"; \"$@\" || ls";
    let line = format!("set -- unshare -Urm sh -ec '{small}' sh \"$@\"");
    let mut unshare = limited(&line, &generate());
    assert_eq!(
        unshare.warns(&["No space", "kept in"]),
        "v.latent.safetensors\n"
    );
}
