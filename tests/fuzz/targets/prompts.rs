//! Files of prompts. The first byte picks the name's ending, and the rest is the file.

#![no_main]

mod seeds;

use std::{env, fs, process};

use heterovdiff_wan::PromptList;

const FILES: [(&str, &str); 4] = [
    (
        "csv",
        "sep=;\nPrompts;;\nprompt;seed;negative\n\"a \"\"b\"\"\n\";1.234;c\nd;4,2E+01; e\n",
    ),
    ("tsv", "\tcaption\tseed\twidth\n0\ta\t'1,234.0\t832\n"),
    (
        "json",
        r#"{"seed": 1, "data": ["a", {"prompt": "\u00e9", "seed": -1, "negative": null}]}"#,
    ),
    (
        "txt",
        "prompt,seed\n# a\nb --d 1 <lora:c:1> (de:1.2) {f|g}\n",
    ),
];

fn samples() -> impl Iterator<Item = Vec<u8>> {
    (0..)
        .zip(FILES)
        .map(|(kind, (_, text))| [&[kind], text.as_bytes()].concat())
}

libfuzzer_sys::fuzz_target!(init: seeds::plant(samples()), |input: &[u8]| {
    let Some((&kind, bytes)) = input.split_first() else {
        return;
    };
    let (ending, _) = FILES[usize::from(kind) % FILES.len()];
    let path = env::temp_dir().join(format!("heterovdiff-fuzz-{}.{ending}", process::id()));
    fs::write(&path, bytes).unwrap();
    let outcome = PromptList::read(&path);
    fs::remove_file(path).unwrap();
    let messages = match outcome {
        Ok(list) => {
            assert!(!list.rows.is_empty() && list.rows.iter().all(|row| !row.text.is_empty()));
            list.warnings
        }
        Err(error) => vec![error.to_string()],
    };
    assert!(messages.iter().all(|message| !message.contains(char::is_control)));
});
