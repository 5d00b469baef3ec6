//! Generated OpenCL dp4a GEMM and attention for Adreno GPUs.
