//! Every format, read back by FFmpeg or by its own library.

mod recipes;

use std::{fs, path::Path, process::Command};

use heterovdiff_video::{Format, Spec, VideoWriter, write_atomically};

const NAMES: [&str; 4] = ["a.mp4", "a.y4m", "a.safetensors", "frames"];
const SPEC: Spec = Spec {
    width: 48,
    height: 32,
    frames: 37,
    fps: 16,
};

/// Saturated bars 16 pixels wide that differ by row and change with each frame.
fn colour(frame: usize, row: usize, column: usize) -> [f32; 3] {
    let bar = frame + column / 16 + 3 * (row / 16);
    [0, 1, 2].map(|channel| if bar >> channel & 1 == 1 { 0.9 } else { -0.9 })
}

fn frame(spec: Spec, index: usize) -> Vec<f32> {
    let pixels = spec.width * spec.height;
    (0..3 * pixels)
        .map(|at| colour(index, at % pixels / spec.width, at % spec.width)[at / pixels])
        .collect()
}

fn write(path: &Path, spec: Spec) {
    fill(VideoWriter::create(path, spec).unwrap(), spec);
}

fn fill(mut video: VideoWriter, spec: Spec) {
    for index in 0..spec.frames {
        video.push(&frame(spec, index)).unwrap();
    }
    video.finish().unwrap();
}

fn tool(name: &str, input: &Path, args: &str) -> Vec<u8> {
    let mut command = Command::new(name);
    command.args(["-v", "error", "-i"]).arg(input);
    let output = command.args(args.split(' ')).output();
    let output = output.unwrap_or_else(|error| panic!("{name} must be installed: {error}"));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
    output.stdout
}

fn rgb(input: &Path) -> Vec<u8> {
    tool("ffmpeg", input, "-f rawvideo -pix_fmt rgb24 -")
}

fn entries(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_queued_video_has_the_same_bytes_and_a_dropped_one_leaves_nothing() {
    for (name, queue_bytes) in NAMES.into_iter().zip([usize::MAX, 0, 50_000, 5_000]) {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [plain, path] = folders.each_ref().map(|folder| folder.path().join(name));
        let queued = || {
            VideoWriter::create(&path, SPEC)
                .unwrap()
                .queued(queue_bytes)
        };
        let mut dropped = queued();
        (0..SPEC.frames).for_each(|index| dropped.push(&frame(SPEC, index)).unwrap());
        drop(dropped);
        assert_eq!(entries(folders[1].path()), 0);
        write(&plain, SPEC);
        fill(queued(), SPEC);
        let last =
            |video: &Path| fs::read(video).or_else(|_| fs::read(video.join("frame-00036.png")));
        assert!(last(&plain).unwrap() == last(&path).unwrap(), "{name}");
    }
}

#[test]
fn ffmpeg_sees_every_frame_in_its_colours() {
    let folder = tempfile::tempdir().unwrap();
    for (name, input, tolerance) in [
        ("a.mp4", "a.mp4", 5.0),
        ("a.y4m", "a.y4m", 3.0),
        ("frames", "frames/frame-%05d.png", 0.5),
    ] {
        write(&folder.path().join(name), SPEC);
        let rgb = rgb(&folder.path().join(input));
        assert_eq!(rgb.len(), 37 * 32 * 48 * 3, "{name}");
        for (at, found) in rgb.chunks(3).enumerate() {
            let (index, row, column) = (at / (32 * 48), at / 48 % 32, at % 48);
            if row % 16 == 8 && column % 16 == 8 {
                for (&found, expected) in found.iter().zip(colour(index, row, column)) {
                    let error = (f32::from(found) - (expected + 1.0) * 127.5).abs();
                    assert!(error <= tolerance, "{name}, frame {index}: off by {error}");
                }
            }
        }
    }
}

#[test]
fn an_mp4_states_its_rate_length_and_colour_space() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.MP4");
    for (width, height, frames, fps, duration) in [(48, 32, 37, 16, 2.3125), (16, 16, 1, 25, 0.04)]
    {
        let spec = Spec {
            width,
            height,
            frames,
            fps,
        };
        write(&path, spec);
        let probe = String::from_utf8(tool("ffprobe", &path, "-show_streams")).unwrap();
        let facts = format!(
            "codec_name=h264 pix_fmt=yuv420p color_space=bt709 width={width} height={height} \
             nb_frames={frames} avg_frame_rate={fps}/1 duration={duration:.6}"
        );
        for fact in facts.split(' ') {
            assert!(probe.lines().any(|line| line == fact), "{fact}\n{probe}");
        }
    }
}

/// Random bytes for this many planes of 256x256.
fn noise(planes: usize) -> impl Iterator<Item = u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(1), next).skip(1);
    states
        .take(planes * 256 * 256)
        .map(|state| (state >> 24) as u8)
}

