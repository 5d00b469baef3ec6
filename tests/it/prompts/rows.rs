//! A row's seed and negative prompt act as the flags do, wherever a list goes.

use heterovdiff::wan::EmbeddingsFile;
use serde_json::json;

use super::{each, generate};
use crate::support::*;

const LIST: &str = "prompt,seed,negative_prompt\na fox,7,the snow\na cat,,\na fox,9,a city\n";
const GUIDED: &str = "--guidance 3 --seed 100 --seed-step 1";

fn with_list(text: &str) -> Folder {
    let folder = Folder::new();
    folder.write("list.csv", text);
    folder
}

fn encode(folder: &Folder, flags: &str) {
    let mut command = Golden::small().command("encode --prompts list.csv -o list.safetensors");
    command.flags(flags).current_dir(folder).succeeds();
}

fn file(folder: &Folder, name: &str, number: usize) -> Vec<u8> {
    read(&folder.join(format!("{name}-{number:04}.safetensors")))
}

#[test]
fn a_row_gives_the_file_that_its_flags_give() {
    let folder = with_list(LIST);
    let flags =
        format!("{GUIDED} --prompts list.csv --negative-prompt rain -o v.safetensors --json");
    let report = generate(&folder, &flags).prints_json();
    assert_eq!(each(&report, "seed"), json!([7, 101, 9]));
    assert_eq!(
        each(&report, "negative_prompt"),
        json!(["the snow", "rain", "a city"])
    );
    encode(&folder, "--negative-prompt rain");
    generate(&folder, GUIDED)
        .flags("--embeds list.safetensors -o e.safetensors")
        .succeeds();

    let rows = [
        ("a fox", 7, "the snow"),
        ("a cat", 101, "rain"),
        ("a fox", 9, "a city"),
    ];
    for (number, (prompt, seed, negative)) in (1..).zip(rows) {
        let mut alone = generate(
            &folder,
            &format!("--guidance 3 --seed {seed} -o a.safetensors"),
        );
        alone
            .flag("--prompt", prompt)
            .flag("--negative-prompt", negative)
            .succeeds();
        let expected = read(&folder.join("a.safetensors"));
        assert!(file(&folder, "v", number) == expected, "row {number}");
        assert!(
            file(&folder, "e", number) == expected,
            "encoded row {number}"
        );

        let mut again =
            Golden::small().command("generate --embeds list.safetensors -o r.safetensors");
        again.flag("--recipe", format!("v-{number:04}.safetensors"));
        again.current_dir(&folder).succeeds();
        assert!(
            read(&folder.join("r.safetensors")) == expected,
            "remade row {number}"
        );
    }

    folder.write(
        "list.csv",
        LIST.replace(",7,", ",8,").replace("city", "beach"),
    );
    let report = generate(&folder, &flags).arg("--resume").prints_json();
    assert_eq!(each(&report, "skipped"), json!([false, true, false]));
}

/// It has more texts than stay in memory, and each row has a negative prompt, so no other is needed.
#[test]
fn a_long_list_keeps_its_rows_in_a_file_without_a_recipe() {
    let row = |row| {
        format!(
            "{},{row},{}\n",
            speck_prompt(row),
            speck_prompt(100 + row % 32)
        )
    };
    let folder = with_list(&format!(
        "prompt,seed,negative\n{}",
        String::from_iter((0..34).map(row))
    ));
    encode(&folder, "--no-recipe");
    let stored = folder.join("list.safetensors");
    assert_eq!(tensor(&stored, "row_negative_prompt_embeds").0[0], 32);
    assert_eq!(EmbeddingsFile::open(stored).unwrap().prompts(), 34);
    for flags in [
        "--prompts list.csv -o v.safetensors",
        "--embeds list.safetensors -o e.safetensors",
    ] {
        generate(&folder, flags)
            .flags("--guidance 3 --no-recipe")
            .succeeds();
    }
    assert!((1..=34).all(|number| file(&folder, "v", number) == file(&folder, "e", number)));
}

#[test]
fn rows_of_a_later_version_or_damaged_ones_are_refused() {
    let folder = with_list(LIST);
    encode(&folder, "");
    let whole = read(&folder.join("list.safetensors"));
    for (from, to, cause) in [
        ("\"version\":1", "\"version\":2", "use a newer heterovdiff"),
        (
            "\"negative\":1",
            "\"negative\":9",
            "has no negative prompt 2",
        ),
        ("\"seed\":7", "\"seed\":x", "is damaged: row_table"),
    ] {
        let at = whole
            .windows(from.len())
            .rposition(|bytes| bytes == from.as_bytes())
            .unwrap();
        folder.write(
            "bad",
            [&whole[..at], to.as_bytes(), &whole[at + to.len()..]].concat(),
        );
        generate(&folder, "--embeds bad -o v.y4m").refuses(&[cause]);
    }
}

#[test]
fn what_cannot_apply_gets_a_warning() {
    let folder = with_list(LIST);
    encode(&folder, "");
    write_tensor(&folder.join("noise"), "noise", &[16, 1, 4, 4], &[0.5; 256]);
    for source in ["--prompts list.csv", "--embeds list.safetensors"] {
        let printed = generate(&folder, source)
            .flags("--noise noise -q --json -o v.y4m")
            .warns(&[
                "negative prompt of 2 of the rows",
                "no guidance",
                "no row's seed",
            ]);
        let report = serde_json::from_str(&printed).unwrap();
        assert_eq!(each(&report, "negative_prompt"), json!([null, null, null]));
    }
}

#[test]
fn renoise_draws_from_a_rows_seed_after_the_given_noise() {
    let folder = with_list("prompt,seed\na,7");
    write_tensor(&folder.join("noise"), "noise", &[16, 1, 4, 4], &[0.5; 256]);
    let made = |flags| {
        generate(&folder, flags)
            .flags("--sampler renoise --noise noise")
            .generates()
    };
    let row = made("--prompts list.csv");
    assert!(row == made("--prompt a --seed 7") && row != made("--prompt a"));
}

#[test]
fn calibrate_and_compare_follow_the_rows() {
    let folder = with_list("prompt,seed,negative_prompt\nfox,7,snow");
    let study = |name: &str, flags: &str| {
        let mut command = Golden::small().command(name);
        command.flags("--frames 1 --width 32 --height 32 --sigmas 1 --guidance 3 --json");
        command.flags(flags).current_dir(&folder).prints_json()
    };
    let (row, typed) = (
        "--prompts list.csv",
        "--prompt fox --seed 7 --negative-prompt snow",
    );
    let scales = |flags| study("calibrate --samples 2 -o m.hvd", flags);
    assert_eq!(scales(row), scales(typed));
    assert_ne!(scales(row), scales("--prompt fox --seed 7"));

    let videos = |flags| {
        study("compare --vbench videos", flags);
        ["fp32", "npu"].map(|path| read(&folder.join(format!("videos/{path}/fox-0.mp4"))))
    };
    assert!(videos(row) == videos(typed));
}

#[test]
fn the_demo_follows_the_rows() {
    let folder = with_list("prompt,seed,negative_prompt\na red circle moving left,-1,blue");
    let mut demo = heterovdiff("demo --prompts list.csv --cut 0 -o d.y4m --json");
    let [printed, notices] = demo.current_dir(&folder).exits_with(&[0]);
    let seed = &each(&serde_json::from_str(&printed).unwrap(), "seed")[0];
    assert_mentions(
        &notices,
        &[&format!("seed of prompt 1: {seed}\n"), "no guidance"],
    );
}
