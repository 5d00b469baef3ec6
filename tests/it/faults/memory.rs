//! Limits on memory: `ulimit`, cgroups, and Android's swap.

use std::process::Command;

use crate::support::*;

const MIB: usize = 1 << 20;

/// A video whose decode takes about 30 MiB, and the rest of the work much less.
fn generate(folder: &Folder) -> Command {
    let mut command = heterovdiff("generate --prompt a --schedule fp32 --steps 1 -o out/v.mp4");
    command.flags("--frames 5 --width 128 --height 128");
    command.flag("--model", in_repository("demo/DCM_WAN"));
    command.env("RAYON_NUM_THREADS", "2").current_dir(folder);
    command
}

#[test]
fn under_any_ulimit_a_job_is_refused_at_once_or_keeps_its_latent_or_ends() {
    for flag in ["-d", "-v"] {
        let run = |mebibytes: usize| {
            let (folder, kibibytes) = (Folder::new(), mebibytes << 10);
            let limits = format!("ulimit -c 0; ulimit {flag} {kibibytes}");
            let limits = format!("{limits}; set -- timeout -s KILL 60 \"$@\"");
            let mut command = limited(&limits, &generate(&folder));
            let output = command.env("RUST_BACKTRACE", "0").output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr).into_owned();
            (output.status.code(), said, folder)
        };
        // Below this, the program has no room to load itself or to open the model.
        let refusal = format!("are available under `ulimit {flag}`");
        let mut limits = (4..128).step_by(4);
        let first = limits.find(|&limit| run(limit).1.contains(&refusal));
        let first = first.expect("the decoder's memory is never refused");
        let (mut latents, mut videos) = (0, 0);
        for limit in first + 4..first + 48 {
            let (code, said, folder) = run(limit);
            let has = |name| folder.join("out").join(name).exists();
            match code {
                Some(0) if has("v.mp4") => videos += 1,
                Some(1) if videos == 0 && has("v.latent.safetensors") => latents += 1,
                // The engines are named when the checks have passed.
                Some(1) if videos == 0 && !said.contains("CPU: FP32") => {}
                Some(1) if videos == 0 && said.contains(&refusal) => {}
                _ => panic!("ulimit {flag} at {limit} MiB: {code:?}\n{said}"),
            }
            if videos == 3 {
                break;
            }
        }
        // The stream's threads start after the rehearsal, so some limits are met only later.
        assert!(latents > 0 && videos == 3, "{flag}: {latents}, {videos}");
    }
}

#[test]
fn a_ulimit_too_low_for_opencl_leaves_the_work_to_the_npu() {
    let folder = Folder::new();
    let mut command = Golden::small().generate_speck(&folder, 1);
    command.flags("-o v.y4m").env("RAYON_NUM_THREADS", "2");
    limited("ulimit -d 122880", &command).warns(&["ulimit -d", "on the NPU alone"]);
}

/// `generate`, to which each of these files of `/proc` has the given text.
fn with_proc(folder: &Folder, files: &[(&str, &str)]) -> Command {
    let mut mounts = String::new();
    for (name, text) in files {
        let file = folder.write(&format!("proc/{name}"), text);
        // The shell becomes the command, and keeps its id.
        let name = name.replace("self", "$$");
        mounts += &format!("mount --bind {} /proc/{name}; ", file.display());
    }
    let line = format!("set -- unshare -Urm sh -ec '{mounts}exec \"$@\"' sh \"$@\"");
    limited(&line, &generate(folder))
}

fn machine(ram: usize, swap: usize) -> String {
    format!(
        "MemAvailable: {} kB\nSwapFree: {} kB\n",
        ram << 10,
        swap << 10
    )
}

/// `generate` in the group `/pod/job`, on a machine with swap. `/pod` is mounted, and has `files`
/// and a `cache`, in MiB.
fn in_cgroup(folder: &Folder, version: u8, files: &[(&str, usize)], cache: usize) -> Command {
    let (groups, system, key) = match version {
        1 => (
            "4:memory:/pod/job\n0::/\n",
            "cgroup cgroup rw,memory",
            "total_inactive_file",
        ),
        _ => ("0::/pod/job\n", "cgroup2 cgroup2 rw", "inactive_file"),
    };
    for (name, mebibytes) in files {
        folder.write(
            &format!("pod/memory.{name}"),
            format!("{}\n", mebibytes * MIB),
        );
    }
    folder.write("pod/memory.stat", format!("{key} {}\n", cache * MIB));
    folder.write("pod/job/memory.max", "max\n");
    let mounts = format!(
        "9 1 0:9 /pod {} rw - {system}\n",
        folder.join("pod").display()
    );
    let files = [
        ("self/cgroup", groups),
        ("self/mountinfo", &mounts),
        ("meminfo", &machine(4096, 4096)),
    ];
    with_proc(folder, &files)
}

#[test]
fn a_cgroup_above_the_process_limits_it_and_its_cache_counts_as_free() {
    let v1 = [
        ("limit_in_bytes", 100),
        ("usage_in_bytes", 95),
        ("memsw.limit_in_bytes", 102),
        ("memsw.usage_in_bytes", 95),
    ];
    let v2 = [
        ("max", 100),
        ("current", 95),
        ("swap.max", 2),
        ("swap.current", 0),
    ];
    for (version, files) in [(1, v1), (2, v2)] {
        let folder = Folder::new();
        in_cgroup(&folder, version, &files, 1)
            .refuses(&["only 8 MiB are available in this cgroup"]);
        in_cgroup(&folder, version, &files, 60).succeeds();
    }
}

#[test]
fn swap_counts_except_on_android() {
    let folder = Folder::new();
    let mut command = with_proc(&folder, &[("meminfo", &machine(8, 4096))]);
    command.env_remove("ANDROID_DATA").succeeds();
    command.env("ANDROID_DATA", "/data");
    command.refuses(&["only 8 MiB are available: "]);
}
