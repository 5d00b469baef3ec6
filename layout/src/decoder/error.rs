//! Why a decode was refused or failed.

use alloc::boxed::Box;
use core::fmt;
use core::ops::RangeInclusive;

/// What an [`Engine`](super::Engine) reports.
pub type EngineError = Box<dyn core::error::Error + Send + Sync>;

/// Why a decode was refused or failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum DecodeError {
    /// A program that cannot run; the text gives the rule that it breaks.
    Program(&'static str),
    /// A stored program of another format version.
    Version(u32),
    /// A latent that cannot be decoded; the text gives the rule that it breaks.
    Latent(&'static str),
    /// No tiling fits the memory limit.
    Memory {
        /// The least number of bytes that would do.
        needed: u64,
        /// The bytes allowed.
        limit: u64,
    },
    /// A pixel of this frame came out infinite or NaN.
    NotFinite {
        /// The frame, from 0.
        frame: usize,
    },
    /// The engine failed.
    Engine {
        /// The latent frame being decoded, from 0.
        latent_frame: usize,
        /// The first and last of the operations that it was running, if it was running any.
        ops: Option<RangeInclusive<usize>>,
        /// Its report.
        cause: EngineError,
    },
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Program(rule) => write!(f, "unusable decoder: {rule}"),
            Self::Version(version) => write!(
                f,
                "the decoder is stored in format {version}, which this build cannot read; \
                 convert the checkpoint again"
            ),
            Self::Latent(rule) => write!(f, "cannot decode this latent: {rule}"),
            Self::Memory { needed, .. } => write!(
                f,
                "decoding needs at least {} MiB of memory, which is over the limit",
                needed.div_ceil(1 << 20)
            ),
            Self::NotFinite { frame } => {
                write!(f, "the decoder overflowed: frame {frame} is not finite")
            }
            Self::Engine {
                latent_frame,
                ops,
                cause,
            } => {
                write!(f, "decoding latent frame {latent_frame}")?;
                if let Some(ops) = ops {
                    write!(f, ", operations {} to {}", ops.start(), ops.end())?;
                }
                write!(f, ": {cause}")
            }
        }
    }
}

impl core::error::Error for DecodeError {}
