//! A GPU that stops answering, in its own process or in the driver. The cases of a test run at
//! once, since they mostly sleep.

use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{fs, thread, time::Duration};

use heterovdiff::host::gpu::{Gpu, GpuExecutor, Options};
use heterovdiff::host::remote;
use rustix::process::Signal;
use serde_json::Value;

use crate::phone::{build_adreno, on_adreno};
use crate::stream::equal_lone_videos;
use crate::support::*;

const TIMEOUT: &str = "HETEROVDIFF_GPU_TIMEOUT";
/// More than an owner waits for a silent process.
const LONG: Duration = Duration::from_secs(12);
/// More than a stream makes before a test has stepped in.
const VIDEOS: usize = 60;

fn at_once(cases: &[fn(&Folder)]) {
    thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| case(&Folder::new()));
        }
    });
}

#[track_caller]
fn until(what: &str, mut has_happened: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if has_happened() {
            return;
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("two minutes without {what}");
}

fn mentions(folder: &Folder, file: &str, words: &str) -> bool {
    fs::read_to_string(folder.join(file)).is_ok_and(|text| text.contains(words))
}

/// Starts `command`, with its notices in the file `said`.
fn start(command: &Command) -> Running {
    Running::start(&mut limited("exec 2>said", command))
}

/// Waits for the exit `code`. Returns the notices.
#[track_caller]
fn ends_with(code: i32, folder: &Folder, mut running: Running) -> String {
    until("an end", || !running.is_running());
    let said = fs::read_to_string(folder.join("said")).unwrap();
    assert_eq!(running.wait().0, Some(code), "{said}");
    said
}

fn generate(folder: &Folder, videos: usize) -> Command {
    let mut command = Golden::small().generate_speck(folder, videos);
    command.flags("--cut 5 -o v.safetensors --report r.json --decode-on cpu");
    command
}

fn report(folder: &Folder) -> Value {
    json(&folder.join("r.json"))
}

/// An owner that has made its first video, and its GPU's process.
fn under_way(folder: &Folder, owner: &mut Command) -> [Running; 2] {
    let mut owner = start(owner.flags("--gpu-socket s"));
    let gpu = Running::start(heterovdiff("gpu-process --socket s").current_dir(folder));
    owner.next_line();
    [owner, gpu]
}

/// An owner of one video, and the end of its socket that a GPU's process would have.
fn with_socket(folder: &Folder) -> (Running, UnixStream) {
    let owner = start(generate(folder, 1).flags("--gpu-socket s"));
    let socket = remote::connect(&folder.join("s"), Duration::from_secs(120));
    (owner, socket.unwrap())
}

fn freeze_driver(folder: &Folder) {
    folder.write("frozen", "");
}

#[test]
fn the_npu_takes_over_from_a_frozen_gpu() {
    let process = |folder: &Folder| {
        let [owner, gpu] = under_way(folder, &mut generate(folder, VIDEOS));
        gpu.signal(Signal::STOP);
        until("a warning", || mentions(folder, "said", "no sign of life"));
        // It wakes while the NPU makes its video again.
        gpu.signal(Signal::CONT);
        ends_with(0, folder, owner);
        let report = report(folder);
        let video = report["failures"][0]["number"].number() as usize - 1;
        assert_eq!(report["videos"][video]["cut"], 0);
        equal_lone_videos(folder, &report["videos"].items()[video..=video]);
        assert_eq!(gpu.wait().0, Some(0));
    };
    let hand_shake = |folder: &Folder| {
        let (owner, _silent) = with_socket(folder);
        let said = ends_with(0, folder, owner);
        assert_mentions(&said, &["no sign of life", "on the NPU alone"]);
        assert_eq!(report(folder)["videos"][0]["cut"], 0);
    };
    let driver = |folder: &Folder| {
        build_adreno(folder);
        let mut command = generate(folder, VIDEOS);
        let mut owner = start(on_adreno(&mut command, folder).env(TIMEOUT, "15"));
        owner.next_line();
        freeze_driver(folder);
        until("a warning", || mentions(folder, "said", "frozen"));
        fs::remove_file(folder.join("frozen")).unwrap();
        assert_mentions(&ends_with(0, folder, owner), &["the NPU takes over"]);
        let report = report(folder);
        let video = report["failures"][0]["number"].number() as usize - 1;
        equal_lone_videos(folder, &report["videos"].items()[video..=video]);
    };
    let starting_driver = |folder: &Folder| {
        build_adreno(folder);
        freeze_driver(folder);
        let mut command = generate(folder, 1);
        let owner = start(on_adreno(&mut command, folder).env(TIMEOUT, "1"));
        let said = ends_with(0, folder, owner);
        assert_mentions(&said, &["frozen", TIMEOUT, "on the NPU alone"]);
    };
    at_once(&[process, hand_shake, driver, starting_driver]);
}

#[test]
fn a_gpu_that_freezes_at_start_up_is_waited_for_once() {
    let held_kernels = |decoder, code| {
        let folder = Folder::new();
        build_adreno(&folder);
        freeze_driver(&folder);
        let mut command = Golden::small().generate_speck(&folder, 1);
        command.flags("-o v.y4m --decode-on").arg(decoder);
        let owner = start(on_adreno(&mut command, &folder).env(TIMEOUT, "1"));
        assert_mentions(&ends_with(code, &folder, owner), &["frozen"]);
        let log = fs::read_to_string(folder.join("log")).unwrap();
        log.matches("frozen").count()
    };
    assert_eq!(held_kernels("gpu", 1), held_kernels("cpu", 0));
}

#[test]
fn one_signal_ends_the_wait_for_a_frozen_gpu() {
    let process = |folder: &Folder| {
        let [owner, gpu] = under_way(folder, generate(folder, VIDEOS).env(TIMEOUT, "1000"));
        gpu.signal(Signal::STOP);
        // The owner comes to wait for it.
        thread::sleep(Duration::from_secs(2));
        owner.signal(Signal::INT);
        assert_mentions(&ends_with(130, folder, owner), &["interrupted"]);
    };
    let driver = |folder: &Folder| {
        build_adreno(folder);
        freeze_driver(folder);
        let golden = Golden::small();
        let mut command = golden.command("decode --tensor step5.latent --decode-on gpu -o v.y4m");
        command.flag("--latent", golden.expected_file());
        command.current_dir(folder).env(TIMEOUT, "1000");
        let decode = start(on_adreno(&mut command, folder));
        until("a kernel", || mentions(folder, "log", "frozen"));
        decode.signal(Signal::TERM);
        ends_with(130, folder, decode);
    };
    at_once(&[process, driver]);
}

#[test]
fn a_slow_or_suspended_gpu_process_is_not_given_up_on() {
    fn has_kept_the_gpu(folder: &Folder, owner: Running) {
        let said = ends_with(0, folder, owner);
        let report = report(folder);
        let mut videos = report["videos"].items().iter();
        assert!(videos.all(|video| video["cut"] == 5), "{said}");
    }
    let slow = |folder: &Folder| {
        let (owner, socket) = with_socket(folder);
        let mut options = Options::default();
        options.cache = Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/gpu").into());
        let served = remote::serve(&socket, |weights| {
            thread::sleep(LONG);
            Ok(GpuExecutor::new(&Gpu::open(&options)?, weights.clone()))
        });
        served.unwrap();
        has_kept_the_gpu(folder, owner);
    };
    let suspended = |folder: &Folder| {
        let [owner, gpu] = under_way(folder, &mut generate(folder, VIDEOS));
        // The owner is waiting when it stops, and is the first to go on.
        let moment = Duration::from_millis(300);
        for (process, signal, pause) in [
            (&gpu, Signal::STOP, moment),
            (&owner, Signal::STOP, LONG),
            (&owner, Signal::CONT, moment),
            (&gpu, Signal::CONT, Duration::ZERO),
        ] {
            process.signal(signal);
            thread::sleep(pause);
        }
        has_kept_the_gpu(folder, owner);
    };
    at_once(&[slow, suspended]);
}
