//! JSON and JSON Lines. Values stay slices of the text until they are needed, so an error knows its
//! line, a seed keeps its digits, and a long file costs no tree.

use std::fmt;

use serde::de::{self, Deserializer as _, MapAccess, SeqAccess, Visitor};
use serde_json::{Deserializer, value::RawValue};

use super::fields::{Draft, Field, check_names};
use super::rows::listed;
use super::{Rows, Seed, is_blank};
use crate::error::excerpt;
use crate::{Error, Result};

/// A list's values under empty names, or an object's under their keys, even those that repeat.
type Members<'a> = Vec<(String, &'a str)>;

/// The file is one list of rows, one object that holds such a list, or a row on each line. Tools
/// write the last under either ending.
pub(super) fn read<'a>(text: &'a str, rows: &mut Rows<'a>) -> Result<()> {
    let label = rows.label().to_owned();
    let invalid = |error| syntax_error(&label, text, &error);
    let values = Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut values = values.map(|value| value.map(RawValue::get).map_err(invalid));
    let Some(first) = values.next().transpose()? else {
        return Ok(());
    };
    let Some(second) = values.next() else {
        let items = match list_in(first, rows)? {
            Some(list) => members(list, rows)?,
            None => vec![(String::new(), first)],
        };
        return items.iter().try_for_each(|(_, item)| read_row(item, rows));
    };
    let second = second?;
    let mut all = [Ok(first), Ok(second)].into_iter().chain(values);
    all.try_for_each(|value| read_row(value?, rows))
}

/// With the text at that place, since "expected value" does not name a comment or a NaN.
fn syntax_error(label: &str, text: &str, error: &serde_json::Error) -> Error {
    let line = text
        .lines()
        .nth(error.line().saturating_sub(1))
        .unwrap_or_default();
    let near = &line[line.floor_char_boundary(error.column().saturating_sub(20))..];
    let near = excerpt(near.trim(), 40);
    Error::invalid(format!("{label} is not valid JSON: {error}, near `{near}`"))
}

/// The list of rows, unless the whole document is one row.
fn list_in<'a>(document: &'a str, rows: &mut Rows<'a>) -> Result<Option<&'a str>> {
    if !document.starts_with('{') {
        return Ok(document.starts_with('[').then_some(document));
    }
    let (lists, others): (Members<'_>, Members<'_>) = (members(document, rows)?.into_iter())
        .partition(|(key, value)| {
            let is_named = key.trim().eq_ignore_ascii_case("data");
            value.starts_with('[') && (is_named || Field::named(key) == Field::Prompt)
        });
    let is_row = (others.iter()).any(|(key, _)| Field::named(key) == Field::Prompt);
    let list = match (&lists[..], is_row) {
        ([], _) => return Ok(None),
        ([(_, list)], false) => *list,
        _ => {
            let prompts = (others.iter()).filter(|(key, _)| Field::named(key) == Field::Prompt);
            let keys = listed(lists.iter().chain(prompts).map(|(key, _)| key.as_str()));
            let why = format!("the prompts could be under any of {keys}; keep one of them");
            return Err(rows.place_of(document).error(why));
        }
    };
    for (key, _) in others {
        if Field::named(&key) != Field::Other {
            rows.pass_over(&format!("{key} outside the list"));
        }
    }
    Ok(Some(list))
}

fn read_row<'a>(value: &'a str, rows: &mut Rows<'a>) -> Result<()> {
    let place = rows.place_of(value);
    if !value.starts_with('{') {
        let text = text_of("a row that is no object", value).map_err(|why| place.error(why))?;
        return match is_blank(&text) {
            true => Ok(()),
            false => rows.push(place, text.trim().to_owned().into()),
        };
    }
    let members = members(value, rows)?;
    let keys = Vec::from_iter(members.iter().map(|(key, _)| key.as_str()));
    check_names(&keys, "key").map_err(|why| place.error(why))?;
    let mut draft = Draft::default();
    for (key, value) in members.iter().filter(|(_, value)| *value != "null") {
        let field = Field::named(key);
        if field == Field::Setting {
            rows.pass_over(key);
        }
        set(&mut draft, field, key, value).map_err(|why| rows.place_of(value).error(why))?;
    }
    rows.push(place, draft.finish().map_err(|why| place.error(why))?)
}

fn set<'a>(draft: &mut Draft<'a>, field: Field, key: &'a str, value: &str) -> Result<(), String> {
    let text = || text_of(&listed([key].into_iter()), value);
    match field {
        Field::Prompt => draft.set_prompt(key, &text()?),
        Field::Negative => draft.set_negative(key, &text()?),
        Field::Seed => match text().as_deref().unwrap_or(value) {
            blank if is_blank(blank) => Ok(()),
            number => draft.set_seed(key, Seed::from_field(number, '.')?),
        },
        Field::Setting | Field::Other => Ok(()),
    }
}

fn text_of(what: &str, value: &str) -> Result<String, String> {
    let found = match value.as_bytes()[0] {
        b'"' => "text with half of an escaped surrogate pair",
        b'[' => "a list",
        b'{' => "an object",
        b't' | b'f' | b'n' => value,
        _ => "a number",
    };
    serde_json::from_str(value).map_err(|_| format!("{what} must be text, not {found}"))
}

fn members<'a>(value: &'a str, rows: &Rows<'a>) -> Result<Members<'a>> {
    let members = Deserializer::from_str(value).deserialize_any(MemberVisitor);
    members.map_err(|error| {
        // Its own position counts from the start of `value`.
        let why = error.to_string();
        let why = why.split(" at line ").next().unwrap_or_default();
        rows.place_of(value).error(why)
    })
}

struct MemberVisitor;

impl<'a> Visitor<'a> for MemberVisitor {
    type Value = Members<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Members<'a>, A::Error> {
        gather(|| Ok(list.next_element()?.map(|value| (String::new(), value))))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Members<'a>, A::Error> {
        gather(|| object.next_entry())
    }
}

fn gather<'a, E: de::Error>(
    mut next: impl FnMut() -> Result<Option<(String, &'a RawValue)>, E>,
) -> Result<Members<'a>, E> {
    let mut members = Vec::new();
    while let Some((key, value)) = next()? {
        members.push((key, value.get()));
        super::check_count(members.len()).map_err(E::custom)?;
    }
    Ok(members)
}
