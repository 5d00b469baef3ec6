//! CSV and TSV, as people type them and as spreadsheets save them.

use std::cmp::Reverse;

use csv::{ReaderBuilder, StringRecord};

use super::fields::{Draft, Field, check_names};
use super::{Place, PromptRow, Rows, Seed, is_blank};
use crate::Result;

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 20;
/// A row's cells take several times its bytes.
const MAX_LINE_BYTES: usize = 1 << 20;
/// What a spreadsheet saves in place of text that it took for a formula, such as `-blurry`.
const FORMULA_ERRORS: [&str; 6] = ["#NAME?", "#REF!", "#VALUE!", "#N/A", "#ERROR!", "#DIV/0!"];
/// What R, pandas and databases write for a cell with no value.
const MISSING_VALUES: [&str; 6] = ["NA", "N/A", "NULL", "None", "NaN", "\\N"];
const QUOTING: &str = "put the whole cell in double quotes, and double any quote inside it";

/// A row that is not empty.
struct Record<'a> {
    cells: StringRecord,
    /// As it stands in the file.
    raw: &'a str,
}

struct Header {
    names: StringRecord,
    fields: Vec<Field>,
    delimiter: u8,
}

/// `usual` is the delimiter that the file's name promises.
pub(super) fn read<'a>(text: &'a str, usual: u8, rows: &mut Rows<'a>) -> Result<()> {
    if let Some(line) = text.lines().find(|line| line.len() > MAX_LINE_BYTES) {
        return Err(rows.place_of(line).error("a line may have up to 1 MiB"));
    }
    let (text, stated) = without_sep_line(text);
    let delimiters = stated.map_or([&[usual], &DELIMITERS[..]].concat(), |one| vec![one]);
    let Some((delimiter, titles)) = find_header(text, &delimiters) else {
        return Ok(());
    };
    let mut records = records(text, delimiter).skip(titles);
    let first = records.next().expect("`find_header` saw it");
    let place = rows.place_of(first.raw);
    let header = Header::new(&first, delimiter).map_err(|why| place.error(why))?;
    if titles > 0 {
        rows.warn(
            place,
            "this is the header, so the rows above it are not read",
        );
    }
    records.try_for_each(|record| {
        let place = rows.place_of(record.raw);
        match header.read_row(&record, place, rows) {
            Ok(row) => row.map_or(Ok(()), |row| rows.push(place, row)),
            Err(why) => Err(place.error(why)),
        }
    })
}

/// Excel takes a first line such as `sep=;` for the delimiter.
fn without_sep_line(text: &str) -> (&str, Option<u8>) {
    let (first, rest) = text.split_once('\n').unwrap_or((text, ""));
    match first.trim_start_matches('"').as_bytes() {
        [b's', b'e', b'p', b'=', delimiter, ..] if delimiter.is_ascii() => (rest, Some(*delimiter)),
        _ => (text, None),
    }
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = Record<'_>> {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    let mut reader = builder.from_reader(text.as_bytes());
    let next = move || {
        let (start, mut cells) = (reader.position().byte(), StringRecord::new());
        let is_read = reader.read_record(&mut cells);
        let raw = text[start as usize..reader.position().byte() as usize].trim_matches('\n');
        (is_read.expect("rows of any length are read from text in memory"))
            .then_some(Record { cells, raw })
    };
    std::iter::from_fn(next).filter(|record| !record.cells.iter().all(is_blank))
}

/// The delimiter, and how many rows stand above the header. A title may itself be "Prompts", so the
/// header is the row with the most names, and then one without that word. If none names a prompt, it is the first row.
fn find_header(text: &str, delimiters: &[u8]) -> Option<(u8, usize)> {
    let candidates = delimiters.iter().flat_map(|&delimiter| {
        let first = records(text, delimiter).take(MAX_TITLE_ROWS + 1);
        first.enumerate().map(move |(above, Record { cells, .. })| {
            let fields = Vec::from_iter(cells.iter().map(Field::named));
            let known = fields.iter().filter(|field| field.is_read()).count();
            let named = cells.iter().filter(|cell| !is_blank(cell)).count();
            let is_plural = cells
                .iter()
                .any(|cell| cell.trim().eq_ignore_ascii_case("prompts"));
            let fit = (known, named, cells.len(), !is_plural);
            let fit = fields.contains(&Field::Prompt).then_some(fit);
            ((Reverse(fit), above, Reverse(named)), (delimiter, above))
        })
    });
    Some(candidates.min_by_key(|(rank, _)| *rank)?.1)
}

/// A cell's text.
struct Cell<'a> {
    text: &'a str,
    /// Whether it starts with a space and has no quotes, as the rest of a sentence would.
    continues: bool,
}

impl Record<'_> {
    /// `csv` reads a misplaced quote without complaint, even if that swallows the rows below. So each
    /// cell is held against the bytes that it came from.
    fn checked_cells(&self, delimiter: u8) -> Result<Vec<Cell<'_>>, String> {
        let is_padding = |c: char| c.is_whitespace() && c != char::from(delimiter);
        let (mut rest, mut cells) = (self.raw, Vec::new());
        for cell in &self.cells {
            let (mut text, mut continues) = (cell.trim(), false);
            if let Some(inside) = rest.strip_prefix('"') {
                let closed = inside.strip_prefix(&cell.trim_end().replace('"', "\"\""));
                let closed = closed.and_then(|after| after.trim_start().strip_prefix('"'));
                let unclosed = || format!("a quote is not closed where its cell ends; {QUOTING}");
                rest = closed.ok_or_else(unclosed)?.trim_start_matches(is_padding);
            } else {
                rest = rest.get(cell.len()..).unwrap_or_default();
                match text.strip_prefix('"') {
                    // As people type it: `42, "a fox"`.
                    Some(inside) => {
                        let whole = inside.strip_suffix('"').filter(|text| !text.contains('"'));
                        text = whole.ok_or("a space stands before an opening quote; remove it")?;
                    }
                    None => continues = cell.starts_with(' ') && !text.is_empty(),
                }
            }
            cells.push(Cell { text, continues });
            rest = rest.strip_prefix(char::from(delimiter)).unwrap_or(rest);
        }
        Ok(cells)
    }
}

