//! The crate's tests, as one binary. They need an OpenCL device, Oclgrind and clang.

mod attention;
mod decoder;
mod embedding;
mod gemm;
mod guard;
mod oclgrind;
mod plans;
mod programs;
mod support;
mod variants;