/// Pictures of 256x256, as FFmpeg reads them from an MP4.
fn through_h264(pictures: &[Vec<f32>]) -> Vec<u8> {
    let (folder, mut spec) = (tempfile::tempdir().unwrap(), SPEC);
    (spec.width, spec.height, spec.frames) = (256, 256, pictures.len());
    let path = folder.path().join("noise.mp4");
    let mut video = VideoWriter::create(&path, spec).unwrap();
    pictures.iter().for_each(|one| video.push(one).unwrap());
    video.finish().unwrap();
    let rgb = rgb(&path);
    assert_eq!(rgb.len(), pictures.len() * 3 * 256 * 256);
    rgb
}

#[test]
fn noise_survives_h264() {
    let grey: Vec<f32> = noise(3).map(f32::from).collect();
    let planes: Vec<f32> = grey.iter().map(|value| value / 127.5 - 1.0).collect();
    let pictures = planes.chunks(256 * 256).map(|plane| plane.repeat(3));
    let rgb = through_h264(&Vec::from_iter(pictures));
    let errors = rgb.chunks(3).zip(&grey).map(|(a, b)| f32::from(a[1]) - b);
    let mean_square = errors.map(|error| error * error).sum::<f32>() / grey.len() as f32;
    assert!(mean_square.sqrt() < 3.0, "{}", mean_square.sqrt());
}

#[test]
fn the_tensor_is_channels_then_frames() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/folder/a.safetensors");
    write(&path, SPEC);
    let bytes = fs::read(path).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let video = file.tensor("video").unwrap();
    assert_eq!(video.shape(), [1, 3, 37, 32, 48]);
    for (at, value) in video.data().chunks(4).enumerate() {
        let expected = colour(at / (32 * 48) % 37, at / 48 % 32, at % 48)[at / (37 * 32 * 48)];
        assert_eq!(value, expected.to_le_bytes());
    }
}

#[test]
fn an_unfinished_video_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    for name in NAMES {
        let mut video = VideoWriter::create(&folder.path().join(name), SPEC).unwrap();
        let mut picture = frame(SPEC, 0);
        video.push(&picture).unwrap();
        assert!(video.push(&picture[1..]).is_err());
        picture[7] = f32::NAN;
        let error = video.push(&picture).unwrap_err().to_string();
        assert!(error.contains("frame 1 is not finite"), "{error}");
        let error = video.finish().unwrap_err().to_string();
        assert!(error.contains("only 1 of 37"), "{error}");
        assert_eq!(entries(folder.path()), 0, "{name}");
    }
}

#[test]
fn a_second_video_replaces_the_first_whole() {
    let folder = tempfile::tempdir().unwrap();
    for name in NAMES {
        for frames in [3, 2] {
            write(&folder.path().join(name), Spec { frames, ..SPEC });
        }
    }
    assert_eq!(entries(folder.path()), NAMES.len());
    assert_eq!(entries(&folder.path().join("frames")), 2);
    assert_eq!(rgb(&folder.path().join("a.y4m")).len(), 2 * 32 * 48 * 3);
}

#[test]
fn what_is_not_ours_is_not_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let (notes, link) = (folder.path().join("notes"), folder.path().join("link"));
    fs::write(&notes, "mine").unwrap();
    let error = VideoWriter::create(folder.path(), SPEC).err().unwrap();
    assert!(error.to_string().contains("other files"), "{error}");
    assert!(VideoWriter::create(&notes, SPEC).is_err());
    assert!(write_atomically(folder.path(), b"").is_err());
    std::os::unix::fs::symlink(&notes, &link).unwrap();
    write_atomically(&link, b"new").unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::read(notes).unwrap(), b"new");
}

#[test]
fn endings_and_sizes_are_refused_up_front() {
    assert_eq!(Format::of("v1.2/".as_ref()).unwrap(), Format::PngFolder);
    assert!(Format::of("a.gif".as_ref()).is_err());
    let folder = tempfile::tempdir().unwrap();
    for width in [0, 8, 47, 4000, usize::MAX] {
        let spec = Spec { width, ..SPEC };
        assert!(VideoWriter::create(&folder.path().join("a.mp4"), spec).is_err());
    }
}

#[test]
fn saturated_colour_noise_in_mid_clip_survives_h264() {
    let saturated = |byte| if byte < 128 { -1.0 } else { 1.0 };
    let noise: Vec<f32> = noise(3).map(saturated).collect();
    let flat = |value| vec![value; noise.len()];
    let rgb = through_h264(&[flat(-0.5), noise.clone(), noise.clone(), flat(0.5)]);
    let frames: Vec<_> = rgb.chunks(noise.len()).collect();
    assert!(frames[0].iter().all(|value| value.abs_diff(64) < 4));
    assert!(frames[3].iter().all(|value| value.abs_diff(191) < 4));
    // Green is most of the luma, which keeps every pixel.
    let greens = frames[2].chunks(3).zip(&noise[256 * 256..]);
    let agree = greens.filter(|&(pixel, &green)| (pixel[1] > 127) == (green > 0.0));
    assert!(agree.count() > 256 * 256 * 95 / 100);
}
