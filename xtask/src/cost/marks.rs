//! Puts the model's tables and figures into the marked places of a page.
//!
//! A table lies between two lines of `<!-- name -->`. A figure in prose is written
//! `<!--key-->0.12<!---->`, and keeps the decimals and the `%` that it has. It must not start a
//! line, where Markdown would end the paragraph.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

const END: &str = "<!---->";

pub fn fill_table(page: &str, name: &str, table: &str) -> anyhow::Result<String> {
    let mark = format!("<!-- {name} -->\n");
    let parts = page.split_once(&mark).and_then(|(before, rest)| {
        let (_, after) = rest.split_once(&mark)?;
        Some([before, &mark, table, &mark, after].concat())
    });
    parts.with_context(|| format!("it lacks its two `{name}` marks"))
}

pub fn fill_figures(page: &str, figures: &BTreeMap<String, f64>) -> anyhow::Result<String> {
    let mut pieces = page.split("<!--");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    while let Some(piece) = pieces.next() {
        let Some((key, old)) = piece.split_once("-->").filter(|_| !piece.starts_with(' ')) else {
            filled += &format!("<!--{piece}");
            continue;
        };
        let value = figures.get(key);
        let value = value.with_context(|| format!("the model has no figure `{key}`"))?;
        ensure!(!filled.ends_with('\n'), "`{key}` starts a line");
        let number = old.trim_end_matches('%');
        let after = pieces.next().and_then(|piece| piece.strip_prefix("-->"));
        let after = after.filter(|_| number.parse::<f64>().is_ok());
        let after = after.with_context(|| format!("`{key}` needs a number and then `{END}`"))?;
        let decimals = number.split_once('.').map_or(0, |(_, digits)| digits.len());
        let (value, percent) = match old.ends_with('%') {
            true => (100.0 * value, "%"),
            false => (*value, ""),
        };
        filled += &format!("<!--{key}-->{value:.decimals$}{percent}{END}{after}");
    }
    Ok(filled)
}

/// Fails at the first line in which `found` is not `wanted`.
pub fn compare(found: &str, wanted: &str) -> anyhow::Result<()> {
    let lines = |text| str::split(text, '\n').map(Some).chain([None]);
    for (number, (found, wanted)) in (1..).zip(lines(found).zip(lines(wanted))) {
        let shown = |line: Option<&str>| line.unwrap_or("nothing").to_owned();
        ensure!(
            found == wanted,
            "line {number} has\n  {}\nwhere the model gives\n  {}",
            shown(found),
            shown(wanted)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "A block takes <!--block-->0.43<!----> s, at <!--share-->59%<!---->.\n\
                        <!-- table -->\n| 432 |\n<!-- table -->\n";

    fn check(page: &str, block: f64, table: &str) -> String {
        let figures = BTreeMap::from([("block".into(), block), ("share".into(), 0.591)]);
        let filled =
            fill_table(page, "table", table).and_then(|page| fill_figures(&page, &figures));
        let outcome = filled.and_then(|filled| compare(page, &filled));
        outcome
            .err()
            .map_or(String::new(), |error| error.to_string())
    }

    #[test]
    fn a_stale_figure_or_table_fails() {
        assert_eq!(check(PAGE, 0.432, "| 432 |\n"), "");
        let stale = check(PAGE, 0.436, "| 432 |\n");
        assert!(stale.contains("line 1") && stale.contains("-->0.44<!---->"));
        assert!(check(PAGE, 0.432, "| 433 |\n").contains("line 3"));
        assert!(check(&PAGE.replace("59%", "77%"), 0.432, "| 432 |\n").contains("59%"));
    }

    #[test]
    fn a_broken_mark_fails() {
        for (from, to, words) in [
            ("<!--block-->", "<!--blocks-->", "no figure `blocks`"),
            ("0.43<!---->", "0.43", "needs a number"),
            ("0.43", "fast", "needs a number"),
            ("takes ", "takes\n", "starts a line"),
            ("|\n<!-- table -->", "|", "two `table` marks"),
        ] {
            let refusal = check(&PAGE.replace(from, to), 0.432, "| 432 |\n");
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
