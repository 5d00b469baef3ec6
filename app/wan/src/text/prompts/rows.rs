//! Gathers the rows that a reader finds, and words its errors and warnings.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use super::{LINE_ENDS, PromptList, PromptRow, check_count, check_length, syntax_warnings};
use crate::error::excerpt;
use crate::{Error, Result};

/// The most fields that a message lists.
pub(super) const MAX_LISTED: usize = 8;

/// A byte of the file's text. Its line is counted only if a message needs it.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    label: &'a str,
    before: &'a str,
}

impl Place<'_> {
    pub(super) fn error(self, why: impl Display) -> Error {
        Error::invalid(format!("{self}: {why}"))
    }
}

impl Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.before.split(LINE_ENDS).count();
        write!(f, "{}, line {line}", self.label)
    }
}

pub(super) struct Rows<'a> {
    label: &'a str,
    text: &'a str,
    rows: Vec<PromptRow>,
    /// Where each row starts.
    starts: Vec<usize>,
    /// The first place of each kind.
    doubts: Vec<(Place<'a>, &'static str)>,
    unread: BTreeSet<String>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(label: &'a str, text: &'a str) -> Self {
        Self {
            label,
            text,
            rows: Vec::new(),
            starts: Vec::new(),
            doubts: Vec::new(),
            unread: BTreeSet::new(),
        }
    }

    pub(super) fn label(&self) -> &str {
        self.label
    }

    /// Where `part`, a slice of the file's text, starts.
    pub(super) fn place_of(&self, part: &str) -> Place<'a> {
        self.place_at(part.as_ptr().addr() - self.text.as_ptr().addr())
    }

    fn place_at(&self, offset: usize) -> Place<'a> {
        let (label, before) = (self.label, &self.text[..offset]);
        Place { label, before }
    }

    pub(super) fn push(&mut self, place: Place<'a>, row: PromptRow) -> Result<()> {
        check_length(place, &row.text)?;
        let negative = row.negative.as_deref().unwrap_or_default();
        check_length(format_args!("{place}: the negative prompt"), negative)?;
        self.rows.push(row);
        self.starts.push(place.before.len());
        check_count(self.rows.len()).map_err(|why| Error::invalid(format!("{}: {why}", self.label)))
    }

    pub(super) fn warn(&mut self, place: Place<'a>, doubt: &'static str) {
        if self.doubts.iter().all(|&(_, earlier)| earlier != doubt) {
            self.doubts.push((place, doubt));
        }
    }

    /// Notes a field that looks as if it should change the video, and does not.
    pub(super) fn pass_over(&mut self, field: &str) {
        if self.unread.len() <= MAX_LISTED {
            self.unread.insert(excerpt(field.trim(), 40));
        }
    }

    pub(super) fn finish(self) -> Result<PromptList> {
        let label = self.label;
        ensure!(!self.rows.is_empty(), "{label} holds no prompt");
        let doubts = self.doubts.iter();
        let mut warnings = Vec::from_iter(doubts.map(|(place, doubt)| format!("{place}: {doubt}")));
        if !self.unread.is_empty() {
            warnings.push(format!(
                "{label}: ignoring {}; a row sets only its prompt, seed and negative_prompt, and \
                 flags set the rest",
                listed(self.unread.iter().map(String::as_str))
            ));
        }
        let texts = self
            .rows
            .iter()
            .zip(&self.starts)
            .flat_map(|(row, &start)| {
                let (place, texts) = (self.place_at(start), [&row.text].into_iter());
                (texts.chain(&row.negative)).map(move |text| (place, text.as_str()))
            });
        warnings.extend(syntax_warnings(texts));
        let rows = self.rows;
        Ok(PromptList { rows, warnings })
    }
}

/// Names from a file, made fit for a message.
pub(super) fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let quoted = |name: &str| format!("`{}`", excerpt(name.trim(), 40));
    let mut first = Vec::from_iter(names.by_ref().take(MAX_LISTED).map(quoted));
    first.extend(names.next().map(|_| "...".to_owned()));
    first.join(", ")
}
