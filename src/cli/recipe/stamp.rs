//! A recipe cut down to what `--resume` compares, for places that have no room for all of it.

use std::{fmt, str::FromStr};

use heterovdiff::{host::Engine, wan::digest::Digest};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Recipe, precision::is_absent};

/// With more, a stamp would not fit in a Y4M header.
const DIGITS: usize = 12;
const FP32: &str = "fp32";
const DECODERS: [(Option<Engine>, &str); 4] = [
    (Some(Engine::Gpu), "gpu"),
    (Some(Engine::Npu), "npu"),
    (Some(Engine::Cpu), "cpu"),
    (None, "none"),
];

/// Written as `3fa9c1d2e4b5-51-npu`.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    /// The start of a digest of what was asked of these engines.
    pub request: String,
    /// `None` in FP32.
    pub cut: Option<usize>,
    /// `None` for a latent.
    pub decoded_on: Option<Engine>,
}

impl Stamp {
    pub fn of(recipe: &Recipe) -> Self {
        let cut = (!recipe.is_fp32()).then_some(recipe.cut);
        Self::on(recipe, cut, recipe.decoding.map(|decoding| decoding.engine))
    }

    /// What the stamp of `asked` would be on these engines.
    pub fn on(asked: &Recipe, cut: Option<usize>, decoded_on: Option<Engine>) -> Self {
        let mut values = Vec::from_iter(asked.request().map(|(_, value)| value));
        // Version 2's keys count only where they are written, so that older stamps still match.
        if cut.is_some_and(|cut| cut < asked.blocks) && !is_absent(&asked.npu_precision) {
            values.push(asked.npu_precision.to_string().into());
        }
        let decoding = asked.decoding.zip(decoded_on);
        let decoding = decoding.map(|(decoding, engine)| decoding.on(engine));
        if let Some(used) = decoding.filter(|used| used.is_new()) {
            values.push(json!([used.npu_precision.to_string(), used.refined]));
        }
        let digest = Digest::of(Value::from(values).to_string().as_bytes());
        Self {
            request: digest.to_string()[..DIGITS].into(),
            cut,
            decoded_on,
        }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cut = self.cut.map_or(FP32.into(), |cut| cut.to_string());
        let decoder = DECODERS.iter().find(|pair| pair.0 == self.decoded_on);
        let (_, decoder) = decoder.expect("every engine is listed");
        write!(f, "{}-{cut}-{decoder}", self.request)
    }
}

impl FromStr for Stamp {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [request, cut, decoder] = Vec::from_iter(text.split('-'))[..] else {
            return Err(());
        };
        if request.len() != DIGITS || !request.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(());
        }
        Ok(Self {
            request: request.into(),
            cut: (cut != FP32).then(|| cut.parse()).transpose().or(Err(()))?,
            decoded_on: DECODERS.iter().find(|pair| pair.1 == decoder).ok_or(())?.0,
        })
    }
}

impl Serialize for Stamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
