//! Seeds, as people type them and as spreadsheets save them.

use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::compiled;
use crate::error::excerpt;

const RANGE: &str = "a seed is a whole number from 0 to 18446744073709551615, or -1 to draw one";
/// A spreadsheet keeps this many digits of a number, and writes zeros for the rest.
const SPREADSHEET_DIGITS: usize = 15;

/// What is asked of a video's noise. It is written as a number.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "i128", into = "i128")]
pub enum Seed {
    Fixed(u64),
    /// -1: whoever makes the video draws one.
    Random,
}

impl TryFrom<i128> for Seed {
    type Error = &'static str;

    fn try_from(number: i128) -> Result<Self, Self::Error> {
        match number {
            -1 => Ok(Self::Random),
            _ => number.try_into().map(Self::Fixed).or(Err(RANGE)),
        }
    }
}

impl From<Seed> for i128 {
    fn from(seed: Seed) -> Self {
        match seed {
            Seed::Fixed(seed) => seed.into(),
            Seed::Random => -1,
        }
    }
}

impl FromStr for Seed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<i128>().or(Err(RANGE))?.try_into()
    }
}

/// Digits, alone or in groups, and perhaps a fraction of zeros. `'42` and `="42"` keep a
/// spreadsheet from rounding.
static WHOLE_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let grouped = |mark| format!("[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{2,3}})*{mark}[0-9]{{3}}");
    let groups = [",", r"\.", r"[\s'’_]"].map(grouped).join("|");
    let pattern = format!(r#"^(?:'|=")?([-−+]?)({groups}|[0-9]+)([.,]0*)?"?$"#);
    compiled(&pattern)
});

/// It is exact only if it shows every digit, as `4.2E+01` does.
static SCIENTIFIC: LazyLock<Regex> =
    LazyLock::new(|| compiled(r"^([0-9])((?:[.,][0-9]+)?)[eE]\+?([0-9]{1,3})$"));

impl Seed {
    /// Reads a file's value. `decimal_mark` is what such files most likely put before a fraction.
    pub(super) fn from_field(text: &str, decimal_mark: char) -> Result<Self, String> {
        const AS_TEXT: &str = "format the column as text, and enter it again";
        let text = text.trim();
        let refuse = |why: &str| format!("the seed {} {why}", excerpt(text, 40));
        let invalid = || refuse(&format!("is not valid: {RANGE}"));
        let Some(parts) = WHOLE_NUMBER.captures(text) else {
            let parts = SCIENTIFIC.captures(text).ok_or_else(invalid)?;
            let digits = [&parts[1], parts[2].trim_start_matches(['.', ','])].concat();
            let places = parts[3].parse::<usize>().map_err(|_| invalid())? + 1;
            if places > digits.len().min(SPREADSHEET_DIGITS) {
                return Err(refuse(&format!(
                    "may have been rounded by a spreadsheet; {AS_TEXT}"
                )));
            }
            let (whole, fraction) = digits.split_at(places);
            let seed = whole
                .parse()
                .ok()
                .filter(|_| fraction.bytes().all(|digit| digit == b'0'));
            return seed.ok_or_else(invalid);
        };
        let (whole, has_fraction) = (&parts[2], parts.get(3).is_some());
        let digits = whole.replace(|c: char| !c.is_ascii_digit(), "");
        // Only a lone point or comma can be either kind of mark.
        if !has_fraction
            && whole.matches(['.', ',']).count() == 1
            && (whole.contains(decimal_mark) || whole.ends_with("000"))
        {
            return Err(refuse(&format!(
                "may be {digits} or have three decimals; write its digits alone"
            )));
        }
        if has_fraction && digits.len() > SPREADSHEET_DIGITS {
            return Err(refuse(&format!(
                "may have been rounded as a float; {AS_TEXT}"
            )));
        }
        let sign = parts[1].replace('−', "-");
        (sign + &digits).parse().map_err(|_| invalid())
    }

    /// Whether it ends as a longer number does once a spreadsheet has held it.
    pub(super) fn looks_rounded(self) -> bool {
        let digits = i128::from(self).to_string();
        digits.len() > SPREADSHEET_DIGITS
            && digits.trim_end_matches('0').len() <= SPREADSHEET_DIGITS
    }
}
