//! The ways to reach an NPU.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Error;

/// What runs the NPU's kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// FastRPC on a machine that has it, and otherwise the model.
    #[default]
    Auto,
    /// The real DSP, through `libcdsprpc.so`.
    FastRpc,
    /// The DSP library under `qemu-hexagon`, behind a stand-in `libcdsprpc.so`.
    Qemu,
    /// The instruction model, in this process.
    Model,
}

impl Backend {
    const ALL: [Self; 4] = [Self::Auto, Self::FastRpc, Self::Qemu, Self::Model];

    /// What [`FromStr`] takes.
    pub const NAMES: &[&str] = &["auto", "fastrpc", "qemu", "model"];

    /// What opening it tries first.
    #[doc(hidden)]
    #[must_use]
    pub const fn first_choice(self) -> heterovdiff_device::Backend {
        match self {
            Self::Auto | Self::FastRpc => heterovdiff_device::Backend::FastRpc,
            Self::Qemu => heterovdiff_device::Backend::Qemu,
            Self::Model => heterovdiff_device::Backend::Model,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize])
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|one| one.to_string() == name);
        found.ok_or_else(|| Error::Invalid(format!("choose one of {}", Self::NAMES.join(", "))))
    }
}
