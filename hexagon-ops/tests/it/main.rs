//! The kernels on the instruction model, against FP64.

mod attention;
mod decoder;
mod exp2;
