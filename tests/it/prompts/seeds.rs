//! `--seed -1`, and -1 in a row.

use std::fs;

use serde_json::{Value, json};

use super::{each, generate};
use crate::support::*;

#[test]
fn a_drawn_seed_is_printed_and_makes_the_video_again() {
    let folder = Folder::new();
    let draw = || {
        let mut command = generate(&folder, "--prompt a --seed -1 --quiet --json -o v.mp4");
        let [printed, notices] = command.exits_with(&[0]);
        let seed = each(&serde_json::from_str(&printed).unwrap(), "seed")[0].clone();
        assert_eq!(notices, format!("seed: {seed}\n"));
        seed
    };
    let (first, last) = (draw(), draw());
    assert_ne!(first, last);
    generate(&folder, &format!("--prompt a --seed {last} -o again.mp4")).succeeds();
    assert!(read(&folder.join("v.mp4")) == read(&folder.join("again.mp4")));

    generate(&folder, "--prompt a --seed -2 -o v.mp4").refuses(&["or -1 to draw one"]);
    let mut calibrate = Golden::small().command("calibrate --prompt a --seed -1 -o m.hvd");
    calibrate.flags("--frames 1 --width 32 --height 32 --sigmas 1");
    calibrate.current_dir(&folder).warns(&["seed: "]);
}

#[test]
fn resuming_keeps_the_seeds_that_were_drawn() {
    for (ending, record) in [
        ("mp4", ""),
        ("mp4", "--no-recipe --report run.json"),
        ("y4m", "--save-latent z.safetensors"),
    ] {
        let folder = Folder::new();
        let run = |third: &str| -> Value {
            folder.write(
                "list.csv",
                format!("prompt,seed\na,\nthe,-1\n{third},\non,"),
            );
            let flags =
                format!("--prompts list.csv --seed -1 --seed-step 5 --resume -o v.{ending}");
            generate(&folder, &flags)
                .flags(record)
                .arg("--json")
                .prints_json()
        };
        let seeds = each(&run("in"), "seed");
        assert_eq!(seeds[2].number(), seeds[0].number() + 10.0);
        fs::remove_file(folder.join(format!("v-0001.{ending}"))).unwrap();
        let resumed = run("a fox");
        assert_eq!(each(&resumed, "skipped"), json!([false, true, false, true]));
        assert_eq!(each(&resumed, "seed"), seeds, "{ending} {record}");
    }
}

#[test]
fn a_video_whose_drawn_seed_is_lost_is_kept_with_a_warning() {
    let folder = Folder::new();
    let run = || generate(&folder, "--prompt a --seed -1 --resume -o v.y4m");
    run().succeeds();
    let made = read(&folder.join("v.y4m"));
    run().warns(&["skipping 1 of the videos by name alone"]);
    assert!(read(&folder.join("v.y4m")) == made);
}

#[test]
fn the_report_keeps_the_seed_that_renoise_drew_after_a_file_of_noise() {
    let folder = Folder::new();
    write_tensor(
        &folder.join("n.safetensors"),
        "noise",
        &[16, 1, 4, 4],
        &[0.5; 256],
    );
    let skipped = || {
        let mut command = generate(&folder, "--prompt a --seed -1 --resume --no-recipe --json");
        command.flags("--sampler renoise --noise n.safetensors --report r.json -o v.mp4");
        each(&command.prints_json(), "skipped")
    };
    assert_eq!([skipped(), skipped()], [json!([false]), json!([true])]);
}
