//! `generate` with many prompts.

use std::{fs, path::Path};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

/// Holds each of the report's videos to the same prompt made alone at the reported cut.
pub fn equal_lone_videos(folder: &Path, videos: &[Value]) {
    let alone = Folder::new();
    for video in videos {
        let mut command = Golden::small().generate_speck(&alone, 0);
        command.flag("--prompt", video["prompt"].text());
        for key in ["cut", "seed"] {
            command.arg(format!("--{key}={}", video[key]));
        }
        command.flags("-o alone.safetensors").succeeds();
        let alone = read(&alone.join("alone.safetensors"));
        assert!(
            read(&folder.join(video["output"].text())) == alone,
            "{video}"
        );
    }
}

#[test]
fn each_streamed_video_equals_the_same_video_made_alone() {
    for flags in ["--cut auto", "--cut 3 --seed-step 7", "--schedule dp"] {
        let folder = Folder::new();
        let mut command = Golden::small().generate_speck(&folder, 3);
        let report = command
            .flags(flags)
            .flags("-o v.safetensors --json")
            .prints_json();
        let videos = report["videos"].items();
        assert_eq!(videos.len(), 3);
        assert_eq!(report["rates"].is_object(), flags == "--cut auto");
        equal_lone_videos(&folder, &videos[1..]);
    }
}

#[test]
fn the_report_and_the_trace_account_for_the_time() {
    let folder = Folder::new();
    let mut command = Golden::small().generate_speck(&folder, 3);
    command.flags("--cut 3 -o frames/ --report r.json --trace t.json --save-latent z.safetensors");
    command
        .flag("--preview", taehv())
        .flags("--fps 8")
        .succeeds();
    let preview = folder.join("frames/0001.preview.mp4");
    assert_eq!(probe(&preview, "avg_frame_rate"), "8/1");
    let made = names(&folder.join("frames"));
    assert_eq!(
        (made.len(), &*made[4], &*made[5]),
        (6, "0003", "0003.preview.mp4")
    );
    assert!(folder.join("z-0003.safetensors").is_file());

    let (report, trace) = (json(&folder.join("r.json")), json(&folder.join("t.json")));
    let slices = trace["traceEvents"]
        .items()
        .iter()
        .filter(|event| event["ph"] == "X");
    assert_eq!(slices.clone().count(), 9);
    let [made, retried] = ["made", "retried"].map(|key| report["score_blocks"][key].number());
    assert!(retried < made, "{retried} of {made}");
    for (track, engine) in (1..).zip(report["engines"].items()) {
        let [busy, idle] = ["busy", "idle"].map(|key| engine[key].number());
        let own = slices.clone().filter(|slice| slice["tid"] == track);
        let traced: f64 = own.map(|slice| slice["dur"].number() / 1e6).sum();
        assert!(busy > 0.0 && (busy - traced).abs() < 1e-4, "{engine}");
        assert!((busy + idle - report["seconds"].number()).abs() < 1e-6);
    }
}

#[test]
fn ctrl_c_keeps_the_finished_videos_and_resume_skips_them() {
    // More than the text encoder takes at once.
    const COUNT: usize = 70;
    let folder = Folder::new();
    let generate = || {
        let mut command = Golden::small().generate_speck(&folder, COUNT);
        command.flags("--cut 3 -o out/v.safetensors --report r.json --resume");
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
    let first = folder.join("out/v-0001.safetensors");
    let written = || fs::metadata(&first).unwrap().modified().unwrap();
    let before = written();

    let report = generate().arg("--json").prints_json();
    let videos = report["videos"].items();
    assert_eq!((videos.len(), written()), (COUNT, before));
    assert_eq!(videos[0]["skipped"], true);
    assert_eq!(videos[COUNT - 1]["skipped"], false);
    assert_eq!(videos[COUNT - 1]["prompt"], speck_prompt(COUNT - 1));
    equal_lone_videos(&folder, &[videos[0].clone(), videos[COUNT - 1].clone()]);
    assert_eq!(generate().succeeds(), "", "nothing is left to make");
}
