//! Which of HMX's modes the NPU's kernels use.

use core::{fmt, str::FromStr};

/// The narrowest arithmetic that the NPU may use. A kernel keeps FP16 wherever integers would be
/// slower, or would miss the precision's bounds. The other engines ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// FP16 everywhere, as in the paper.
    F16,
    /// 16-bit integer activations in GEMMs and convolutions, within the bounds of FP16.
    #[default]
    Int16,
    /// 8-bit activations in GEMMs, and integer scores in attention, within the GPU's bounds.
    Int8,
}

impl Precision {
    /// Every precision, the widest first.
    pub const ALL: &[Self] = &[Self::F16, Self::Int16, Self::Int8];

    /// What [`FromStr`] takes, in the order of [`ALL`](Self::ALL).
    pub const NAMES: &[&str] = &["f16", "int16", "int8"];
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize])
    }
}

impl FromStr for Precision {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let index = Self::NAMES.iter().position(|&one| one == name);
        let found = index.map(|index| Self::ALL[index]);
        found.ok_or("the NPU's precision must be f16, int16 or int8")
    }
}
