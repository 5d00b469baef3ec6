//! JSON settings, read as tolerantly as their meaning allows.

use serde_json::Value;

use super::{Blob, decode_text, refuse_foreign};
use crate::error::excerpt;
use crate::{Error, Result};

/// A JSON object. An absent key and `null` both read as `None`.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) label: String,
    pub(crate) value: Value,
}

impl Settings {
    pub(crate) fn read(file: &Blob) -> Result<Self> {
        refuse_foreign(file)?;
        let text = decode_text(file.label(), &file.to_vec_within(4 << 20)?)?;
        Self::parse(file.label(), &text)
    }

    pub(crate) fn parse(label: &str, text: &str) -> Result<Self> {
        match serde_json::from_str(text) {
            Ok(value @ Value::Object(_)) => Ok(Self {
                label: label.to_owned(),
                value,
            }),
            Ok(_) => Err(Error::damaged(label, "it is not a JSON object")),
            Err(error) => Err(Error::damaged(label, format!("it is not JSON: {error}"))),
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.value.get(key).filter(|value| !value.is_null())
    }

    /// The number under the first of `keys` that is present. It may be quoted.
    pub(crate) fn number(&self, keys: &[&str]) -> Result<Option<f64>> {
        self.first(keys, "a number", number)
    }

    /// Likewise a positive whole number, which may be spelled `12.0`.
    pub(crate) fn size(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.first(keys, "a whole number from 1 to 16777216", |value| {
            let size = number(value)?;
            (size.fract() == 0.0 && (1.0..=16_777_216.0).contains(&size)).then_some(size as usize)
        })
    }

    fn first<T>(
        &self,
        keys: &[&str],
        wanted: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some((key, value)) = keys.iter().find_map(|key| Some((key, self.get(key)?))) else {
            return Ok(None);
        };
        convert(value).map(Some).ok_or_else(|| {
            let (label, value) = (&self.label, excerpt(value, 40));
            Error::invalid(format!("{label}: {key} is {value}, but must be {wanted}"))
        })
    }

    /// Refuses a value of `key` other than `expected`, because of `why`.
    pub(crate) fn require(&self, key: &str, expected: &Value, why: &str) -> Result<()> {
        match self.get(key) {
            Some(found) if !same(found, expected) => Err(Error::unsupported(format!(
                "{}: {key} is {} where {expected} is needed; {why}",
                self.label,
                excerpt(found, 40)
            ))),
            _ => Ok(()),
        }
    }
}

fn number(value: &Value) -> Option<f64> {
    let number = value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok());
    number.filter(|number| number.is_finite())
}

fn same(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        (_, Value::Number(_)) => number(found) == number(expected),
        _ => found == expected,
    }
}
