//! The text that a video carries, and copies of a video.

use heterovdiff_video::{copy_video, read_recipe};

use super::*;

const SHORT: Spec = Spec { frames: 3, ..SPEC };

fn write_with(path: &Path, recipe: &str) {
    let video = VideoWriter::with_recipe(path, SHORT, recipe);
    fill(video.unwrap(), SHORT);
}

#[test]
fn a_recipe_comes_back_and_changes_no_pixel() {
    let folder = tempfile::tempdir().unwrap();
    let long = "{\"猫\": \"\\n🎬 قطة\"}\n".repeat(10_000);
    for name in NAMES {
        let path = folder.path().join(name);
        write(&path, SHORT);
        assert_eq!(read_recipe(&path).unwrap(), None, "{name}");
        for recipe in ["", &long] {
            write_with(&path, recipe);
            let expected = (name != "a.y4m").then_some(recipe);
            assert!(read_recipe(&path).unwrap().as_deref() == expected, "{name}");
        }
    }
    let [frame, with, plain, remuxed] =
        ["frames/frame-00002.png", "a.mp4", "b.mp4", "c.mp4"].map(|name| folder.path().join(name));
    write(&plain, SHORT);
    assert_eq!(rgb(&with), rgb(&plain));
    let shown = "-show_entries format_tags=comment -of default=nw=1:nk=1";
    assert!(tool("ffprobe", &with, shown) == format!("{long}\n").as_bytes());
    tool("ffmpeg", &with, &format!("-c copy {}", remuxed.display()));
    for path in [frame, remuxed] {
        assert!(read_recipe(&path).unwrap().unwrap() == long);
    }
    assert!(VideoWriter::with_recipe(&with, SHORT, &long.repeat(10)).is_err());
}

#[test]
fn a_file_that_is_cut_or_foreign_has_no_recipe_to_read() {
    let folder = tempfile::tempdir().unwrap();
    for (name, file) in [
        ("a.mp4", "a.mp4"),
        ("a.safetensors", "a.safetensors"),
        ("frames", "frames/frame-00001.png"),
    ] {
        let [path, file] = [name, file].map(|name| folder.path().join(name));
        write_with(&path, "text");
        let whole = fs::read(&file).unwrap();
        let open = fs::File::options().write(true).open(&file).unwrap();
        for (at, &sound) in whole.iter().enumerate().take(1000) {
            // Any answer will do, but no panic.
            for byte in [0, 1, 0xff, sound] {
                std::os::unix::fs::FileExt::write_all_at(&open, &[byte], at as u64).unwrap();
                drop(read_recipe(&file));
            }
        }
        for len in (0..whole.len())
            .filter(|&len| len < 1000 || len % 97 == 0)
            .rev()
        {
            open.set_len(len as u64).unwrap();
            assert!(read_recipe(&path).is_err(), "{name} at {len}");
        }
        fs::write(&file, "<html>A page of some length</html>").unwrap();
        assert!(read_recipe(&path).is_err(), "{name}");
        fs::remove_file(&file).unwrap();
        assert!(read_recipe(&path).is_err(), "{name}");
        assert!(Command::new("mkfifo").arg(file).status().unwrap().success());
        assert!(read_recipe(&path).is_err(), "{name}");
    }
}

#[test]
fn frames_of_two_videos_are_no_video() {
    let folder = tempfile::tempdir().unwrap();
    let [a, b] = ["a", "b"].map(|name| folder.path().join(name));
    write_with(&a, "a");
    write_with(&b, "b");
    fs::rename(b.join("frame-00001.png"), a.join("frame-00001.png")).unwrap();
    assert!(read_recipe(&a).is_err());
    assert!(copy_video(&b, &folder.path().join("c")).is_err());
    assert_eq!(entries(folder.path()), 2);
}

#[test]
fn a_video_is_copied_even_into_its_own_folder() {
    let folder = tempfile::tempdir().unwrap();
    for (from, to, file) in [
        ("a.mp4", "b.mp4", None),
        ("d", "d/0001", Some("frame-00002.png")),
    ] {
        let [from, to] = [from, to].map(|name| folder.path().join(name));
        write_with(&from, "text");
        copy_video(&from, &to).unwrap();
        let [old, new] = [from, to].map(|path| {
            assert_eq!(read_recipe(&path).unwrap().unwrap(), "text");
            fs::read(file.map_or(path.clone(), |file| path.join(file))).unwrap()
        });
        assert_eq!(old, new);
    }
}
