//! A decoder as a graph of convolutions and attentions, with its weights and its stored form.

mod program;
mod refine;
mod stored;
mod taehv;
mod vae;
mod weights;

pub(super) use program::Value;
pub use program::{Conv, Frames, Input, Op, Program};
#[doc(hidden)]
pub use refine::needs_remainder;
#[doc(hidden)]
pub use taehv::TaehvLayer;
pub use vae::{ResidualPart, VaeLayer, VaeShape};
pub use weights::ConvWeights;
