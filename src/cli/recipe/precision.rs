//! The NPU's precision as a key of a recipe. An absent one means FP16, which is all that the NPU had
//! when version 1 was fixed.

use heterovdiff::Precision;
use serde::{Deserialize, Deserializer, Serializer, de::Error};

pub fn absent() -> Precision {
    Precision::F16
}

pub fn is_absent(precision: &Precision) -> bool {
    *precision == absent()
}

/// The flag changes nothing of work that the NPU has no part in, so it is left out there.
pub fn if_used(is_used: bool, precision: Precision) -> Precision {
    if is_used { precision } else { absent() }
}

pub fn serialize<S: Serializer>(precision: &Precision, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(precision)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Precision, D::Error> {
    String::deserialize(from)?.parse().map_err(Error::custom)
}
