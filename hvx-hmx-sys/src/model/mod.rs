//! The instruction model, and the choices that public sources leave open.
//!
//! It is strict: it panics on an HMX operand that is misaligned, outside VTCM or across a
//! 1 MiB line, on HMX without its lock, on reading a DMA or HMX result early, and on DMA that
//! bypasses the cache over lines that may be dirty.
//!
//! On a host each thread is a DSP of its own, with its own HMX, DMA engine and [`Settings`]. On
//! Hexagon there is one of each, and nothing is allocated.

mod bypass;
#[cfg(not(target_arch = "hexagon"))]
mod cache;
#[cfg(not(target_arch = "hexagon"))]
pub(crate) mod channel_major;
pub(crate) mod cpu;
mod dma;
pub(crate) mod fp16;
mod hmx;
mod hmx_integer;
pub(crate) mod integer;
pub(crate) mod lanes;
mod lines;
pub(crate) mod poison;
pub(crate) mod product;
pub(crate) mod qfloat;
mod rounding;
mod state;
#[cfg(not(target_arch = "hexagon"))]
mod vtcm;

pub use bypass::declare_clean;
#[cfg(not(target_arch = "hexagon"))]
pub use cache::CachedRegion;
pub use hmx::{lock_hmx, unlock_hmx};
pub use state::{set_settings, settings};
#[cfg(not(target_arch = "hexagon"))]
pub use vtcm::{Locked, Vtcm};

/// A function for each of [`crate::units`].
pub(crate) mod units {
    pub use super::{bypass::*, dma::*, hmx::*, hmx_integer::*};
}

/// How a qfloat sum or product is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Qfloat {
    /// To nearest even, as from V79 on.
    Nearest,
    /// To an odd last bit, even when exact, as before V79.
    Odd,
}

/// How HMX rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HmxRounding {
    /// Sums in FP32; a store rounds to nearest, ties to even.
    NearestEven,
    /// Sums in FP32; a store rounds to nearest, ties away from zero.
    NearestAway,
    /// Sums are cut to 22 fraction bits after every tile; a store rounds ties away from zero.
    Truncating,
}

/// A rounding to FP16 that a store is believed not to make, and that the self-test must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EarlyRounding {
    /// Of the sum with its input bias.
    BeforeScale,
    /// Of the scaled sum.
    BeforeOutputBias,
}

/// A chip whose integer HMX is not a V79's, which the integer known answer must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IntegerFault {
    /// Every bias set is set 0, as on a V73.
    OneBiasSet,
    /// A result has only 32 rows of bytes, as on an SM7750.
    ShortTiles,
}

/// When DMA copies and HMX stores reach memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Completion {
    /// As they are issued.
    Immediate,
    /// When they are waited for. Until then the destination is poisoned.
    Delayed,
    /// As `Delayed`, and the last one first.
    Reordered,
}

/// The behaviour of the instruction model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// See [`Qfloat`].
    pub qfloat: Qfloat,
    /// See [`HmxRounding`].
    pub hmx: HmxRounding,
    /// See [`Completion`].
    pub completion: Completion,
    /// FP16 stores give only zeros, as on chips whose HMX has no FP16.
    pub zero_hmx: bool,
    /// See [`EarlyRounding`].
    pub early_rounding: Option<EarlyRounding>,
    /// See [`IntegerFault`].
    pub integer_fault: Option<IntegerFault>,
}

impl Settings {
    /// A V79, as far as it is known.
    pub const DEFAULT: Self = Self {
        qfloat: Qfloat::Nearest,
        hmx: HmxRounding::NearestEven,
        completion: Completion::Delayed,
        zero_hmx: false,
        early_rounding: None,
        integer_fault: None,
    };

    /// Every rounding at least once.
    pub fn roundings() -> [Self; 3] {
        let with = |qfloat, hmx| Self {
            qfloat,
            hmx,
            ..Self::DEFAULT
        };
        [
            Self::DEFAULT,
            with(Qfloat::Nearest, HmxRounding::Truncating),
            with(Qfloat::Odd, HmxRounding::NearestAway),
        ]
    }

    /// Every order of completion.
    pub fn completions() -> [Self; 3] {
        [
            Completion::Immediate,
            Completion::Delayed,
            Completion::Reordered,
        ]
        .map(|completion| Self {
            completion,
            ..Self::DEFAULT
        })
    }

    /// Runs `work` with these settings. On a host they hold for the calling thread only, so a pool
    /// passes [`settings`] on to its workers.
    pub fn apply<R>(self, work: impl FnOnce() -> R) -> R {
        struct Restore(Settings);
        impl Drop for Restore {
            fn drop(&mut self) {
                set_settings(self.0);
            }
        }
        let _restore = Restore(settings());
        set_settings(self);
        work()
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::DEFAULT
    }
}
