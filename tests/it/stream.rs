//! `generate` with many prompts.

use std::{fs, path::Path, process::Command};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Golden, Run, Running, json, names, read, speck_prompt};

/// Holds each of the report's videos to the same prompt made alone at the reported cut.
pub fn equal_lone_videos(folder: &Path, videos: &[Value]) {
    let alone = tempfile::tempdir().unwrap();
    for video in videos {
        let mut command = Golden::small().generate_speck(alone.path(), 0);
        command.args([
            "-o",
            "alone.safetensors",
            "--prompt",
            video["prompt"].as_str().unwrap(),
        ]);
        for key in ["cut", "seed"] {
            command.arg(format!("--{key}={}", video[key]));
        }
        command.succeeds();
        let streamed = read(&folder.join(video["output"].as_str().unwrap()));
        assert!(
            streamed == read(&alone.path().join("alone.safetensors")),
            "{video}"
        );
    }
}

#[test]
fn each_streamed_video_equals_the_same_video_made_alone() {
    for flags in ["--cut auto", "--cut 3 --seed-step 7", "--schedule dp"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Golden::small().generate_speck(folder.path(), 3);
        let report = command
            .args(flags.split(' '))
            .args(["-o", "v.safetensors", "--json"])
            .prints_json();
        let videos = report["videos"].as_array().unwrap();
        assert_eq!(videos.len(), 3);
        assert_eq!(report["rates"].is_object(), flags == "--cut auto");
        equal_lone_videos(folder.path(), &videos[1..]);
    }
}

#[test]
fn the_report_and_the_trace_account_for_the_time() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Golden::small().generate_speck(folder.path(), 3);
    command.args(
        "--cut 3 -o frames/ --report r.json --trace t.json --save-latent z.safetensors".split(' '),
    );
    let taehv = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/golden/taehv/taehv.safetensors"
    );
    command.args(["--preview", taehv, "--fps", "8"]).succeeds();
    let mut probe = Command::new("ffprobe");
    probe.args("-v error -of csv=p=0 -show_entries stream=avg_frame_rate".split(' '));
    probe.arg(folder.path().join("frames/0001.preview.mp4"));
    assert_eq!(probe.succeeds().trim(), "8/1");
    let made = names(&folder.path().join("frames"));
    assert_eq!(
        (made.len(), &*made[4], &*made[5]),
        (6, "0003", "0003.preview.mp4")
    );
    assert!(folder.path().join("z-0003.safetensors").is_file());

    let (report, trace) = (
        json(&folder.path().join("r.json")),
        json(&folder.path().join("t.json")),
    );
    let slices = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X");
    assert_eq!(slices.clone().count(), 9);
    for (track, engine) in (1..).zip(report["engines"].as_array().unwrap()) {
        let [busy, idle] = ["busy", "idle"].map(|key| engine[key].as_f64().unwrap());
        let own = slices.clone().filter(|slice| slice["tid"] == track);
        let traced: f64 = own.map(|slice| slice["dur"].as_f64().unwrap() / 1e6).sum();
        assert!(busy > 0.0 && (busy - traced).abs() < 1e-4, "{engine}");
        assert!((busy + idle - report["seconds"].as_f64().unwrap()).abs() < 1e-6);
    }
}

#[test]
fn ctrl_c_keeps_the_finished_videos_and_resume_skips_them() {
    // More than the text encoder takes at once.
    const COUNT: usize = 70;
    let folder = tempfile::tempdir().unwrap();
    let generate = || {
        let mut command = Golden::small().generate_speck(folder.path(), COUNT);
        command.args("--cut 3 -o out/v.safetensors --report r.json --resume".split(' '));
        command
    };
    let mut running = Running::start(&mut generate());
    running.next_line();
    running.signal(Signal::INT);
    let (code, stderr) = running.wait();
    assert!(
        code == Some(130) && stderr.contains("--resume"),
        "{code:?} {stderr}"
    );
    let first = folder.path().join("out/v-0001.safetensors");
    let written = || fs::metadata(&first).unwrap().modified().unwrap();
    let before = written();

    let report = generate().arg("--json").prints_json();
    let videos = report["videos"].as_array().unwrap();
    assert_eq!((videos.len(), written()), (COUNT, before));
    assert_eq!(
        (&videos[0]["skipped"], &videos[COUNT - 1]["skipped"]),
        (&true.into(), &false.into())
    );
    assert_eq!(videos[COUNT - 1]["prompt"], speck_prompt(COUNT - 1));
    equal_lone_videos(
        folder.path(),
        &[videos[0].clone(), videos[COUNT - 1].clone()],
    );
    assert_eq!(generate().succeeds(), "", "nothing is left to make");
}
