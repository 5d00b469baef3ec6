//! The GPU, through OpenCL.
