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

/// What runs the NPU's kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NpuBackend {
    /// FastRPC on a machine that has it, and otherwise the instruction model.
    #[default]
    Auto,
    /// The real DSP, through `libcdsprpc.so`.
    FastRpc,
    /// The DSP library under `qemu-hexagon`, behind a stand-in `libcdsprpc.so`.
    Qemu,
    /// The instruction model, in this process.
    Model,
}

impl NpuBackend {
    const ALL: &[Self] = &[Self::Auto, Self::FastRpc, Self::Qemu, Self::Model];

    /// What [`FromStr`] takes.
    pub const NAMES: &[&str] = &["auto", "fastrpc", "qemu", "model"];

    /// The backend of an open session.
    #[doc(hidden)]
    #[must_use]
    pub const fn of(backend: Backend) -> Self {
        match backend {
            Backend::FastRpc => Self::FastRpc,
            Backend::Qemu => Self::Qemu,
            _ => Self::Model,
        }
    }

    /// What opening it tries first.
    #[doc(hidden)]
    #[must_use]
    pub const fn first_choice(self) -> Backend {
        match self {
            Self::Auto | Self::FastRpc => Backend::FastRpc,
            Self::Qemu => Backend::Qemu,
            Self::Model => Backend::Model,
        }
    }
}

/// Prints and parses an enum by its `NAMES`. `$what` is its name in messages.
macro_rules! named {
    ($enum:ty, $what:literal) => {
        impl fmt::Display for $enum {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(Self::NAMES[*self as usize])
            }
        }

        impl FromStr for $enum {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                let found = Self::NAMES.iter().position(|&one| one == name);
                found.map(|index| Self::ALL[index]).ok_or_else(|| {
                    let names = Self::NAMES.join(", ");
                    Error::Invalid(format!("`{name}` is no {}: choose one of {names}", $what))
                })
            }
        }
    };
}

named!(Backend, "backend");
named!(NpuBackend, "NPU backend");
