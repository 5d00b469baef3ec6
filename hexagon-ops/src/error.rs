//! The names of operations, and why one failed.

use core::fmt;

use heterovdiff_layout::LayoutError;

macro_rules! operations {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// A kernel or a stage of a block, as errors and timings name it. The codes never change.
        ///
        /// A norm belongs to the projection before it, apart from a block's first.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        #[non_exhaustive]
        pub enum Operation {
            $(#[doc = concat!("The ", $name, ".")] $variant = $code,)*
        }

        impl Operation {
            /// Every operation. Its code is its index.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A few words for people.
            #[must_use]
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

operations! {
    Cast = 0, "cast";
    Dequant = 1, "dequantisation";
    Gemm = 2, "GEMM";
    Convert = 3, "layout conversion";
    Exp2 = 4, "exp2";
    Attention = 5, "attention";
    Context = 6, "context projection";
    SelfNorm = 7, "self-attention norm";
    SelfQ = 8, "self-attention Q projection";
    SelfK = 9, "self-attention K projection";
    SelfV = 10, "self-attention V projection";
    SelfAttention = 11, "self-attention";
    SelfOut = 12, "self-attention output projection";
    CrossQ = 13, "cross-attention Q projection";
    CrossAttention = 14, "cross-attention";
    CrossOut = 15, "cross-attention output projection";
    FfnUp = 16, "feed-forward up projection";
    FfnDown = 17, "feed-forward down projection";
    DecoderPrepare = 18, "decoder norm";
    DecoderConvolve = 19, "decoder convolution";
    DecoderAttention = 20, "decoder attention";
    Rows = 21, "row operation";
    Append = 22, "append to a cache";
    Pool = 23, "pooling";
    Select = 24, "selection";
    SelfSelection = 25, "self-attention's choice of cubes";
    SelfCoarse = 26, "self-attention's coarse part";
}

impl Operation {
    /// What the label of a program's operation names, if it has one.
    pub(crate) fn labelled(labels: &[u8], number: usize) -> Option<Self> {
        let code = labels.get(number).filter(|&&code| code != 0)?;
        Self::ALL.get(usize::from(*code)).copied()
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Why a kernel failed. Its outputs are then unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A shape or a buffer was refused.
    Layout(LayoutError),
    /// VTCM is too small.
    Vtcm {
        /// Bytes that the kernel needs at the least.
        needed: usize,
        /// Bytes given.
        found: usize,
    },
    /// The scratch buffer is too small.
    Scratch {
        /// Bytes that the kernel needs at the least.
        needed: usize,
        /// Bytes given.
        found: usize,
    },
    /// A result reached the limit of FP16, where HMX saturates silently.
    Overflow(Operation),
    /// An FP32 value was NaN, infinite or too large to square.
    NotFinite(Operation),
}

impl Error {
    /// Refuses a shape; `rule` says what is allowed.
    pub(crate) fn unless(holds: bool, rule: &'static str) -> Result<(), Self> {
        if holds {
            Ok(())
        } else {
            Err(LayoutError::Shape(rule).into())
        }
    }

    /// Refuses a buffer of the wrong length.
    pub(crate) fn check_len(what: &'static str, expected: usize, found: usize) -> Result<(), Self> {
        if expected == found {
            return Ok(());
        }
        Err(Self::Layout(LayoutError::Length {
            what,
            expected,
            found,
        }))
    }
}

impl From<LayoutError> for Error {
    fn from(error: LayoutError) -> Self {
        Self::Layout(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Layout(error) => error.fmt(f),
            Self::Vtcm { needed, found } => {
                write!(f, "{found} bytes of VTCM where {needed} are needed")
            }
            Self::Scratch { needed, found } => {
                write!(f, "{found} bytes of scratch where {needed} are needed")
            }
            Self::Overflow(operation) => write!(f, "{operation}: a value overflowed FP16"),
            Self::NotFinite(operation) => {
                write!(f, "{operation}: a value is not finite, or too large")
            }
        }
    }
}

impl core::error::Error for Error {}
