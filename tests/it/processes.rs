//! The two-process form.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

use heterovdiff_reference::Rng;
use rustix::process::Signal;

use crate::{stream::equal_lone_videos, support::*};

fn generate(folder: &Path, videos: usize) -> Command {
    let mut command = Golden::small().generate_speck(folder, videos);
    command.flags("--cut 5 -o out/v.safetensors --resume");
    command
}

/// The owner and the GPU's process, joined by a named socket.
fn start_both(folder: &Path, owner: &mut Command) -> [Running; 2] {
    let socket = folder.join("gpu.socket");
    let mut owner = Running::start(owner.flag("--gpu-socket", &socket));
    while !socket.exists() {
        assert!(owner.is_running());
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(
        fs::metadata(&socket).unwrap().permissions().mode() & 0o777,
        0o600
    );
    [
        owner,
        Running::start(heterovdiff("gpu-process --socket").arg(&socket)),
    ]
}

/// The resident and the proportional KiB of each weight region, by inode.
fn weight_pages(process: &Running) -> BTreeMap<String, [usize; 2]> {
    let (mut regions, mut inode) = (BTreeMap::<_, [usize; 2]>::new(), None);
    for line in fs::read_to_string(process.proc("smaps")).unwrap().lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        if !words[0].ends_with(':') {
            inode = line
                .contains("heterovdiff-weights")
                .then(|| words[4].to_owned());
        } else if let Some(inode) = &inode {
            let [resident, proportional] = regions.entry(inode.clone()).or_default();
            let kib = || words[1].parse::<usize>().unwrap();
            match words[0] {
                // The instruction model maps the same pages again, and each mapping counts them as resident.
                "Rss:" => *resident = kib().max(*resident),
                "Pss:" => *proportional += kib(),
                _ => {}
            }
        }
    }
    regions
}

/// Resident KiB and open descriptors.
fn holdings(process: &Running) -> [usize; 2] {
    let status = fs::read_to_string(process.proc("status")).unwrap();
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .unwrap();
    let resident = resident.trim_end_matches("kB").trim().parse().unwrap();
    [resident, fs::read_dir(process.proc("fd")).unwrap().count()]
}

#[test]
fn a_long_stream_holds_one_copy_of_the_weights_and_does_not_grow() {
    let folder = Folder::new();
    // More than are awaited, so that both processes are alive to be looked at.
    let mut both = start_both(&folder, &mut generate(&folder, 500));
    let sample = |_| {
        both[0].next_line();
        both.each_ref().map(holdings)
    };
    let samples: Vec<_> = (0..200).map(sample).collect();
    for (process, name) in ["owner", "GPU"].iter().enumerate() {
        // The least of a stretch leaves out the files and buffers of the videos in hand.
        let least = |from: usize, what: usize| {
            samples[from..from + 40]
                .iter()
                .map(|s| s[process][what])
                .min()
                .unwrap()
        };
        let [memory, descriptors] = [0, 1].map(|what| [least(20, what), least(160, what)]);
        println!("{name}: KiB {memory:?}, descriptors {descriptors:?}");
        assert!(memory[1] <= memory[0] + 1024, "{name}: {memory:?}");
        assert!(
            descriptors[1] <= descriptors[0] + 2,
            "{name}: {descriptors:?}"
        );
    }

    let [owner, gpu] = both.each_ref().map(weight_pages);
    println!("Rss and Pss of the weights: {owner:?} {gpu:?}");
    assert!(
        owner.len() == 4 && owner.keys().eq(gpu.keys()),
        "{owner:?} {gpu:?}"
    );
    for ([owner_rss, owner_pss], [gpu_rss, gpu_pss]) in owner.into_values().zip(gpu.into_values()) {
        assert!(2 * gpu_rss > owner_rss, "the GPU has not read these pages");
        assert!(
            owner_pss + gpu_pss <= owner_rss.max(gpu_rss),
            "charged twice"
        );
    }
}

#[test]
fn the_npu_finishes_when_the_gpu_process_dies() {
    let folder = Folder::new();
    let mut command = generate(&folder, 60);
    let [mut owner, gpu] = start_both(&folder, command.flags("--report r.json"));
    owner.next_line();
    gpu.signal(Signal::KILL);
    let (code, stderr) = owner.wait();
    assert!(
        code == Some(0) && stderr.contains("the GPU failed"),
        "{stderr}"
    );
    let report = json(&folder.join("r.json"));
    assert_eq!(report["failures"][0]["engine"], "gpu");
    let videos = report["videos"].items();
    assert_eq!(videos[0]["cut"], 5);
    assert_eq!(videos[59]["cut"], 0);
    let interrupted = report["failures"][0]["number"].as_u64().unwrap() as usize - 1;
    equal_lone_videos(&folder, &videos[interrupted - 1..=interrupted]);
}

#[test]
fn the_gpu_process_may_start_first_and_a_dead_owners_socket_is_replaced() {
    let folder = Folder::new();
    let socket = folder.join("gpu.socket");
    let owner = || {
        let mut command = generate(&folder, 1);
        command.arg("--json").flag("--gpu-socket", &socket);
        command
    };
    let listener = UnixListener::bind(&socket).unwrap();
    owner().refuses(&["in use"]);
    drop(listener);

    let mut gpu = Running::start(heterovdiff("gpu-process --socket").arg(&socket));
    assert!(gpu.next_notice().starts_with("waiting"));
    assert_eq!(owner().prints_json()["videos"][0]["cut"], 5);
    assert_eq!(gpu.wait().0, Some(0));
}

fn kill_at_random(rounds: usize) {
    let (folder, mut rng) = (Folder::new(), Rng::new(5));
    let out = folder.join("out");
    let whole_videos = || {
        let names = names(&out);
        for name in &names {
            assert!(
                name.starts_with("v-") && name.len() == "v-0001.safetensors".len(),
                "{name}"
            );
            assert_eq!(tensor(&out.join(name), "video").0, [1, 3, 1, 32, 32]);
        }
        names.len()
    };
    let mut count = 0;
    for round in 0..rounds {
        count += 20;
        let mut both = start_both(&folder, &mut generate(&folder, count));
        both[0].next_line();
        thread::sleep(Duration::from_micros(rng.below(40_000) as u64));
        both[round % 2].signal(Signal::KILL);
        // Neither waits for ever on the other.
        drop(both.map(Running::wait));
        whole_videos();
    }
    generate(&folder, count + 2).arg("--gpu-process").succeeds();
    assert_eq!(whole_videos(), count + 2);
}

#[test]
fn killing_either_process_leaves_whole_files_and_resume_completes_the_set() {
    kill_at_random(3);
}

#[test]
#[ignore = "takes minutes"]
fn forty_kills_leave_whole_files() {
    kill_at_random(40);
}
