//! Outputs in unusual places, and what they may replace.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
    process::Command,
};

use super::disk::*;
use crate::support::*;

/// `command` with `from` mounted on `onto`, as by `docker -v`.
fn mounted(from: &str, onto: &str, command: &Command) -> Command {
    let inner = format!("mount --bind {from} {onto} && exec \"$@\"");
    limited(
        &format!("set -- unshare -Urm sh -c '{inner}' sh \"$@\""),
        command,
    )
}

#[test]
fn frames_go_into_a_mount_point_and_replace_older_ones() {
    let folder = Folder::new();
    fs::create_dir(folder.join("mount")).unwrap();
    fs::create_dir(folder.join("volume")).unwrap();
    let generate = five_frames(&folder, "--prompt a -o mount/");
    mounted("volume", "mount", &generate).succeeds();
    fs::create_dir(folder.join("volume/lost+found")).unwrap();
    let first = tree(&folder);
    assert_eq!(first.len(), 3 + 5);
    folder.write("volume/frame-00000.png", "older");
    folder.write("volume/frame-00007.png", "older");
    mounted("volume", "mount", &generate).succeeds();
    assert_eq!(tree(&folder), first);
}

#[test]
fn a_mounted_file_is_refused_before_the_work() {
    let folder = Folder::new();
    folder.write("a.mp4", "");
    folder.write("b.mp4", "");
    let generate = five_frames(&folder, "--prompt a -o b.mp4");
    mounted("a.mp4", "b.mp4", &generate).refuses(&["mount its folder"]);
    assert_eq!(names(&folder), ["a.mp4", "b.mp4"]);
}

#[test]
#[ignore = "needs root, so `.ci/run` runs it"]
fn another_users_output_in_a_sticky_folder_is_refused_before_the_work() {
    let folder = Folder::new();
    folder.write("d/frame-00000.png", "mine");
    for file in ["s/v.mp4", "d/frame-00001.png"].map(|name| folder.write(name, "theirs")) {
        let sticky = file.parent().unwrap();
        fs::set_permissions(sticky, Permissions::from_mode(0o1777)).unwrap();
        for path in [&file, sticky] {
            chown(path, Some(1), Some(1)).expect("this test needs root");
        }
    }
    let before = tree(&folder);
    // In a namespace with no users, root has no privilege.
    let generate = |output| {
        let mut generate = five_frames(&folder, "--prompt a -o");
        limited("set -- unshare -U \"$@\"", generate.arg(output))
    };
    for output in ["s/v.mp4", "d/"] {
        generate(output).refuses(&["sticky"]);
        assert_eq!(tree(&folder), before);
    }
    for _ in 0..2 {
        generate("s/mine.mp4").succeeds();
    }
    five_frames(&folder, "--prompt a -o s/v.mp4").succeeds();
}

#[test]
fn the_current_folder_takes_frames_and_stays_the_same_folder() {
    let folder = Folder::new();
    let inode = || folder.metadata().unwrap().ino();
    let before = inode();
    for _ in 0..2 {
        five_frames(&folder, "--prompt a -o .").succeeds();
        assert_eq!((inode(), names(&folder).len()), (before, 5));
    }
}

#[test]
fn a_report_may_lie_among_the_frames_every_time() {
    let folder = Folder::new();
    let generate = || {
        five_frames(
            &folder,
            "--prompt a -o d/ --report d/r.json --trace d/t/t.svg",
        )
    };
    for _ in 0..2 {
        generate().succeeds();
        assert_eq!(
            names(&folder.join("d"))[4..],
            ["frame-00004.png", "r.json", "t"]
        );
    }
    let before = tree(&folder);
    for line in [
        "-o e/ --report e/frame-00000.png",
        "-o e/ --trace e/frame-00009.png/t.svg",
        "--prompt b -o e/ --report e/0002/frame-00000.png",
    ] {
        five_frames(&folder, "--prompt a")
            .flags(line)
            .refuses(&["both a frame and"]);
    }
    assert_eq!(tree(&folder), before);
    folder.write("d/notes", "mine");
    generate().refuses(&["other files"]);
}

#[test]
fn a_link_to_what_does_not_exist_yet_is_followed() {
    let folder = Folder::new();
    let links = [
        ("v.mp4", "far/w.mp4"),
        ("z", "y"),
        ("y", "far/z"),
        ("d", "far/d"),
    ];
    for (link, target) in links.into_iter().chain([("loop.mp4", "no/../loop.mp4")]) {
        symlink(target, folder.join(link)).unwrap();
    }
    five_frames(&folder, "--prompt a -o v.mp4 --save-latent far/w.mp4").refuses(&["both"]);
    five_frames(&folder, "--prompt a -o loop.mp4").refuses(&["symbolic links"]);
    five_frames(&folder, "--prompt a -o v.mp4 --save-latent z").succeeds();
    five_frames(&folder, "--prompt a -o d/").succeeds();
    assert!(links.iter().all(|(link, _)| folder.join(link).is_symlink()));
    assert_eq!(names(&folder.join("far")), ["d", "w.mp4", "z"]);
}

