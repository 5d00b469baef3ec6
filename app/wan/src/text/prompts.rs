//! Files of prompts, and the limits on prompts.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::clean_prompt;
use crate::files::decode_text;
use crate::{Error, Result};

/// The most prompts in one job.
pub const MAX_PROMPTS: usize = 100_000;
/// The longest prompt, in UTF-8. The model reads its first 511 tokens.
pub const MAX_PROMPT_BYTES: usize = 64 << 10;
const MAX_FILE_BYTES: u64 = 64 << 20;
const LINE_ENDS: [char; 6] = ['\n', '\r', '\u{c}', '\u{85}', '\u{2028}', '\u{2029}'];

/// Reads one prompt from each line that is not blank, in UTF-8, UTF-16 or UTF-32 with any line
/// ends. `path` may be a pipe.
///
/// # Errors
/// If the file is not text, holds no prompt, or passes a limit.
pub fn read_prompts(path: impl AsRef<Path>) -> Result<Vec<String>> {
    let label = path.as_ref().display().to_string();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io(&label, cause))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        bail!("{label} is over {limit} MiB, the limit for prompts");
    }
    let text = decode_text(&label, &bytes)?.replace("\r\n", "\n");
    let mut prompts = Vec::new();
    for (number, line) in (1..).zip(text.split(LINE_ENDS)) {
        // Joining files leaves byte-order marks inside, and DOS ends a file with U+001A.
        let line =
            line.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{1a}'));
        check_length(format_args!("{label}, line {number}"), line)?;
        if !is_blank(line) {
            prompts.push(line.to_owned());
            check_count(prompts.len()).map_err(|why| Error::invalid(format!("{label}: {why}")))?;
        }
    }
    if prompts.is_empty() {
        bail!("{label} holds no prompt");
    }
    Ok(prompts)
}

fn is_blank(line: &str) -> bool {
    let is_invisible = |c| matches!(c, ' ' | '\u{200b}'..='\u{200f}' | '\u{2060}');
    line.is_empty()
        || !line.starts_with(char::is_alphanumeric) && clean_prompt(line).chars().all(is_invisible)
}

pub(super) fn check_count(prompts: usize) -> Result<()> {
    if prompts > MAX_PROMPTS {
        bail!("a job may have up to {MAX_PROMPTS} prompts; split this one");
    }
    Ok(())
}

pub(super) fn check_length(what: impl std::fmt::Display, prompt: &str) -> Result<()> {
    let bytes = prompt.len();
    if bytes > MAX_PROMPT_BYTES {
        bail!("{what} has {bytes} bytes, and the limit for a prompt is {MAX_PROMPT_BYTES}");
    }
    Ok(())
}
