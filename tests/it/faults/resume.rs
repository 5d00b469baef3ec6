//! `--resume` keeps only what is asked for, and `--report` stays cheap.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use super::disk::Disk;
use crate::support::*;

/// Each letter of `prompts` is one.
fn resume(folder: &Path, prompts: &str, flags: &str) -> Command {
    let mut command = Golden::small().command("generate --resume --json --frames 1 --height 16");
    let word = |letter| ["a", "the", "in", "on"][letter as usize - 'a' as usize];
    command.args(
        prompts
            .chars()
            .flat_map(|letter| ["--prompt", word(letter)]),
    );
    for (flag, usual) in [("--width", "16"), ("--sigmas", "1"), ("--schedule", "fp32")] {
        command.args(
            (!flags.contains(flag))
                .then_some([flag, usual])
                .iter()
                .flatten(),
        );
    }
    command.current_dir(folder).flags(flags);
    command
}

/// The numbers of the videos that it makes.
fn makes(mut command: Command) -> Vec<u64> {
    let report = command.prints_json();
    let made = report["videos"]
        .items()
        .iter()
        .filter(|video| video["skipped"] == false);
    made.map(|video| video["number"].as_u64().unwrap())
        .collect()
}

#[test]
fn an_edited_list_gives_the_files_of_a_fresh_run_in_every_format() {
    for (output, second) in [
        ("v.mp4", "v-0002.mp4"),
        ("v.y4m", "v-0002.y4m"),
        ("v.safetensors", "v-0002.safetensors"),
        ("v/", "v/0002/frame-00000.png"),
    ] {
        let [folder, fresh] = [Folder::new(), Folder::new()];
        let flags = format!("-o {output}");
        assert_eq!(makes(resume(&folder, "a", &flags)), [1]);
        assert_eq!(makes(resume(&folder, "ab", &flags)), [2], "{output}");
        assert_eq!(makes(resume(&folder, "acb", &flags)), [2, 3], "{output}");
        assert_eq!(makes(resume(&fresh, "acb", &flags)), [1, 2, 3]);
        for name in [second.replace("0002", "0001"), second.into()] {
            assert!(
                read(&folder.join(&name)) == read(&fresh.join(&name)),
                "{name}"
            );
        }
        folder.write(second, read(&folder.join(second)).split_last().unwrap().1);
        assert_eq!(makes(resume(&folder, "acb", &flags)), [2], "{output}");
    }
}

#[test]
fn any_change_of_the_request_makes_the_video_again() {
    let folder = Folder::new();
    let taehv = format!("--taehv {}", taehv().display());
    let made = |flags: &str| makes(resume(&folder, "a", &format!("-o v.mp4 {flags}"))).len();
    assert_eq!(
        [made(""), made("--seed 0 --guidance 1 --memory 1G")],
        [1, 0]
    );
    let mut flags = String::new();
    for change in [
        "--seed 1",
        "--width 32",
        "--sigmas 0.9",
        "--guidance 2",
        "--negative-prompt on",
        "--fps 8",
        &taehv,
        "--schedule npu",
        "--decode-on npu",
    ] {
        flags = format!("{flags} {change}");
        assert_eq!(made(&flags), 1, "{change}");
    }
    // Flags that leave the engines open accept those that ran.
    let open = flags
        .replace("--decode-on npu", "")
        .replace("npu", "pipeline");
    assert_eq!([made(&open), made(&format!("{open} --cut 0"))], [0, 0]);
    assert_eq!(made(&format!("{open} --cut 1")), 1);
    assert_eq!(made(&format!("{open} --cut 1 --gpu none")), 0);
    // The NPU ran alone, and only the report knows what had been asked for.
    let handed_over = |more| made(&format!("--schedule pipeline --cut 1 {more}"));
    assert_eq!(handed_over("--report r.json --gpu none"), 1);
    assert_eq!([handed_over("--report r.json"), handed_over("")], [0, 1]);
}

#[test]
fn another_model_or_another_videos_latent_makes_it_again() {
    let folder = Folder::new();
    let flags = "-o v.mp4 --save-latent z.safetensors";
    assert_eq!(makes(resume(&folder, "a", flags)), [1]);
    let mut beyond = resume(&folder, "a", "-o v.mp4 --no-recipe --save-latent absent");
    beyond.warns(&["they carry a recipe", "latents are missing"]);
    resume(&folder, "b", "-o other.mp4 --save-latent z.safetensors").succeeds();
    assert_eq!(makes(resume(&folder, "a", flags)), [1]);

    let copy = folder.join("model");
    Command::new("cp")
        .arg("-r")
        .args([Golden::small().checkpoint(), copy.clone()])
        .succeeds();
    let on_copy = || {
        let mut command = heterovdiff("generate --resume --json --model model --prompt a");
        command.flags("--frames 1 --width 16 --height 16 --sigmas 1 --schedule fp32 -o v.mp4");
        command.current_dir(&folder);
        makes(command).len()
    };
    assert_eq!(on_copy(), 0);
    for part in ["transformer", "text_encoder"] {
        let is_weights = |name: &String| name.ends_with(".safetensors");
        let name = names(&copy.join(part))
            .into_iter()
            .find(is_weights)
            .unwrap();
        let path = copy.join(part).join(name);
        let mut bytes = read(&path);
        *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
        assert_eq!(on_copy(), 1, "{part}");
    }
}

