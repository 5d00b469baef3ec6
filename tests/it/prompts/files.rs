//! JSON and tables give the same rows however they are saved, or an error that names the cause.

use heterovdiff::wan::{MAX_PROMPTS, Seed, read_prompts};
use heterovdiff_reference::Rng;
use serde_json::json;

use super::list;
use crate::support::*;

type Row = (String, Option<Seed>, Option<String>);

const CSV: &str = "prompt,seed,negative_prompt\n\
                   \"a \"\"red\"\" fox, running\",1234567,blurry\n\
                   \"雪\nat night\",,\n\
                   a cat,-1,\n";

fn expected() -> Vec<Row> {
    let fox = (
        "a \"red\" fox, running",
        Some(Seed::Fixed(1_234_567)),
        Some("blurry"),
    );
    let rows = [
        fox,
        ("雪\nat night", None, None),
        ("a cat", Some(Seed::Random), None),
    ];
    (rows.map(|(text, seed, negative)| (text.into(), seed, negative.map(String::from)))).into()
}

#[track_caller]
fn rows(name: &str, bytes: impl AsRef<[u8]>) -> (Vec<Row>, Vec<String>) {
    let list = list(name, bytes).unwrap();
    let rows = list
        .rows
        .into_iter()
        .map(|row| (row.text, row.seed, row.negative));
    (rows.collect(), list.warnings)
}

#[test]
fn every_saving_of_a_table_gives_the_same_rows() {
    let with = |delimiter: &str| {
        CSV.replace(',', delimiter)
            .replace(&format!("fox{delimiter}"), "fox,")
    };
    let utf16 = format!("\u{feff}{}", with("\t").replace('\n', "\r\n"));
    let (header, body) = CSV.split_once('\n').unwrap();
    let texts = [
        CSV.into(),
        CSV.replace('\n', "\r"),
        CSV.replace("1234567", "1.2345670E+06"),
        with(";").replace("1234567", "1.234.567"),
        format!("\u{feff}sep=|\n{}\u{1a}", with("|")),
        format!("\n,,\n Caption ,SEED,Negative Prompt,,\n,,\n{body}\n,,,,\n"),
        CSV.replace("1234567", "\"1,234,567\"")
            .replace("-1", "-1.0"),
        CSV.replace(",1234567,blurry", " , 1234567.0 , \"blurry\""),
        CSV.replace("a cat", &format!("\u{feff}{header}\na cat")),
        ",video,negative_prompt,prompt,seed,caption\n\
         0,a.mp4,blurry,\"a \"\"red\"\" fox, running\",1234567,\n\
         1,b.mp4,,,,\"雪\nat night\"\n\
         2,c.mp4,,a cat,-1,a cat"
            .into(),
    ];
    let mut files = Vec::from_iter(texts.map(|text: String| ("p.csv", text.into_bytes())));
    files.push((
        "p.TSV",
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ));
    files.push(("p.Csv", with("\t").into()));
    for (name, bytes) in files {
        let shown = String::from_utf8_lossy(&bytes);
        assert_eq!(rows(name, &bytes), (expected(), vec![]), "{shown}");
    }
    let lone = rows("p.csv", "sep=;\nPrompts\nMay\nprompt\na, b").0;
    assert_eq!(lone, [("a, b".into(), None, None)]);
    let (titled, warnings) = rows(
        "p.csv",
        format!("Prompts;;\nMay, week 2;;\n\n{}", with(";")),
    );
    assert_eq!(titled, expected());
    assert_mentions(
        &warnings.concat(),
        &["line 4", "rows above it are not read"],
    );
}

