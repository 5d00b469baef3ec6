//! The processors, and the ways to reach them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Error;

/// A kind of processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// The OpenCL device.
    Gpu,
    /// The Hexagon DSP, or what stands in for it.
    Npu,
    /// The host processor.
    Cpu,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gpu => "GPU",
            Self::Npu => "NPU",
            Self::Cpu => "CPU",
        })
    }
}

/// What runs a device's programs. None stands in for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// The real NPU, through `libcdsprpc.so`.
    FastRpc,
    /// The DSP library under `qemu-hexagon`, behind a stand-in `libcdsprpc.so`.
    Qemu,
    /// The NPU's kernels on the instruction model, in this process.
    Model,
    /// An OpenCL device.
    Gpu,
    /// The host processor, in FP32.
    Cpu,
}

impl Backend {
    /// Every backend, whether or not this build has its engine.
    pub const ALL: &[Self] = &[Self::FastRpc, Self::Qemu, Self::Model, Self::Gpu, Self::Cpu];

    /// What [`FromStr`] takes, in the order of [`ALL`](Self::ALL).
    pub const NAMES: &[&str] = &["fastrpc", "qemu", "model", "gpu", "cpu"];

    /// The processor that it is, or emulates.
    #[must_use]
    pub const fn engine(self) -> Engine {
        match self {
            Self::FastRpc | Self::Qemu | Self::Model => Engine::Npu,
            Self::Gpu => Engine::Gpu,
            Self::Cpu => Engine::Cpu,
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
        let found = Self::NAMES.iter().position(|&one| one == name);
        let unknown = || {
            let names = Self::NAMES.join(", ");
            Error::Invalid(format!("`{name}` is no backend: choose one of {names}"))
        };
        found.map(|index| Self::ALL[index]).ok_or_else(unknown)
    }
}
