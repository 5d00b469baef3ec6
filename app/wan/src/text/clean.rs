//! Upstream's cleaning of a prompt: ftfy's character fixes, HTML entities, then whitespace.

use std::iter::once;

use html_escape::decode_html_entities;
use unicode_normalization::UnicodeNormalization;

/// What Windows-1252 puts where Unicode has the controls U+0080 to U+009F.
const WINDOWS_1252: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";
/// ftfy repeats its fixes until nothing changes. Only nested entities need a third round.
const MAX_ROUNDS: usize = 8;

/// The text that the tokenizer sees. Unlike upstream, it leaves mis-decoded UTF-8 (`Ã©`) and
/// entities with no semicolon as they are.
#[must_use]
pub fn clean_prompt(prompt: &str) -> String {
    let may_be_html = prompt.contains('<');
    let mut text = prompt.to_owned();
    for _ in 0..MAX_ROUNDS {
        let fixed = if may_be_html {
            fix_characters(&text)
        } else {
            fix_characters(&decode_html_entities(&text))
        };
        if std::mem::replace(&mut text, fixed) == text {
            break;
        }
    }
    let text = decode_html_entities(&text);
    let text = decode_html_entities(&text);
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn fix_characters(text: &str) -> String {
    let mut fixed = String::with_capacity(text.len());
    let mut rest = text.chars();
    while let Some(c) = rest.next() {
        match c {
            '\u{1b}' => rest = after_terminal_escape(rest.as_str()).chars(),
            '\0'..='\u{8}' | '\u{b}' | '\u{e}'..='\u{1f}' | '\u{7f}' => {}
            '\u{206a}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffc}' => {}
            '\u{80}'..='\u{9f}' => fixed.extend(WINDOWS_1252.chars().nth(c as usize - 0x80)),
            '\u{2bc}' | '\u{2018}'..='\u{201b}' => fixed.push('\''),
            '\u{201c}'..='\u{201f}' => fixed.push('"'),
            'ﬅ' => fixed.push_str("ſt"),
            // Latin ligatures, then full-width and half-width forms.
            'Ĳ' | 'ĳ' | 'ŉ' | 'Ǆ'..='ǌ' | 'Ǳ'..='ǳ' | 'ﬀ'..='ﬆ' | '\u{ff01}'..='\u{ffef}' =>
            {
                fixed.extend(once(c).nfkc());
            }
            _ => fixed.push(c),
        }
    }
    fixed.nfc().collect()
}

/// Skips the `[1;31m` that follows an escape character in text copied from a terminal.
fn after_terminal_escape(text: &str) -> &str {
    let skip = || {
        let arguments = text.strip_prefix('[')?;
        let command = arguments.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        command.strip_prefix(|c: char| c.is_ascii_alphabetic())
    };
    skip().unwrap_or(text)
}