#[test]
fn a_private_output_stays_private() {
    let (disk, folder) = (Disk::new(), Folder::new());
    let files = ["z", "r.json", "d/frame-00000.png"].map(|name| folder.write(name, ""));
    let modes = files.map(|file| (file, 0o600)).into_iter();
    let modes = Vec::from_iter(modes.chain([(folder.join("d"), 0o700)]));
    for (path, mode) in &modes {
        fs::set_permissions(path, Permissions::from_mode(*mode)).unwrap();
    }
    for kind in [Disk::under, Disk::plain] {
        let mut generate = five_frames(&folder, "--prompt a -o d/ --save-latent z --report r.json");
        kind(&disk, &mut generate).succeeds();
        for (path, mode) in &modes {
            let found = path.metadata().unwrap();
            assert_eq!(
                (found.mode() & 0o777, found.len() > 0),
                (*mode, true),
                "{path:?}"
            );
        }
    }
}

#[test]
fn a_dash_is_not_taken_for_a_name() {
    let folder = Folder::new();
    for line in [
        "-o -",
        "--prompt b -o -",
        "-o v.mp4 --report -",
        "--prompt b -o v.mp4 --save-latent -",
    ] {
        five_frames(&folder, "--prompt a")
            .flags(line)
            .refuses(&["standard output"]);
    }
    let mut encode = Golden::small().command("encode --prompt a -o -");
    encode.current_dir(&folder).refuses(&["standard output"]);
    assert_eq!(names(&folder), [""; 0]);
}

#[test]
fn an_mp4_plays_from_a_pipe() {
    let folder = Folder::new();
    five_frames(&folder, "--prompt a -o v.mp4").succeeds();
    // FFmpeg's buffer would hide a short file's fault, so it gets the boxes before the frames alone.
    let bytes = read(&folder.join("v.mp4"));
    let frames = bytes.windows(4).position(|kind| kind == b"mdat").unwrap();
    let start = fs::File::open(folder.write("start", &bytes[..frames + 4])).unwrap();
    let mut probe = Command::new("ffprobe");
    probe.flags("-v error -of csv=p=0 -show_entries stream=width,nb_frames pipe:0");
    assert_eq!(probe.stdin(start).succeeds().trim(), "16,5");
}

fn run_in(folder: &Path, line: &str) -> Command {
    let mut command = heterovdiff(line);
    command.current_dir(folder);
    command
}

const GENERATE: &str =
    "generate --prompt a --frames 1 --width 16 --height 16 --sigmas 1 --schedule fp32";

#[test]
fn no_output_replaces_a_file_of_the_checkpoint() {
    let folder = Folder::new();
    let model = copy_checkpoint(&folder);
    // A file that the checkpoint only links to.
    fs::rename(
        model.join("tokenizer/tokenizer.json"),
        folder.join("stored"),
    )
    .unwrap();
    symlink("../../stored", model.join("tokenizer/tokenizer.json")).unwrap();
    let before = tree(&folder);
    let refused = |line: String| {
        run_in(&folder, &line).refuses(&["a part of the model"]);
    };
    for (file, _) in before.iter().filter(|(_, checksum)| checksum.is_some()) {
        refused(format!(
            "{GENERATE} --model m -o v.mp4 --report {}",
            file.display()
        ));
    }
    let shard =
        |number| format!("m/transformer/diffusion_pytorch_model-0000{number}-of-00003.safetensors");
    refused(format!("convert {} --vae m/vae -o {}", shard(1), shard(2)));
    refused(format!(
        "convert {} --vae m/vae -o m/transformer/config.json",
        shard(1)
    ));
    refused(
        "encode --model m/transformer --text-encoder m/text_encoder --prompt a -o stored".into(),
    );
    refused("calibrate --model m --prompt a -o m/vae/config.json".into());
    refused("bench stream --model m --trace m/vae/config.json".into());
    assert_eq!(tree(&folder), before);

    let outputs = "-o m/v.safetensors --save-latent m/vae/z.bin --report m/vae/r.json";
    for _ in 0..2 {
        run_in(&folder, GENERATE)
            .flags("--model m --trace config.json")
            .flags(outputs)
            .succeeds();
    }
}

#[test]
fn no_output_replaces_a_file_of_the_hubs_cache() {
    let folder = Folder::new();
    let repository = "hub/models--owner--name";
    let commit = "0".repeat(40);
    folder.write(&format!("{repository}/refs/main"), &commit);
    let snapshot = format!("{repository}/snapshots/{commit}");
    fs::create_dir_all(folder.join(&snapshot)).unwrap();
    let model = copy_checkpoint(&folder.join(&snapshot));
    fs::rename(model, folder.join(&snapshot).join("DCM_WAN")).unwrap();
    let [config, blob] = [
        format!("{snapshot}/DCM_WAN/vae/config.json"),
        format!("{repository}/blobs/ab"),
    ];
    folder.write(&blob, read(&folder.join(&config)));
    fs::remove_file(folder.join(&config)).unwrap();
    symlink(folder.join(&blob), folder.join(&config)).unwrap();
    let before = tree(&folder);
    for output in [
        config,
        blob,
        format!("{repository}/refs/main"),
        format!("{snapshot}/DCM_WAN/transformer/config.json"),
        format!("{snapshot}/DCM_WAN/vae/diffusion_pytorch_model.safetensors"),
    ] {
        let mut convert = run_in(&folder, "convert owner/name -o");
        convert.arg(output).env("HF_HUB_CACHE", folder.join("hub"));
        convert.refuses(&["a part of the model"]);
    }
    assert_eq!(tree(&folder), before);
}