#[test]
fn every_layout_of_json_gives_the_same_rows() {
    let items = json!([
        { "prompt": "a \"red\" fox, running", "seed": 1234567.0, "negative_prompt": "blurry" },
        "雪\nat night",
        { "Caption": "a cat", "prompt_en": "a cat", "seed": "-1", "negative": null, "dimension": ["color"] },
    ]);
    let lines = String::from_iter(
        items
            .items()
            .iter()
            .map(|item| format!("\u{feff}{item}\r\n\n")),
    );
    for (name, text) in [
        ("p.json", items.to_string()),
        (
            "p.JSON",
            format!("{:#}", json!({ "data": items, "author": "" })),
        ),
        ("p.json", json!({ "prompts": items }).to_string()),
        ("p.jsonl", lines.clone()),
        ("p.json", lines),
    ] {
        assert_eq!(rows(name, &text), (expected(), vec![]), "{text}");
    }
    let largest = r#"{"prompt": "a", "seed": 18446744073709551615, "negative_prompt": ""}"#;
    let row = ("a".into(), Some(Seed::Fixed(u64::MAX)), Some(String::new()));
    assert_eq!(rows("p.json", largest).0, [row]);
    let folder = Folder::new();
    let texts = read_prompts(folder.write("p.json", items.to_string())).unwrap();
    assert!(
        texts
            .into_iter()
            .eq(expected().into_iter().map(|row| row.0))
    );
}

#[test]
fn an_ambiguous_file_is_refused_with_its_line() {
    let tables = [
        (
            "prompt,caption\na,a\nb,c",
            "line 3: `prompt` and `caption` differ",
        ),
        (
            "id;text\n1;a",
            "line 1: there is no column `prompt` or `caption`, only `id`, `text`",
        ),
        ("a fox\na cat", "add a header"),
        (
            "prompt,seed,Seed\na,1,1",
            "line 1: the column `Seed` is repeated",
        ),
        (
            "prompt\n\n\na fox, running",
            "line 4: the row has 2 cells and the header 1",
        ),
        (
            "prompt,negative\na fox, running,",
            "line 2: the row has 3 cells",
        ),
        (
            "prompt,,\na fox,running,",
            "line 2: column 2 has a value and no name",
        ),
        (
            "prompt\n\"a\nb\"\n\"a fox\na cat",
            "line 4: a quote is not closed",
        ),
        (
            "prompt\n\"a fox\n\"a cat\"",
            "line 2: a quote is not closed",
        ),
        (
            "prompt\n\"Stop\" says a sign",
            "line 2: a quote is not closed",
        ),
        (
            "seed,prompt,negative\n1, \"a, b\"",
            "line 2: a space stands before",
        ),
        ("prompt,seed\n,7", "line 2: the prompt is empty"),
        (
            "prompt,negative\na,#NAME?",
            "line 2: #NAME? is a spreadsheet's error",
        ),
        (
            "prompt,seed\na,1.23E+15",
            "line 2: the seed 1.23E+15 may have been rounded",
        ),
        ("prompt;seed\na;1,23E+15", "may have been rounded"),
        ("prompt,seed\na,9007199254740992.0", "rounded as a float"),
        ("prompt,seed\na,1.234", "may be 1234 or have three decimals"),
        ("prompt;seed\na;42.000", "may be 42000"),
        ("prompt,seed\na,4.5", "the seed 4.5 is not valid"),
        ("prompt,seed\na,4.25e1", "the seed 4.25e1 is not valid"),
        ("prompt,seed\na,-2", "the seed -2 is not valid"),
        ("prompt,seed\na,18446744073709551616", "is not valid"),
        ("prompt,seed\n", "holds no prompt"),
    ];
    let documents = [
        (
            "[\n{\"prompt\": \"a\",\n\"caption\": \"b\"}]",
            "line 3: `prompt` and `caption` differ",
        ),
        (
            "[\"a\",\n{\"prompt\": \"a\", \"prompt\": \"b\"}]",
            "line 2: the key `prompt` is repeated",
        ),
        (
            "{\"prompt\": \"a\"}\n{\"text\": \"b\"}",
            "line 2: there is no key `prompt` or `caption`, only `text`",
        ),
        (
            "{\"data\": [\"a\"], \"prompts\": [\"b\"]}",
            "any of `data`, `prompts`",
        ),
        (
            "{\"data\": [\"a\"], \"data\": [\"b\"]}",
            "any of `data`, `data`",
        ),
        (
            "[\"a\", \"blurry\"]\n[\"b\", \"dark\"]",
            "line 1: a row that is no object must be text, not a list",
        ),
        ("[{\"prompt\": 7}]", "`prompt` must be text, not a number"),
        (
            "[{\"prompt\": \"a\", \"seed\": 1e15}]",
            "may have been rounded",
        ),
        (
            "[{\"prompt\": \"a\", \"seed\": true}]",
            "the seed true is not valid",
        ),
        (
            "[\n\"a\"\n\"b\"]",
            "not valid JSON: expected `,` or `]` at line 3 column 1, near `\"b\"]`",
        ),
        ("[]", "holds no prompt"),
    ];
    for (name, cases) in [("p.csv", &tables[..]), ("p.json", &documents)] {
        for (text, cause) in cases {
            let message = list(name, text).expect_err(text).to_string();
            assert_mentions(&message, &[name, cause]);
        }
    }
    let many = json!(vec!["a"; MAX_PROMPTS + 1]).to_string();
    assert_mentions(
        &list("p.json", many).unwrap_err().to_string(),
        &["up to 100000 prompts"],
    );
}

