//! The examples and trained models, held to what transformers gives. `expected/make.py` stores that.

mod layers;
mod llama;
mod outliers;
mod support;
mod t5;
mod vit;
