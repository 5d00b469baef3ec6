//! A decoder as a graph of convolutions and attentions, with its weights and its stored form.

mod program;
mod refine;
mod stored;
mod vae;
mod weights;

pub(super) use program::Value;
pub use program::{Conv, Frames, Input, Op, Program};
#[doc(hidden)]
pub use refine::needs_remainder;
pub use vae::{ResidualPart, VaeLayer, VaeShape};
pub use weights::ConvWeights;