#[test]
fn each_doubt_gets_one_warning() {
    let settings =
        json!({ "caption": "a", "width": 832, "num_inference_steps": 3, "video_path": "a.mp4" });
    let settings = json!({ "seed": 1, "data": [settings, settings] }).to_string();
    for (name, text, doubt) in [
        (
            "p.json",
            &settings[..],
            "ignoring `num_inference_steps`, `seed outside the list`, `width`;",
        ),
        (
            "p.csv",
            "prompt,Negative promt,fps\na,b,\nc,d,",
            "ignoring `Negative promt`;",
        ),
        (
            "p.csv",
            "prompt,seed\na,1\nb\nc",
            "line 3: the row has fewer cells",
        ),
        (
            "p.csv",
            "prompt,negative\na fox, running\na, b",
            "line 2: a cell starts with a space",
        ),
        (
            "p.csv",
            "prompt,seed\na,1234567890123450000\nb,1",
            "line 2: the seed has only zeros",
        ),
    ] {
        let (rows, warnings) = rows(name, text);
        assert!(rows.len() >= 2 && warnings.len() == 1, "{warnings:?}");
        assert_mentions(&warnings[0], &[name, doubt]);
    }
}

/// Text made of the formats' own marks comes back whole if it is quoted, and never panics if not.
#[test]
fn any_text_survives_its_quoting() {
    let pieces = [
        "\"", ",", ";", "\t", "\n", " ", "é", "[", "{", "}", "]", ":", "1", "prompt", "\\",
    ];
    let mut rng = Rng::new(20);
    for _ in 0..60 {
        let mut piece = |_| pieces[rng.bits() as usize % pieces.len()];
        let noise = String::from_iter((0..12).map(&mut piece));
        let text = format!("a{noise}z");
        let table = format!("seed,prompt\n7,\"{}\"", text.replace('"', "\"\""));
        assert_eq!(rows("p.csv", table).0, [(text, Some(Seed::Fixed(7)), None)]);
        for (name, text) in [
            ("p.csv", format!("prompt,seed\n{noise}")),
            ("p.json", noise),
        ] {
            if let Err(error) = list(name, text) {
                assert_eq!(error.to_string().lines().count(), 1);
            }
        }
    }
}

#[test]
fn joined_tables_and_words_for_no_value_are_not_misread_silently() {
    let joined = "prompt,negative\na fox,blurry\nnegative,prompt\nrain,a cat";
    let refusal = list("p.csv", joined).err().unwrap().to_string();
    assert_mentions(&refusal, &["line 3", "second header"]);
    let (_, warnings) = rows("p.csv", "prompt,neg\na fox,NA");
    assert_mentions(&warnings.concat(), &["line 2", "read as text"]);
    let (_, warnings) = rows("p.json", r#"[{"prompt": "a fox", "params": {"seed": 5}}]"#);
    assert_mentions(&warnings.concat(), &["ignoring `params`"]);
}
