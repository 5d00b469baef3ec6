//! Two runs on one output.

use std::thread;

use heterovdiff_video::{Spec, VideoWriter, read_recipe};

use super::disk::*;
use crate::support::*;

#[test]
fn a_second_run_on_an_output_is_refused_and_the_first_is_unharmed() {
    let disk = Disk::new();
    for (first, second, nth) in [
        ("-o d/", "-o d/", 3),
        ("-o d/", "--prompt c -o ./d", 3),
        ("--prompt c -o d/", "-o d/0002/", 3),
        ("-o v.mp4 --save-latent z", "-o v.mp4", 2),
        ("-o v.mp4 --save-latent z", "-o w.mp4 --save-latent z", 2),
    ] {
        let (folder, alone) = (Folder::new(), Folder::new());
        five_frames(&alone, "--prompt a").flags(first).succeeds();
        let held = disk.hold(five_frames(&folder, "--prompt a").flags(first), nth);
        let other = five_frames(&folder, "--prompt b").flags(second).output();
        held.succeeds();
        assert_eq!(tree(&folder), tree(&alone), "{first}, then {second}");
        let said = String::from_utf8(other.unwrap().stderr).unwrap();
        assert_mentions(&said, &["error: cannot write", "another run"]);
    }
}

#[test]
fn writers_that_race_for_a_folder_each_leave_one_whole_video() {
    for has_other_file in [false, true] {
        let folder = Folder::new();
        let path = folder.join("d");
        if has_other_file {
            // Such a folder is not exchanged: its frames are replaced one by one.
            folder.write("d/lost+found/a", "");
        }
        let write = |frames: usize| {
            let (width, height, fps) = (2, 2, 16);
            let spec = Spec {
                width,
                height,
                frames,
                fps,
            };
            let mut video = VideoWriter::with_recipe(&path, spec, &frames.to_string()).unwrap();
            (0..frames).for_each(|_| video.push(&[0.0; 12]).unwrap());
            video.finish().unwrap();
        };
        for _ in 0..10 {
            thread::scope(|scope| {
                (5..9).for_each(|frames| drop(scope.spawn(move || write(frames))))
            });
            let frames: usize = read_recipe(&path).unwrap().unwrap().parse().unwrap();
            assert_eq!(names(&path).len(), frames + usize::from(has_other_file));
            assert_eq!(names(&folder), ["d"]);
        }
    }
}