impl Header {
    fn new(record: &Record<'_>, delimiter: u8) -> Result<Self, String> {
        let fields = Vec::from_iter(record.cells.iter().map(Field::named));
        check_names(&Vec::from_iter(&record.cells), "column").map_err(|why| {
            match fields.contains(&Field::Prompt) {
                true => why,
                false => format!("{why}; add a header, or end a plain list's name in .txt"),
            }
        })?;
        record.checked_cells(delimiter)?;
        Ok(Self {
            names: record.cells.clone(),
            fields,
            delimiter,
        })
    }

    /// `None` for the header again, as in files that were joined.
    fn read_row<'a>(
        &self,
        record: &Record<'_>,
        place: Place<'a>,
        rows: &mut Rows<'a>,
    ) -> Result<Option<PromptRow>, String> {
        let cells = record.checked_cells(self.delimiter)?;
        let columns = || (self.names.iter().zip(&self.fields)).zip(&cells);
        let is_name = |name: &str, cell: &Cell<'_>| name.trim().eq_ignore_ascii_case(cell.text);
        if columns().all(|((name, _), cell)| is_name(name, cell)) {
            return Ok(None);
        }
        let is_heading = |cell: &&Cell<'_>| {
            Field::named(cell.text).is_read() || self.names.iter().any(|name| is_name(name, cell))
        };
        let headings = cells
            .iter()
            .filter(|cell| !is_blank(cell.text))
            .filter(is_heading);
        let headings = Vec::from_iter(headings.map(|cell| Field::named(cell.text)));
        if headings.len() > 1 && headings.contains(&Field::Prompt) {
            return Err("this is a second header, with other columns than the first".into());
        }
        if let Some(doubt) = self.check_alignment(&cells)? {
            rows.warn(place, doubt);
        }
        let mut draft = Draft::default();
        for ((name, field), Cell { text, .. }) in columns().filter(|(_, cell)| !is_blank(cell.text))
        {
            let is_missing = MISSING_VALUES
                .iter()
                .any(|word| word.eq_ignore_ascii_case(text));
            if is_missing && matches!(field, Field::Prompt | Field::Negative) {
                let doubt =
                    "a word such as NA or NULL is read as text; for no value, leave the cell empty";
                rows.warn(place, doubt);
            }
            match field {
                _ if field.is_read() && FORMULA_ERRORS.contains(text) => {
                    return Err(format!(
                        "{text} is a spreadsheet's error; format the cell as text, and enter it again"
                    ));
                }
                Field::Prompt => draft.set_prompt(name, text)?,
                Field::Negative => draft.set_negative(name, text)?,
                Field::Seed => {
                    // Spreadsheets turn to semicolons where the comma is the decimal mark.
                    let decimal_mark = if self.delimiter == b';' { ',' } else { '.' };
                    let seed = Seed::from_field(text, decimal_mark)?;
                    if seed.looks_rounded() {
                        let doubt = "the seed has only zeros after 15 digits, as if a spreadsheet \
                                     had rounded it";
                        rows.warn(place, doubt);
                    }
                    draft.set_seed(name, seed)?;
                }
                Field::Setting => rows.pass_over(name),
                Field::Other => {}
            }
        }
        draft.finish().map(Some)
    }

    /// Refuses a row whose cells have plainly left their columns, and doubts one that may have.
    fn check_alignment(&self, cells: &[Cell<'_>]) -> Result<Option<&'static str>, String> {
        let is_named = |column| self.names.get(column).is_some_and(|name| !is_blank(name));
        let is_text = |column| {
            matches!(
                self.fields.get(column),
                Some(Field::Prompt | Field::Negative)
            )
        };
        let is_spaced = self.names.iter().any(|name| name.starts_with(' '));
        let is_split = !is_spaced
            && (1..cells.len()).any(|column| {
                let is_seed = self.fields.get(column) == Some(&Field::Seed);
                is_text(column - 1) && cells[column].continues && !is_seed
            });
        // A leading column of row numbers often has no name.
        let mut after_index = (0..cells.len()).skip_while(|&column| !is_named(column));
        let is_stray = |&column: &usize| !is_named(column) && !is_blank(cells[column].text);
        let (found, expected) = (cells.len(), self.names.len());
        let mut advice = format!("if text holds {:?}, {QUOTING}", char::from(self.delimiter));
        if expected == 1 {
            // Where lists have semicolons, a spreadsheet saves one column with its commas bare.
            advice += "; or add a first line sep=;";
        }
        match after_index.find(is_stray) {
            stray if found > expected && (stray.is_some() || is_split) => Err(format!(
                "the row has {found} cells and the header {expected}; {advice}"
            )),
            Some(column) => Err(format!(
                "column {} has a value and no name; name it, or {advice}",
                column + 1
            )),
            None if is_split => Ok(Some(
                "a cell starts with a space, as if an unquoted comma had split the text before it",
            )),
            None if (found..expected).any(is_named) => Ok(Some(
                "the row has fewer cells than the header, so its last columns count as empty",
            )),
            None => Ok(None),
        }
    }
}