/// Its Y4M files had no stamp, and `report-1.json` is its report of the prompts `a` and `the`.
fn first_release() -> Folder {
    let folder = Folder::new();
    let header = b"YUV4MPEG2 W16 H16 F16:1 Ip A1:1 C420jpeg XCOLORRANGE=LIMITED\nFRAME\n";
    for name in ["v-0001.y4m", "v-0002.y4m"] {
        folder.write(name, [&header[..], &[128; 16 * 24]].concat());
    }
    folder.write("r.json", read(&in_repository("tests/golden/report-1.json")));
    folder
}

#[test]
fn a_file_of_the_first_release_is_judged_by_its_report_or_else_by_name() {
    let with_report = |folder: &Path, prompts, flags| {
        makes(resume(
            folder,
            prompts,
            &format!("-o v.y4m --report r.json {flags}"),
        ))
    };
    assert_eq!(with_report(&first_release(), "cab", ""), [1, 2, 3]);
    for change in ["--width 32", "--seed 1", "--guidance 2", "--schedule npu"] {
        assert_eq!(
            with_report(&first_release(), "ab", change),
            [1, 2],
            "{change}"
        );
    }
    let folder = first_release();
    let earlier = json(&folder.join("r.json"));
    assert_eq!(with_report(&folder, "abc", ""), [3]);
    assert_eq!(with_report(&folder, "acc", ""), [2]);
    let times = |report: &Value| report["videos"][0]["stages"].clone();
    assert_eq!(times(&json(&folder.join("r.json"))), times(&earlier));

    // A wrong request that is stopped before its first video costs nothing.
    let folder = first_release();
    let mut wrong = resume(&folder, "ab", "-o v.y4m --report r.json --width 32");
    drop(Disk::new().hold(&mut wrong, 2));
    let mut right = resume(&folder, "ab", "-o ./v.y4m --report r.json");
    right.warns(&["skipping 2", "does not record the model"]);
    assert!(makes(right).is_empty());

    // With `--embeds` it reported no prompt.
    let folder = first_release();
    let report = fs::read_to_string(folder.join("r.json")).unwrap();
    folder.write("r.json", report.replace("\"the\"", "null"));
    resume(&folder, "ac", "-o v.y4m --report r.json").warns(&["1 of the videos by name alone"]);

    // A report of other files says nothing of these.
    let folder = first_release();
    assert_eq!(
        makes(resume(&folder, "cc", "-o other/v.y4m --report r.json")),
        [1, 2]
    );
    let mut by_name = resume(&folder, "cc", "-o v.y4m --report r.json");
    by_name.warns(&["skipping 2", "by name alone"]);
    assert!(makes(by_name).is_empty());
}

#[test]
fn without_recipes_the_report_speaks_only_for_what_it_lists() {
    let folder = Folder::new();
    let flags = "-o v.mp4 --no-recipe --report r.json";
    assert_eq!(makes(resume(&folder, "ab", flags)), [1, 2]);
    assert_eq!(makes(resume(&folder, "ac", flags)), [2]);
    // As a killed run leaves it.
    let mut report = json(&folder.join("r.json"));
    report["videos"].as_array_mut().unwrap().pop();
    folder.write("r.json", report.to_string());
    assert_eq!(makes(resume(&folder, "ac", flags)), [2]);
    assert_eq!(
        makes(resume(&folder, "ac", &format!("{flags} --fps 8"))),
        [1, 2]
    );
}

/// The kernel's count of all that a run with `--report` writes.
fn bytes_written(videos: usize) -> f64 {
    let (folder, golden) = (Folder::new(), Golden::small());
    let width = golden.model().text_dim();
    let (embeds, values) = (folder.join("e.safetensors"), vec![0.5; videos * width]);
    write_tensor(&embeds, "prompt_embeds", &[videos, 1, width], &values);
    let mut command = golden.command("generate -q --frames 1 --width 16 --height 16 --sigmas 1");
    command.flags("--schedule fp32 --embeds e.safetensors -o v.y4m --report r.json");
    command.flag("--taehv", taehv()).current_dir(&folder);
    let counts = limited("\"$@\"; set -- cat /proc/$$/io", &command).succeeds();
    assert_eq!(json(&folder.join("r.json"))["videos"].items().len(), videos);
    let count = counts.lines().find_map(|line| line.strip_prefix("wchar: "));
    count.unwrap().parse().unwrap()
}

fn ten_times_the_videos_write_at_most_15_times_the_bytes(videos: usize) {
    let [few, many] = [videos, 10 * videos].map(bytes_written);
    println!("{videos} videos write {few} bytes, and ten times as many {many}");
    assert!(many <= 15.0 * few, "{few} and {many}");
}

#[test]
fn the_report_costs_in_proportion_to_the_videos() {
    ten_times_the_videos_write_at_most_15_times_the_bytes(30);
}

#[test]
#[ignore = "takes a minute"]
fn the_report_costs_in_proportion_up_to_2000_videos() {
    ten_times_the_videos_write_at_most_15_times_the_bytes(200);
}
