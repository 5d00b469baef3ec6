//! The kernels on the instruction model, against FP64.

mod attention;
mod block;
mod cache;
mod cast;
mod decoder;
mod dequant;
mod exp2;
mod fixture;
mod gemm;
mod probe;
mod program;
mod sparse;
