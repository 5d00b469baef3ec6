//! Plain text stays plain, with a warning where it looks like another tool's syntax.

use super::{generate, list};
use crate::support::*;

#[test]
fn another_tools_syntax_is_text_with_one_warning() {
    for (line, advice) in [
        ("# outdoor shots", "`# outdoor shots` looks like a comment"),
        ("#A cat that was set aside", "comment"),
        (
            "a cat --w 832 --d 1 --n blurry",
            "`--w 832` looks like another tool's option",
        ),
        ("```", "no part of the list"),
        ("Total", "no part of the list"),
        ("a cat --seed=4", "option"),
        ("a cat<lora:style:0.8>", "--lora"),
        ("a (red fur:1.2) cat", "weight"),
        ("a ((red)) cat", "weight"),
        ("a {red|blue} cat", "wildcard"),
        ("embedding:easynegative, a cat", "textual inversions"),
        ("Negative prompt: blurry", "--negative-prompt"),
        ("list.csv", "--prompts"),
    ] {
        let list = list(
            "p.txt",
            format!("a fox\n\n{}", format!("{line}\n").repeat(500)),
        )
        .unwrap();
        assert_eq!((list.rows.len(), &list.rows[1].text[..]), (501, line));
        assert_eq!(list.warnings.len(), 1, "{line}");
        assert_mentions(&list.warnings[0], &["p.txt, line 3 and 499 more", advice]);
    }
    for (text, advice) in [
        ("[\n\"a\"\n]", ".json"),
        ("{\"prompt\": \"a\"}", ".jsonl"),
        ("video,prompt\na.mp4,a", ".csv"),
        ("[prompt]\nwidth = 832", "TOML"),
    ] {
        let list = list("p.txt", text).unwrap();
        assert!(list.rows.iter().map(|row| &row.text).eq(text.lines()));
        assert_mentions(&list.warnings.concat(), &["line 1", advice]);
    }
}

#[test]
fn prose_gets_no_warning() {
    let prose = "[Close-up] A prompt, polite waiter holds a caption card\n\
                 #1 fan at gate #12, a #FF0000 scarf\n\
                 #sunset #beach waves\n\
                 A fox -- a red one -- waits--n one sees it --i think\n\
                 Widescreen (16:9), then (2.35:1), shot at dawn (time: 5:30) (aperture: 1.8) (f:2.0)\n\
                 A sign reads \"<3\" and {hello}; the score is (home 2:1) | night\n\
                 A lecture on word embedding: slides, negative space\n\
                 一只猫（橘色：很胖）在海边";
    let list = list("p.txt", prose).unwrap();
    assert_eq!((list.rows.len(), list.warnings), (8, vec![]));
}

#[test]
fn typed_prompts_get_the_warnings_too() {
    let flags =
        "--prompt a --prompt a<lora:x:0.8> --guidance 2 --negative-prompt (blur:1.4) -q -o v.y4m";
    generate(&Folder::new(), flags).warns(&[
        "warning: prompt 2: `<lora:x:0.8>`",
        "--lora",
        "warning: the negative prompt: `(blur:1.4)`",
    ]);
}
