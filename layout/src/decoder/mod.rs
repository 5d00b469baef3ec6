//! The video decoder as data, and the one scheduler that serves every engine.
//!
//! A `Program` lists convolutions and attentions. A `Plan` unrolls it over a clip into [`Step`]s on
//! [`Buffer`]s of an arena: it settles the causal caches, the first-frame rule and the bands that
//! keep memory under a limit. A `Decoding` feeds the steps to an `Engine` and yields frames.
//!
//! An engine therefore has three kernels, [`Prepare`], [`Convolve`] and [`Attend`], and keeps no
//! state between steps. Everything but the steps needs the `alloc` feature.

mod buffer;
mod format;
mod record;
mod step;

pub use buffer::{Buffer, Sources};
pub use format::Format;
pub use record::{MAX_BATCH, Record};
pub use step::{Activation, Attend, Convolve, Kernel, MAX_CHANNELS, MAX_SIDE, Prepare, Step, Work};

#[cfg(feature = "alloc")]
mod error;
#[cfg(feature = "alloc")]
mod graph;
#[cfg(feature = "alloc")]
mod planner;

#[cfg(feature = "alloc")]
pub use {
    error::{DecodeError, EngineError},
    graph::*,
    planner::*,
};
